#!/bin/bash
# Assembles PTX for one architecture, with the toolkit that CUDA_STAMP locates.
#
# Usage: assemble.sh PTX ARCH CUBIN REPORT [PTXAS_FLAG...]
# REPORT gets the assembler's report of registers and spills.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

ptxas=$(repository_of "$CUDA_STAMP")/nvidia/cu13/bin/ptxas
if ! report=$("$ptxas" "-arch=$2" -m64 -O3 --verbose --warning-as-error "${@:5}" "$1" -o "$3" 2>&1); then
  echo "$report" >&2
  exit 1
fi
# Timings would make the report differ from one build to the next.
sed '/Compile time/d' <<<"$report" >"$4"
