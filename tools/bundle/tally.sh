# shellcheck shell=bash
# Counts test cases, for a bundle's run-tests and for .ci/run.

passed=0
failed=0
skipped=0

# Usage: pytest_counts LOG
# Prints the numbers of cases that passed, failed and were skipped, or nothing for another program.
pytest_counts() {
  grep -a -E '^=+ ([0-9]+ [a-z]+|no tests ran).* in [0-9.]+s.* =+$' "$1" | tail -n 1 | tr -d , | awk '{
    for (i = 2; i <= NF; i++) count[$i] = $(i - 1)
    print count["passed"] + count["xpassed"], count["failed"] + count["error"] + count["errors"],
      count["skipped"] + count["xfailed"]
  }'
}

# Usage: tally STATUS [LOG]
# Adds one finished program, given its exit status. A libtest or pytest program counts as the
# cases in its log, and any other program as one case.
tally() {
  local status=$1 log=${2:-/dev/null}
  local pattern='test result: [A-Za-z]+\. [0-9]+ passed; [0-9]+ failed; [0-9]+ ignored'
  local results ok=0 bad=0 ignored=0 a b c

  results=$(grep -a -o -E "$pattern" "$log" | tr -c '0-9\n' ' ' || true)
  # rustdoc reports once per batch of examples. Elsewhere, an earlier report is a child process's.
  if ! grep -a -q -E '^test .* \(line [0-9]+\)' "$log"; then
    results=${results##*$'\n'}
  fi
  results=${results:-$(pytest_counts "$log" || true)}

  if [[ -n $results ]]; then
    while read -r a b c; do
      ((ok += a, bad += b, ignored += c, 1))
    done <<<"$results"
  elif ((status == 0)); then
    ok=1
  fi
  if ((status != 0 && bad == 0)); then
    bad=1
  fi

  ((passed += ok, failed += bad, skipped += ignored, 1))
}

# Prints the totals, and fails if a case did.
report_tally() {
  local line="$passed passed, $failed failed"
  if ((skipped > 0)); then
    line+=", $skipped skipped"
  fi
  echo "$line"
  ((failed == 0))
}
