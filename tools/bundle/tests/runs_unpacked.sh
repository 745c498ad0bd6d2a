#!/bin/bash
# Usage: runs_unpacked.sh BUNDLE
set -euxo pipefail

tar -xzf "$1" -C "$TEST_TMPDIR"
cd "$TEST_TMPDIR"

last_line() {
  env -i PATH=/usr/bin:/bin sample/run-tests "$@" | tail -n 1
}

[[ $(sample/bin/area) == 7 ]]
[[ $(last_line) == "4 passed, 0 failed" ]]
[[ $(last_line bindings) == "2 passed, 0 failed" ]]

rm sample/tools/rust/tests/libshared.so
if line=$(last_line); then
  exit 1
fi
[[ $line == "3 passed, 1 failed" ]]
