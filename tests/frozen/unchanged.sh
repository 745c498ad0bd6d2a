#!/bin/bash
# Fails if a release's folder differs from its list of checksums, <release>.sha256: if a file was
# changed or removed, or was added without its checksum.
#
# Usage: unchanged.sh FOLDER
set -euo pipefail

cd "$1"
if ! diff <(cat ./*.sha256 | sort) \
  <(find -L -- */ -type f -not -path '*/__pycache__/*' -exec sha256sum {} + | sort); then
  cat <<'END'
The frozen programs differ from their checksums (< listed, > found).
A released program stands for a user's, so mend Ferry rather than the program.
For a new file, append its line above, without the "> ", to its release's list.
END
  exit 1
fi
