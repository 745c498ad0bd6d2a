#!/bin/bash
# Runs rustc, clippy-driver or rustdoc with the arguments that are only known when an action runs.
#
# Usage: rustc.sh PROGRAM ARGUMENT...
# Two kinds of argument are handled here, and the rest are the program's own:
#   --set-env=NAME=VALUE         sets a variable, with ${pwd} standing for the execution root.
#   --extern-pointer=NAME=FILE   is --extern for the library that FILE names (see build_crates.sh).

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

program=$1
shift

arguments=("-Clinker=$CC" "-Lnative=$TOOLCHAIN/lib")
if [[ $program != rustdoc ]]; then
  arguments+=("--remap-path-prefix=$PWD=." "--remap-path-prefix=$TOOLCHAIN=/toolchain")
fi

for argument in "$@"; do
  value=${argument#*=}
  case $argument in
    --set-env=*) export "${value//\$\{pwd\}/$PWD}" ;;
    --extern-pointer=*)
      pointer=${value#*=}
      arguments+=("--extern=${value%%=*}=${pointer%/*}/$(<"$pointer")")
      ;;
    *) arguments+=("$argument") ;;
  esac
done

exec "$program" "${arguments[@]}"
