#!/bin/bash
# Runs the pinned C++ compiler for the host, to compile or to link.
#
# Usage: host_compile.sh CXX_ARGUMENT...

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

# Debug information would otherwise carry local paths.
exec "$CXX" "-ffile-prefix-map=$PWD=." "-ffile-prefix-map=$TOOLCHAIN=/toolchain" "$@"
