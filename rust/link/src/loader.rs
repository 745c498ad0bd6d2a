//! Helpers for the libraries that the links open at run time.

/// The dynamic loader's own message, which says more than `libloading`'s summary.
pub fn loader_cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}
