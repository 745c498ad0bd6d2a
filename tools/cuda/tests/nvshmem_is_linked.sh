#!/bin/bash
# Checks that each cubin defines the state that NVSHMEM's host library fills in.
set -euo pipefail

for cubin in "$@"; do
  x86_64-conda-linux-gnu-readelf --wide --symbols "$cubin" 2>/dev/null |
    grep -E ' [0-9]+ nvshmemi_device_state_d$'
done
