AC_PREREQ([2.69])
AC_INIT([tinkerd], [0.1.0])
AC_CONFIG_SRCDIR([launcher/main.c])
AC_CONFIG_AUX_DIR([build-aux])
AC_CANONICAL_HOST
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall])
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
PKG_CHECK_MODULES([DEPS], [hwloc >= 2.1 sqlite3 >= 3.34 libmicrohttpd >= 0.9.71 libprotobuf-c jansson >= 2.11
                           libcurl >= 7.61 libsodium yaml-0.1 libarchive libzstd])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [], [AC_MSG_WARN([cmocka is missing, so make check will not build])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "x$enable_werror" = xyes], [EXTRA_FLAGS="-Werror"])
AC_ARG_ENABLE([sanitizers], [AS_HELP_STRING([--enable-sanitizers], [build with ASan and UBSan])])
AS_IF([test "x$enable_sanitizers" = xyes],
      [EXTRA_FLAGS="$EXTRA_FLAGS -DSANITIZED -fsanitize=address,undefined -fno-sanitize-recover=all"])
AC_SUBST([EXTRA_FLAGS])

AM_CONDITIONAL([X86_64], [test "x$host_cpu" = xx86_64])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
