# shellcheck shell=bash
# Sourced by the scripts beside this folder: installs what is missing, and builds.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/tinkerd
VENV=$CACHE/venv
export PATH=$VENV/bin:/usr/lib/ccache:$PATH PYTHONPATH=$ROOT/scripts PYTHONDONTWRITEBYTECODE=1 TINKER_TELEMETRY=0
# With these settings, ccache finds the objects that a checkout in another folder has compiled.
export CCACHE_BASEDIR=$ROOT CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
# Compilers and linters are a little faster when malloc uses huge pages. Servers run without this setting.
HUGE_PAGES=glibc.malloc.hugetlb=1

BUILD_PACKAGES=(
    build-essential autoconf automake pkg-config ca-certificates python3-venv
    openmpi-bin libopenmpi-dev libhwloc-dev libsqlite3-dev libmicrohttpd-dev libprotobuf-c-dev protobuf-c-compiler
    libjansson-dev libcurl4-openssl-dev libsodium-dev libyaml-dev libarchive-dev libzstd-dev
    libxxhash-dev libpcre2-dev libutf8proc-dev libedit-dev libpng-dev zlib1g-dev libjpeg-dev libcmocka-dev
)

say() {
    printf '\n== %s\n' "$*"
}

# lock FOLDER: waits until no other script works in FOLDER. The lock is held until the calling subshell ends.
lock() {
    mkdir -p "$1"
    exec 9>"$1/.lock"
    flock 9
}

# install_packages [PACKAGE...]: installs the Debian packages that the build needs, and those that are named.
install_packages() (
    lock "$CACHE/apt"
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
    lock "$CACHE"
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

# configure_build NAME: makes sure that build/NAME has a Makefile, and the headers that are generated.
configure_build() (
    local folder=$ROOT/build/$1 arguments=()
    case $1 in
    release) arguments=(CFLAGS='-O3 -g1') ;; # the same code as with -g, which takes longer to compile
    sanitized) arguments=(--enable-sanitizers --enable-fuzzers CC=clang CFLAGS='-O1 -g1') ;;
    thread-sanitized) arguments=(--enable-werror CFLAGS='-O1 -g1 -DSANITIZED -fsanitize=thread') ;;
    esac
    lock "$ROOT/build"
    cd "$ROOT"
    [[ -x configure ]] || autoreconf --install 2> >(grep -v installing >&2)
    mkdir -p "$folder"
    cd "$folder"
    [[ -f Makefile ]] || ../../configure --quiet "${arguments[@]}"
    make --silent api/codec/wire.pb-c.h model/families/list.h
)

# build NAME TARGET...: makes the targets in build/NAME, through ccache if that is installed.
build() (
    say "Building ${*:2} in build/$1"
    configure_build "$1"
    lock "$ROOT/build/$1"
    GLIBC_TUNABLES=$HUGE_PAGES \
        make --silent -C "$ROOT/build/$1" -j"$(nproc)" NVCC_LAUNCHER="$(command -v ccache)" "${@:2}"
)

# configured NAME VARIABLE: prints the value that configure chose for a variable in build/NAME.
configured() {
    sed -n "s/^$2 = //p" "$ROOT/build/$1/Makefile"
}
