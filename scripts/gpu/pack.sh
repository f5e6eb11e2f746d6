#!/usr/bin/env bash
# pack.sh BUILD ARCHIVE: packs the program, Open MPI 4's mpirun, the libraries of both, and the checks.
# The node supplies the C library and CUDA's own.
set -euo pipefail

build=$1 archive=$2
scripts=$(cd "$(dirname "$0")/.." && pwd)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
pack=$stage/gpu-check
mkdir -p "$pack"/{bin,lib/openmpi,share/openmpi,scripts}

mpi_folder() {
    ompi_info --parsable --path "$1" | cut -d: -f3-
}

cp "$build/tinkerd" "$(mpi_folder bindir)/mpirun" "$pack/bin"
if [[ -f $build/tinkerd-cuda.so ]]; then
    cp "$build/tinkerd-cuda.so" "$pack/bin"
else
    echo "This build has no CUDA module, so the pack can check only --device cpu." >&2
fi
strip --strip-debug "$pack"/bin/*

# The job stays on one node, so the components for fabrics and parallel files stay behind.
find "$(mpi_folder pkglibdir)" -name 'mca_*.so' | grep -vE 'ucx|uct|ofi|openib|psm|usnic|_io_|monitoring' |
    xargs cp -t "$pack/lib/openmpi"
cp "$(mpi_folder pkgdatadir)"/help-* "$pack/share/openmpi"
ldd "$pack"/bin/* "$pack"/lib/openmpi/* | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
    grep -vE '/lib(c|m|dl|rt|pthread|resolv|util|cuda|cudart|cublas|cublasLt|nccl)\.so' | xargs cp -t "$pack/lib"

cp -r "$scripts"/{gpu,lib,benchmarks} "$pack/scripts"
cat >"$pack/run" <<'END'
#!/bin/sh
pack=$(cd "$(dirname "$0")" && pwd)
PYTHONPATH=$pack/scripts PYTHONDONTWRITEBYTECODE=1 exec python3 -m gpu.main "$pack" "$@"
END
chmod +x "$pack/run"
tar -C "$stage" -czf "$archive" gpu-check
du -h "$archive"
