//! A crate that uses each feature of the Rust rules.

include!(env!("SHAPE_BINDINGS"));

/// Counts the elements of a [`Shape`].
///
/// ```
/// # fn main() -> anyhow::Result<()> {
/// assert_eq!(shapes::area(shapes::Shape { rows: "2".parse()?, columns: 3 }), 6);
/// # Ok(())
/// # }
/// ```
#[cfg(feature = "area")]
pub fn area(shape: Shape) -> u32 {
    shape.rows.checked_mul(shape.columns).expect("the area fits in 32 bits")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bindings_have_the_requested_derives() {
        assert_eq!(bytemuck::cast::<[u32; 2], Shape>([0, 0]), Shape::default());
    }

    #[test]
    fn bindings_keep_comments_and_the_names_of_constants() {
        assert!(include_str!(env!("SHAPE_BINDINGS")).contains("The extent of a matrix."));
        assert_eq!(ORDER_COLUMN_MAJOR, 1);
    }
}
