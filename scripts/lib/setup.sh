# shellcheck shell=bash
# Sourced by the scripts beside this folder: installs what is missing, and builds.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
VENV=${XDG_CACHE_HOME:-$HOME/.cache}/tinkerd/venv
export PATH=$VENV/bin:$PATH PYTHONPATH=$ROOT/scripts PYTHONDONTWRITEBYTECODE=1 TINKER_TELEMETRY=0

BUILD_PACKAGES=(
    build-essential autoconf automake pkg-config ca-certificates python3-venv
    openmpi-bin libopenmpi-dev libhwloc-dev libsqlite3-dev libmicrohttpd-dev libprotobuf-c-dev protobuf-c-compiler
    libjansson-dev libcurl4-openssl-dev libsodium-dev libyaml-dev libarchive-dev libzstd-dev
    libcmocka-dev
)

say() {
    printf '\n== %s\n' "$*"
}

# take_turn NAME: waits until no other script is at that step. It holds until the calling subshell ends.
take_turn() {
    mkdir -p "$ROOT/build"
    exec 9>"$ROOT/build/.$1.lock"
    flock 9
}

# install_packages [PACKAGE...]: those that the build needs, and these.
install_packages() (
    take_turn packages
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu. Install the equivalents of: ${BUILD_PACKAGES[*]} $*" >&2
        return
    fi
    local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
    for package in "${BUILD_PACKAGES[@]}" "$@"; do
        [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null 9>&-
)

# install_python NAME [FOLDER [PIP OPTION...]]: puts scripts/requirements/NAME.txt in an environment, by default the
# one on the PATH.
install_python() (
    take_turn python
    local venv=${2:-$VENV} wanted
    wanted=$(cat "$ROOT"/scripts/requirements/{client,"$1"}.txt | cksum)
    if [[ ! -x $venv/bin/pip ]]; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "The tinker SDK needs Python 3.11 or later.")'
        PATH=${PATH#"$VENV/bin:"} python3 -m venv --clear "$venv"
    fi
    if [[ $(cat "$venv/.$1-installed" 2>/dev/null) != "$wanted" ]]; then
        say "Installing Python packages in $venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --upgrade "${@:3}" \
            -r "$ROOT/scripts/requirements/$1.txt"
        echo "$wanted" >"$venv/.$1-installed"
    fi
)

# build NAME TARGET [CONFIGURE ARGUMENT...]: makes TARGET in build/NAME.
build() {
    local folder=$ROOT/build/$1 target=$2
    say "Building $target in build/$1"
    shift 2
    (
        take_turn autoreconf
        cd "$ROOT"
        [[ -x configure ]] || autoreconf --install 2> >(grep -v installing >&2)
    )
    mkdir -p "$folder"
    [[ -f $folder/Makefile ]] || (cd "$folder" && ../../configure --quiet "$@")
    make --silent -C "$folder" -j"$(nproc)" api/codec/wire.pb-c.h
    make --silent -C "$folder" -j"$(nproc)" "$target"
}
