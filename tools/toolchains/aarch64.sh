# shellcheck shell=bash
# Takes the place of env.sh in an action that compiles Rust for aarch64.

# shellcheck source=tools/toolchains/env.sh
source "${BASH_SOURCE[0]%/*}/env.sh"

export HOST_CC=$CC
export RUST_TARGET=aarch64-unknown-linux-gnu
TOOLCHAIN=$(repository_of "$AARCH64_STAMP")/env
export PATH=$TOOLCHAIN/bin:$PATH
export CC=$TOOLCHAIN/bin/aarch64-conda-linux-gnu-gcc

# Ferry's generated types come from the host's build. These are for the crates' own build scripts.
BINDGEN_EXTRA_CLANG_ARGS="--sysroot=$TOOLCHAIN/aarch64-conda-linux-gnu/sysroot"
BINDGEN_EXTRA_CLANG_ARGS+=" -isystem $("$CC" -print-file-name=include)"

# This rustc is a version older than the host's. It has the few newer features that some crates use, but
# as unstable ones.
export RUSTC_BOOTSTRAP=1
export CROSS_RUSTFLAGS='-Zcrate-attr=feature(cfg_select,ptr_as_ref_unchecked,cold_path,atomic_try_update)'
