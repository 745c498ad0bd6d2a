# shellcheck shell=bash
# Sourced by tools/lint and tools/format: sorts files by language and provides the pinned tools.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
linters=$("$root/tools/conda/prefix" lint)/bin
rust=()
cuda=()
starlark=()
python=()
shell=()

# Fills the arrays above from the given files and folders, or else from the whole workspace, leaving
# out what Git ignores. Changes to the workspace's root.
find_sources() {
  local paths=() path files file
  for path in "${@:-$root}"; do
    paths+=("$(realpath -e "$path")")
  done
  cd "$root" || return
  files=$(git -c core.quotePath=false ls-files --cached --others --exclude-standard "${paths[@]}")

  while read -r file; do
    # Git still lists a file whose deletion is not staged.
    [[ -f $file ]] || continue
    case ${file##*/} in
      *.rs) rust+=("$file") ;;
      *.cc | *.cu | *.cuh | *.h) cuda+=("$file") ;;
      *.bazel | *.bzl | WORKSPACE) starlark+=("$file") ;;
      *.py | *.pyi) python+=("$file") ;;
      *.sh) shell+=("$file") ;;
      *.*) ;;
      *) if head -n 1 "$file" | grep -q '^#!.*bash'; then shell+=("$file"); fi ;;
    esac
  done <<<"$files"
}

# Usage: for_each_misformatted_rust COMMAND...
# Calls `COMMAND FILE` with the formatted text as its input. rustfmt reads from a pipe because,
# given a path, it would also take on that file's submodules.
for_each_misformatted_rust() {
  local rustfmt file text status=0
  ((${#rust[@]} > 0)) || return 0
  rustfmt=$(tools/conda/prefix toolchain)/bin/rustfmt || return
  for file in "${rust[@]}"; do
    if ! text=$("$rustfmt" <"$file"); then
      echo "error: rustfmt cannot parse $file" >&2
      status=1
    elif ! cmp -s "$file" - <<<"$text"; then
      "$@" "$file" <<<"$text" || status=1
    fi
  done
  return $status
}

# Usage: run_on ARRAY LINTER [ARGUMENT...]
# Runs a linter on the files of one of the arrays, unless there are none.
run_on() {
  local -n selected=$1
  ((${#selected[@]} == 0)) || "$linters/$2" "${@:3}" "${selected[@]}"
}
