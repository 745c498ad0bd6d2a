#!/bin/bash
# Compiles one CUDA source to PTX.
#
# Usage: compile.sh SOURCE ARCH OUTPUT [NVCC_FLAG...]
# CUDA_STAMP locates the toolkit. NVSHMEM_STAMP, if set, locates the headers of an NVSHMEM.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

source=$1
arch=$2
output=$3
shift 3

cuda=$(repository_of "$CUDA_STAMP")/nvidia/cu13
nvcc_flags=(-ccbin "$CXX" -std=c++20 -O3 -Werror all-warnings -I. "-arch=${arch/sm_/compute_}")

# Two things would carry a local path into the code: __FILE__ in a toolkit header, and the names of
# symbols with internal linkage, which hold a hash of the source's absolute path.
nvcc_flags+=(-Xcompiler "-fmacro-prefix-map=$cuda=/cuda" -Xcicc "--orig_src_path_name=$source")

if [[ -v NVSHMEM_STAMP ]]; then
  nvshmem=$(repository_of "$NVSHMEM_STAMP")/nvidia/nvshmem
  nvcc_flags+=(-isystem "$nvshmem/include" -Xcompiler "-fmacro-prefix-map=$nvshmem=/nvshmem")
fi

exec "$cuda/bin/nvcc" "${nvcc_flags[@]}" "$@" -ptx "$source" -o "$output"
