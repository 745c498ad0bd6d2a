#!/bin/bash
# Usage: spill_is_caught.sh CHECKER REPORT
set -euo pipefail

if message=$(python "$1" "$2" 2>&1); then
  echo "the check passed a kernel that spills" >&2
  exit 1
fi
grep 'reverse spills registers' <<<"$message"
