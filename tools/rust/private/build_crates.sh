#!/bin/bash
# Builds all vendored crates with Cargo, offline.
#
# Usage: build_crates.sh STAMP LIBRARIES REPORT POINTER...
#   LIBRARIES  receives every library and procedural macro.
#   REPORT     receives what an editor needs: Cargo's messages and the build scripts' sources.
#   POINTER    <crate>.pointer receives the path of that crate's library, relative to itself. Cargo
#              puts a hash in the file name, so Bazel cannot declare the library itself.

# shellcheck source=tools/toolchains/env.sh
source "$TOOLCHAIN_ENV"

repository=$(repository_of "$1")
execroot=$PWD
libraries=$PWD/$2
report=$PWD/$3
shift 3

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$repository"/{Cargo.toml,Cargo.lock,lib.rs} "$work"
cd "$work"

export CARGO_HOME=$work/home
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=${HOST_CC:-$CC}
export RUSTFLAGS="--remap-path-prefix=$repository/vendor=/crates --remap-path-prefix=$work=/build"
RUSTFLAGS+=" --remap-path-prefix=$TOOLCHAIN=/toolchain"
mkdir "$CARGO_HOME"
cat >"$CARGO_HOME/config.toml" <<EOF
source.crates-io.replace-with = "vendored"
source.vendored.directory = "$repository/vendor"
EOF

# ibverbs-sys compiles all of rdma-core with CMake only to have its headers laid out. Skip that, and
# lay out the ones that its bindings include.
rdma_core=$(echo "$repository"/vendor/ibverbs-sys-*/vendor/rdma-core)
mkdir -p include/infiniband
ln -s "$rdma_core"/{libibverbs/verbs_api.h,kernel-headers/rdma/ib_user_ioctl_verbs.h} include/infiniband
ln -s "$rdma_core/kernel-headers/rdma" include/rdma
export CMAKE=true
BINDGEN_EXTRA_CLANG_ARGS="-I$work/include $BINDGEN_EXTRA_CLANG_ARGS"

# The extension uses Python's stable ABI, and takes its symbols from the interpreter that loads it.
export PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1

cross=()
if [[ -v RUST_TARGET ]]; then
  cross=("--target=$RUST_TARGET" --ignore-rust-version)
  RUSTFLAGS+=" $CROSS_RUSTFLAGS"
fi

if ! cargo build "${cross[@]}" --release --frozen --verbose --message-format=json-render-diagnostics \
  >messages.json 2>log; then
  grep -v -E '^ *(Compiling|Running) ' log >&2
  exit 1
fi
cp "target/${RUST_TARGET:-.}"/release/deps/*.rlib target/release/deps/*.so "$libraries"

# A crate can be built twice, for build scripts and for programs. The command line of the empty root
# crate tells which copy is meant.
root_command=$(grep -e '--crate-name third_party ' log)
for pointer in "$@"; do
  pattern="--extern $(basename "$pointer" .pointer)=[^ ]*/([^/ .]+)\.(rlib|rmeta|so)"
  if [[ ! $root_command =~ $pattern ]]; then
    echo "error: Cargo built no library for $pointer" >&2
    exit 1
  fi
  echo "${libraries##*/}/${BASH_REMATCH[1]}.${BASH_REMATCH[2]/rmeta/rlib}" >"$execroot/$pointer"
done

cargo metadata --frozen --format-version=1 --filter-platform=x86_64-unknown-linux-gnu >metadata.json
for file in messages.json metadata.json; do
  sed "s|$repository/vendor|/crates|g; s|$work|/build|g" "$file" | sort >"$report/$file"
done
(cd target/release && find build -path '*/out/*.rs' -exec cp --parents -t "$report" {} +)
