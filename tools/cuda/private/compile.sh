#!/bin/bash
# Compiles one CUDA source for one architecture.
#
# Usage: compile.sh SOURCE ARCH STEM [NVCC_FLAG...]
# Writes STEM.ptx, STEM.cubin and STEM.ptxas, the assembler's report of registers and spills.
# CUDA_STAMP locates the toolkit. NVSHMEM_STAMP, if set, locates the NVSHMEM to link with.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

source=$1
arch=$2
stem=$3
shift 3

cuda=$(repository_of "$CUDA_STAMP")/nvidia/cu13
nvcc_flags=(-ccbin "$CXX" -std=c++20 -O3 -Werror all-warnings -I. "-arch=${arch/sm_/compute_}")
ptxas_flags=("-arch=$arch" -m64 -O3 --verbose --warning-as-error)

# Two things would carry a local path into the code: __FILE__ in a toolkit header, and the names of
# symbols with internal linkage, which hold a hash of the source's absolute path.
nvcc_flags+=(-Xcompiler "-fmacro-prefix-map=$cuda=/cuda" -Xcicc "--orig_src_path_name=$source")

object=$stem.cubin
if [[ -v NVSHMEM_STAMP ]]; then
  nvshmem=$(repository_of "$NVSHMEM_STAMP")/nvidia/nvshmem
  nvcc_flags+=(-rdc=true -isystem "$nvshmem/include" -Xcompiler "-fmacro-prefix-map=$nvshmem=/nvshmem")
  ptxas_flags+=(--compile-only)
  object=$stem.relocatable.cubin
fi

"$cuda/bin/nvcc" "${nvcc_flags[@]}" "$@" -ptx "$source" -o "$stem.ptx"
if ! "$cuda/bin/ptxas" "${ptxas_flags[@]}" "$stem.ptx" -o "$object" 2>"$stem.report"; then
  cat "$stem.report" >&2
  exit 1
fi
# Timings would make the report differ from one build to the next.
sed '/Compile time/d' "$stem.report" >"$stem.ptxas"
rm "$stem.report"

if [[ -v NVSHMEM_STAMP ]]; then
  # The archive is named as a file because nvlink records every -L folder in its output.
  "$cuda/bin/nvlink" "-arch=$arch" "$object" "$nvshmem/lib/libnvshmem_device.a" -o "$stem.cubin"
  rm "$object"
fi
