#!/bin/bash
# Runs pytest with the `python3` on PATH, and takes its arguments as a Rust test does.
#
# Usage: run_pytest.sh FOLDER [WORD...] [--skip=WORD...] [PYTEST_OPTION...]
# A word selects the cases whose names contain it, and --skip leaves such cases out.
set -euo pipefail

folder=$1
shift
selection=
while (($# > 0)) && [[ $1 != -* ]]; do
  selection+=${selection:+ or }$1
  shift
done
while [[ ${1-} == --skip=* ]]; do
  selection="${selection:+($selection) and }not ${1#*=}"
  shift
done

status=0
python3 -m pytest "$folder" -k "$selection" --basetemp="$TEST_TMPDIR/pytest" "$@" || status=$?

# One selection goes to many test programs, so it may well match nothing in this one.
no_cases=5
if [[ $status == "$no_cases" && -n $selection ]]; then
  status=0
fi
exit "$status"
