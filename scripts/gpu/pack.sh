#!/usr/bin/env bash
# pack.sh FOLDER: builds the program, and puts it in FOLDER with Open MPI 4's mpirun and the libraries of both.
# The node supplies the C library and CUDA's own.
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/../lib/setup.sh"

pack=$1 built=$ROOT/build/release
command -v ompi_info >/dev/null || {
    echo "Open MPI is not installed." >&2
    exit 1
}
build release all
mkdir -p "$pack"/{bin,lib/openmpi,share/openmpi}

mpi_folder() {
    ompi_info --parsable --path "$1" | cut -d: -f3-
}

cp "$built/tinkerd" "$(mpi_folder bindir)/mpirun" "$pack/bin"
if [[ -f $built/tinkerd-cuda.so ]]; then
    cp "$built/tinkerd-cuda.so" "$pack/bin"
else
    echo "This build has no CUDA module, so the archive can check only --device cpu." >&2
fi
strip --strip-debug "$pack"/bin/*

# The job stays on one node, so the components for fabrics and parallel files stay behind.
find "$(mpi_folder pkglibdir)" -name 'mca_*.so' | grep -vE 'ucx|uct|ofi|openib|psm|usnic|_io_|monitoring' |
    xargs cp -t "$pack/lib/openmpi"
cp "$(mpi_folder pkgdatadir)"/help-* "$pack/share/openmpi"
ldd "$pack"/bin/* "$pack"/lib/openmpi/* | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
    grep -vE '/lib(c|m|dl|rt|pthread|resolv|util|cuda|cudart|cublas|cublasLt|nccl)\.so' | xargs cp -t "$pack/lib"
