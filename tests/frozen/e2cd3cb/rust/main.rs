//! The crate `ferry` as a user's program sees it. `signatures` and `traits` pass by compiling.
// A later release may deprecate an item, and a later Clippy may have new opinions.
#![allow(deprecated, clippy::all)]

mod calls;
mod signatures;
mod traits;
mod values;
