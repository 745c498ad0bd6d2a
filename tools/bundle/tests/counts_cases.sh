#!/bin/bash
# Checks the totals that tally.sh makes of each kind of log.
set -euo pipefail

# Usage: expect TOTALS STATUS [LOG_LINE...]
expect() {
  local totals
  printf '%s\n' "${@:3}" >"$TEST_TMPDIR/log"
  totals=$(
    source tools/bundle/tally.sh
    tally "$2" "$TEST_TMPDIR/log"
    report_tally || true
  )
  if [[ $totals != "$1" ]]; then
    echo "line ${BASH_LINENO[0]}: expected '$1', got '$totals'" >&2
    exit 1
  fi
}

result() {
  echo "test result: ok. $1 passed; $2 failed; $3 ignored; 0 measured; 0 filtered out"
}

expect "1 passed, 0 failed" 0 "not libtest"
expect "0 passed, 1 failed" 139 "running 3 tests"
expect "2 passed, 3 failed" 101 "$(result 2 3 0)"
expect "2 passed, 1 failed" 134 "$(result 2 0 0)" "crashed on the way out"
expect "5 passed, 0 failed" 0 "$(result 1 0 0)" "$(result 5 0 0)"
expect "3 passed, 0 failed" 0 "test lib.rs - f (line 3) ... ok" "$(result 1 0 0)" "$(result 2 0 0)"
expect "5 passed, 0 failed, 1 skipped" 0 "$(result 5 0 1)"

expect "7 passed, 0 failed, 3 skipped" 0 "SKIPPED [2] test_a.py:3: a reason" \
  "==== 7 passed, 2 skipped, 4 deselected, 1 xfailed, 1 warning in 75.02s (0:01:15) ===="
expect "1 passed, 4 failed" 1 "= 9 passed in 0.10s =" "= 2 failed, 1 passed, 2 errors in 0.31s ="
expect "0 passed, 1 failed" 2 "=== 1 error in 0.05s ==="
expect "0 passed, 0 failed" 0 "=== 3 deselected in 0.01s ==="
expect "0 passed, 1 failed" 5 "=== no tests ran in 0.01s ==="
