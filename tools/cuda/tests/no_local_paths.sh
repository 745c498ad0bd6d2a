#!/bin/bash
# Checks that device code does not depend on where it is built.
#
# Usage: no_local_paths.sh COMPILE CUDA_STAMP SOURCE CUBIN FATBIN...
# CUBIN is what Bazel made of SOURCE for sm_90a.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

compile=$PWD/$1
assemble=$(dirname "$compile")/assemble.sh
export CUDA_STAMP=$PWD/$2
source=$3
cubin=$PWD/$4
shift 4

# Every sandbox and every external repository is under Bazel's output base.
output_base=$(dirname "$(dirname "$(repository_of "$CUDA_STAMP")")")
workspace=$(readlink -f "$source")
workspace=${workspace%"$source"}
if grep -l -F -e "$output_base" -e "$workspace${source%%/*}/" "$cubin" "$@"; then
  echo "the files above hold a local path" >&2
  exit 1
fi

# A hash of a path cannot be searched for, but it changes when the source moves.
cp --parents --dereference "$(dirname "$source")"/*.{cu,cuh} "$TEST_TMPDIR"
cd "$TEST_TMPDIR" || exit
"$compile" "$source" sm_90 moved.ptx
"$assemble" moved.ptx sm_90a moved.cubin moved.ptxas
cmp moved.cubin "$cubin"
