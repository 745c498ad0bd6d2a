# shellcheck shell=bash
# Sourced by every action that uses @toolchain: puts the pinned compilers in the environment.
set -euo pipefail

# Prints the folder of the repository whose STAMP file is given (see common.bzl).
repository_of() {
  dirname "$(readlink -f "$1")"
}

TOOLCHAIN=$(repository_of "$TOOLCHAIN_STAMP")/env
export PATH=$TOOLCHAIN/bin:/usr/bin:/bin
export AR=$TOOLCHAIN/bin/x86_64-conda-linux-gnu-ar
export CC=$TOOLCHAIN/bin/x86_64-conda-linux-gnu-gcc
export CXX=$TOOLCHAIN/bin/x86_64-conda-linux-gnu-g++

# libclang comes without headers, so bindgen reads those of gcc and the sysroot.
export LIBCLANG_PATH=$TOOLCHAIN/lib/libclang.so.13
BINDGEN_EXTRA_CLANG_ARGS="--sysroot=$TOOLCHAIN/x86_64-conda-linux-gnu/sysroot"
BINDGEN_EXTRA_CLANG_ARGS+=" -isystem $("$CC" -print-file-name=include)"
export BINDGEN_EXTRA_CLANG_ARGS
