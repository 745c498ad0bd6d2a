//! A C interface to the `shapes` crate.

/// Counts the elements of a shape.
#[unsafe(no_mangle)]
pub extern "C" fn shape_area(shape: shapes::Shape) -> u32 {
    shapes::area(shape)
}
