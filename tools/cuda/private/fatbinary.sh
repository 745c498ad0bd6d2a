#!/bin/bash
# Runs the fatbinary of the toolkit that CUDA_STAMP locates.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"
exec "$(repository_of "$CUDA_STAMP")/nvidia/cu13/bin/fatbinary" "$@"
