#!/bin/bash
# Runs bindgen on a header that includes those of the NVSHMEM that NVSHMEM_STAMP locates.
#
# Usage: bindgen.sh GENERATOR ARGUMENT...

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

cuda=$(repository_of "$CUDA_STAMP")/nvidia/cu13/include
standard=$("$CC" -print-file-name=include)/c++
exec "$@" -- -x c++ -std=c++17 -isystem "$standard" -isystem "$standard/$("$CC" -dumpmachine)" \
  -isystem "$cuda" -isystem "$cuda/cccl" \
  -isystem "$(repository_of "$NVSHMEM_STAMP")/nvidia/nvshmem/include"
