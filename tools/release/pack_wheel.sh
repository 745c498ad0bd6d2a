#!/bin/bash
# Packs files as a wheel. `wheel` names it after its metadata, and adds the list of hashes.
#
# Usage: pack_wheel.sh FOLDER MEMBER=FILE...

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for entry in "${@:2}"; do
  member=${entry%%=*}
  case $member in
    *.data/scripts/* | *.so) mode=755 ;;
    *) mode=644 ;;
  esac
  install -D --mode="$mode" "${entry#*=}" "$work/$member"
done

# 1980, the earliest time that a zip file can hold.
SOURCE_DATE_EPOCH=315532800 python -B -m wheel pack --dest-dir="$1" "$work" >/dev/null
