AC_PREREQ([2.69])
AC_INIT([tinkerd], [0.1.0])
AC_CONFIG_SRCDIR([launcher/main.c])
AC_CONFIG_AUX_DIR([build-aux])
AC_CANONICAL_HOST
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

: "${CFLAGS=-O3 -g}"
AC_PROG_CC
: "${ARFLAGS=cr}"
AM_PROG_AR
AC_SUBST([ARFLAGS])
AC_PROG_RANLIB
AC_C_BIGENDIAN([AC_MSG_ERROR([the file formats and the Tinker protocol are little-endian])], [:], [:], [:])
AC_CHECK_PROG([PROTOC_C], [protoc-c], [protoc-c])
AS_IF([test -z "$PROTOC_C"], [AC_MSG_ERROR([protoc-c is missing: install protobuf-c-compiler])])

PKG_CHECK_MODULES([MPI], [ompi-c >= 4.0])
PKG_CHECK_MODULES([DEPS], [hwloc >= 2.1 sqlite3 >= 3.34 libmicrohttpd >= 0.9.71 libprotobuf-c jansson >= 2.14
                           libcurl >= 7.61 libsodium yaml-0.1 libarchive libzstd libxxhash >= 0.8
                           libpcre2-8 >= 10.34 libutf8proc libedit libpng >= 1.6 zlib libjpeg >= 2.0])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [], [AC_MSG_WARN([cmocka is missing, so make check will not build])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "x$enable_werror" = xyes], [EXTRA_FLAGS="-Werror"])
AC_ARG_ENABLE([sanitizers], [AS_HELP_STRING([--enable-sanitizers], [build with ASan and UBSan])])
AS_IF([test "x$enable_sanitizers" = xyes],
      [EXTRA_FLAGS="$EXTRA_FLAGS -DSANITIZED -fsanitize=address,undefined -fno-sanitize-recover=all"])
AC_SUBST([EXTRA_FLAGS])
AC_ARG_ENABLE([fuzzers], [AS_HELP_STRING([--enable-fuzzers], [count coverage for libFuzzer, which needs clang])])
AS_IF([test "x$enable_fuzzers" = xyes], [FUZZER_COVERAGE=-fsanitize=fuzzer-no-link])
AC_SUBST([FUZZER_COVERAGE])

AC_ARG_WITH([cuda], [AS_HELP_STRING([--with-cuda=DIR], [the CUDA toolkit (default: that of nvcc, or CUDA_HOME, if any)])])
AC_ARG_WITH([nccl], [AS_HELP_STRING([--with-nccl=DIR], [NCCL, if it is neither in the toolkit nor a system library])])
AC_ARG_VAR([CUDA_ARCHITECTURES], [compute capabilities to build for; later GPUs compile the last (default: 80 90)])
: "${CUDA_ARCHITECTURES:=80 90}"
AS_CASE([$with_cuda], [no], [NVCC=],
        [""|yes], [AC_PATH_PROG([NVCC], [nvcc], [], [$PATH:${CUDA_HOME:-/usr/local/cuda}/bin])],
        [AC_PATH_PROG([NVCC], [nvcc], [], [$with_cuda/bin])])
AS_IF([test -n "$NVCC"], [
    AC_MSG_CHECKING([whether nvcc has a C++ compiler that it can use])
    AS_IF([$NVCC $NVCCFLAGS -E -x cu /dev/null >/dev/null 2>&AS_MESSAGE_LOG_FD], [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no]); NVCC=])])
AS_IF([test -n "$NVCC"], [
    for folder in "${NVCC%/bin/nvcc}" $with_nccl; do
        AS_IF([test "$folder" != /usr], [CUDA_CPPFLAGS="$CUDA_CPPFLAGS -isystem $folder/include"])
        for libraries in "$folder/lib64" "$folder/lib"; do
            AS_IF([test -d "$libraries"], [CUDA_LIBS="$CUDA_LIBS -L$libraries -Wl,--enable-new-dtags,-rpath,$libraries"; break])
        done
    done
    CUDA_LIBS="$CUDA_LIBS -lcudart -lcublasLt -lnccl"
    plain_cppflags=$CPPFLAGS plain_libs=$LIBS CPPFLAGS="$CPPFLAGS $CUDA_CPPFLAGS" LIBS="$CUDA_LIBS $LIBS"
    AC_MSG_CHECKING([for CUDA 12, cuBLASLt and NCCL])
    AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <cublasLt.h>
                                      #include <nccl.h>
                                      _Static_assert(CUDART_VERSION >= 12000, "");]], [[ncclGroupStart(); cublasLtDestroy(0);]])],
                   [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no]); NVCC=])
    CPPFLAGS=$plain_cppflags LIBS=$plain_libs])
AS_IF([test -z "$NVCC" && test "${with_cuda:-no}" != no], [AC_MSG_ERROR([--with-cuda needs nvcc, a C++ compiler, cuBLASLt and NCCL: see config.log])],
      [test -z "$NVCC"], [AC_MSG_NOTICE([building without CUDA])])
AC_SUBST([CUDA_CPPFLAGS])
AC_SUBST([CUDA_LIBS])
AM_CONDITIONAL([CUDA], [test -n "$NVCC"])
AM_CONDITIONAL([CROSS_COMPILING], [test "x$cross_compiling" = xyes])
AM_CONDITIONAL([X86_64], [test "x$host_cpu" = xx86_64])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
