#!/bin/bash
# Runs the aarch64 release's command, and suites that are built for aarch64, under qemu-user.
#
# Usage: aarch64.sh STAMP RELEASE SUITE...
# qemu keeps the host's memory order, so this cannot show a missing barrier.
set -euo pipefail

tools=$(dirname "$(readlink -f "$1")")/env
qemu=$tools/bin/qemu-execve-aarch64
# With QEMU_EXECVE, a program that starts itself again is emulated again.
export QEMU_LD_PREFIX=$tools/aarch64-conda-linux-gnu/sysroot QEMU_EXECVE=$qemu
# The sysroot has no libgcc_s.
libraries=("$tools"/lib/gcc/aarch64-conda-linux-gnu/*/)
export LD_LIBRARY_PATH=${libraries[0]}

tar -xf "$2"/ferry-*-linux-aarch64.tar.gz -C "$TEST_TMPDIR" --strip-components=1
"$qemu" "$TEST_TMPDIR/ferry" run --device cpu --ranks 4 --nodes 2 --link tcp --tokens 32 --hidden 256

python -m zipfile --extract "$2"/ferry_ep-*_aarch64.whl "$TEST_TMPDIR"
"$tools/bin/aarch64-conda-linux-gnu-readelf" --file-header "$TEST_TMPDIR/ferry_ep/_native.abi3.so" | grep AArch64

# Emulated, one combine of the 4 GB case takes longer than the tests' timeout.
for suite in "${@:3}"; do
  "$qemu" "$suite" ::cpu --skip large::dense_tensors
done
