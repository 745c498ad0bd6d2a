#!/bin/bash
# Compiles one CUDA source for one architecture.
#
# Usage: compile.sh SOURCE ARCH STEM [NVCC_FLAG...]
# Writes STEM.ptx, STEM.cubin and STEM.ptxas, the assembler's report of registers and spills.
# CUDA_STAMP locates the toolkit. NVSHMEM_STAMP, if set, locates the headers of an NVSHMEM.
#
# If OBJECTS_FOR lists architectures, the PTX is assembled for each of those instead, and left for
# nvlink as STEM.<architecture>.cubin, with its report beside it.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

source=$1
arch=$2
stem=$3
shift 3

cuda=$(repository_of "$CUDA_STAMP")/nvidia/cu13
nvcc_flags=(-ccbin "$CXX" -std=c++20 -O3 -Werror all-warnings -I. "-arch=${arch/sm_/compute_}")
ptxas_flags=(-m64 -O3 --verbose --warning-as-error)

# Two things would carry a local path into the code: __FILE__ in a toolkit header, and the names of
# symbols with internal linkage, which hold a hash of the source's absolute path.
nvcc_flags+=(-Xcompiler "-fmacro-prefix-map=$cuda=/cuda" -Xcicc "--orig_src_path_name=$source")

if [[ -v NVSHMEM_STAMP ]]; then
  nvshmem=$(repository_of "$NVSHMEM_STAMP")/nvidia/nvshmem
  nvcc_flags+=(-isystem "$nvshmem/include" -Xcompiler "-fmacro-prefix-map=$nvshmem=/nvshmem")
fi
if [[ -v OBJECTS_FOR ]]; then
  nvcc_flags+=(-rdc=true)
  ptxas_flags+=(--compile-only)
fi

# Usage: assemble ARCH OUTPUT_STEM
assemble() {
  if ! "$cuda/bin/ptxas" "-arch=$1" "${ptxas_flags[@]}" "$stem.ptx" -o "$2.cubin" 2>"$2.report"; then
    cat "$2.report" >&2
    exit 1
  fi
  # Timings would make the report differ from one build to the next.
  sed '/Compile time/d' "$2.report" >"$2.ptxas"
  rm "$2.report"
}

"$cuda/bin/nvcc" "${nvcc_flags[@]}" "$@" -ptx "$source" -o "$stem.ptx"
if [[ -v OBJECTS_FOR ]]; then
  for target in $OBJECTS_FOR; do
    assemble "$target" "$stem.$target"
  done
else
  assemble "$arch" "$stem"
fi
