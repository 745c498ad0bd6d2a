#!/bin/bash
# Runs a test program in the guest, under software emulation, and exits with its status.
#
# Usage: run.sh GUEST_STAMP PROGRAM [OTHER_PROGRAM] [-- ARGUMENT...]
set -euo pipefail

guest=$(dirname "$(readlink -f "$1")")
shift
if [[ -e $guest/unavailable ]]; then
  echo "error: the guest's packages could not be downloaded: $(tail -n 3 "$guest/unavailable")" >&2
  exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/test"
command=("./$(basename "$1")")
while (($# > 0)) && [[ $1 != -- ]]; do
  cp -L "$1" "$work/test"
  shift
done
command+=("${@:2}")

boot() {
  local root=$guest/root
  printf '%q ' "${command[@]}" >"$work/test/command"
  {
    cat "$guest/base.cpio"
    (cd "$work" && find test | "$guest/busybox" cpio -o -H newc -R 0:0 2>/dev/null)
  } >"$work/initrd"
  QEMU_MODULE_DIR=$root/usr/lib/x86_64-linux-gnu/qemu "$root/loader" \
    --library-path "$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu" \
    "$root/usr/bin/qemu-system-x86_64" -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" \
    -nodefaults -no-user-config -no-reboot -display none -nic none \
    -accel tcg -cpu max -smp 2 -m 2048 -kernel "$guest/vmlinuz" -initrd "$work/initrd" \
    -append 'console=ttyS0 loglevel=5 panic=-1 softlockup_panic=1 mitigations=off cryptomgr.notests' \
    -serial "file:$work/console" -serial stdio -serial "file:$work/status" </dev/null | tee "$work/output"
}

# Soft-RoCE can lock up the guest's kernel. That says nothing of the program, so the cases that have
# not passed run again in a new guest, unless one has failed or three guests in a row have passed none.
barren=0
while ((barren++ < 3)); do
  boot
  status=$(tr -d -c 0-9 <"$work/status")
  if [[ -n $status ]] || grep -q FAILED "$work/output"; then
    break
  fi
  grep -m 1 -A 40 'soft lockup' "$work/console" || break
  while read -r case; do
    command+=(--skip "$case")
    barren=0
  done < <(sed -n 's/^test \(.*\) \.\.\. ok$/\1/p' "$work/output")
done
if [[ $status != 0 ]]; then
  echo "The guest's console ended with:"
  tail -n 30 "$work/console"
fi
exit "${status:-125}"
