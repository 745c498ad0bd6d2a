//! What 0.2.0 has added to the crate `ferry`, as a user's program sees it. `signatures` passes by
//! compiling.
// A later release may deprecate an item, and a later Clippy may have new opinions.
#![allow(deprecated, clippy::all)]

mod calls;
mod signatures;
