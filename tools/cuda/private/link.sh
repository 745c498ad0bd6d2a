#!/bin/bash
# Links device code with the device library of the NVSHMEM that NVSHMEM_STAMP locates.
#
# Usage: link.sh ARCH OUTPUT OBJECT...

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

# The archive is named as a file because nvlink records every -L folder in its output.
exec "$(repository_of "$CUDA_STAMP")/nvidia/cu13/bin/nvlink" --warning-as-error "-arch=$1" -o "$2" "${@:3}" \
  "$(repository_of "$NVSHMEM_STAMP")/nvidia/nvshmem/lib/libnvshmem_device.a"
