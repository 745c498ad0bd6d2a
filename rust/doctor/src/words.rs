//! Numbers within the sentences of the report.

/// Such as `0-3,8`, for numbers in ascending order.
pub fn ranges(numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|one, next| one + 1 == *next).map(range).collect::<Vec<_>>().join(",")
}

/// Such as `1 pair` or `3 pairs`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as `rank 3` or `ranks 0-3,8`.
pub fn named(noun: &str, numbers: &[usize]) -> String {
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges(numbers))
}
