#!/bin/bash
# Usage: runs_python.sh BUNDLE VENV_STAMP
set -euxo pipefail

python_folder=$(dirname "$(readlink -f "$2")")/env/bin
tar -xzf "$1" -C "$TEST_TMPDIR"
cd "$TEST_TMPDIR"

last_line() {
  env -i PATH="$python_folder:/usr/bin:/bin" mixed/run-tests "$@" | tail -n 1
}

[[ $(last_line) == "5 passed, 0 failed" ]]
[[ $(last_line --rust) == "2 passed, 0 failed" ]]
[[ $(last_line --python) == "3 passed, 0 failed" ]]
[[ $(last_line rootpath child --nocapture) == "3 passed, 0 failed" ]]
[[ $(last_line outputs_hold) == "1 passed, 0 failed" ]]
[[ $(last_line --python child --exitfirst) == "1 passed, 0 failed" ]]
[[ $(last_line --python rootpath child --skip=child) == "1 passed, 0 failed" ]]
[[ $(last_line --suite=outputs) == "2 passed, 0 failed" ]]
[[ $(last_line --suite=outputs,python --skip=outputs_hold) == "4 passed, 0 failed" ]]
[[ $(last_line --suite=misspelt) == "" ]]
[[ $(last_line --gpu) == "1 passed, 0 failed" ]]
[[ $(last_line --cpu) == "4 passed, 0 failed" ]]

rm mixed/tools/bundle/tests/python/modules/sample.py
if line=$(last_line --python); then
  exit 1
fi
[[ $line == "2 passed, 1 failed" ]]
