//! How experts are divided among ranks.

use std::ops::Range;

/// Items divided among parts evenly and in order. The first parts each take one of the remainder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EvenSplit {
    each: usize,
    remainder: usize,
}

impl EvenSplit {
    /// Divides `items` among `parts`, which must not be 0.
    pub fn new(items: usize, parts: usize) -> Self {
        Self { each: items / parts, remainder: items % parts }
    }

    /// The items of one part.
    pub fn range(&self, part: usize) -> Range<usize> {
        let begin = |part: usize| part * self.each + part.min(self.remainder);
        begin(part)..begin(part + 1)
    }

    /// The part that has `item`, which must exist.
    pub fn part_of(&self, item: usize) -> usize {
        if item < self.remainder * (self.each + 1) {
            item / (self.each + 1)
        } else {
            (item - self.remainder) / self.each
        }
    }

    /// The size of the largest part.
    pub fn largest(&self) -> usize {
        self.range(0).len()
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn the_first_parts_take_the_remainder() {
        let split = EvenSplit::new(256, 3);
        expect_eq!([0, 1, 2].map(|part| split.range(part)), [0..86, 86..171, 171..256]);
        expect_eq!([85, 86, 170, 171].map(|item| split.part_of(item)), [0, 1, 1, 2]);
    }

    #[gtest]
    fn parts_beyond_the_items_are_empty() {
        let split = EvenSplit::new(2, 4);
        expect_eq!([0, 1, 2, 3].map(|part| split.range(part).len()), [1, 1, 0, 0]);
        expect_eq!(split.part_of(1), 1);
    }
}
