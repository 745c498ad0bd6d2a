#!/bin/bash
# Runs its arguments as a command in the toolchain's environment.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"
exec "$@"
