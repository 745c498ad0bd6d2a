//! The placement file. Users store it, so every later release must read each version.

use ferry_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::map::ExpertMap;

const FORMAT: &str = "ferry-placement";
const VERSION: u32 = 1;

/// The fields that every version has.
#[derive(Serialize, Deserialize)]
struct Head {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct File {
    #[serde(flatten)]
    head: Head,
    experts: usize,
    slots: Vec<Vec<usize>>,
}

impl ExpertMap {
    /// The text of a placement file.
    pub fn to_json(&self) -> String {
        let head = Head { format: FORMAT.to_owned(), version: VERSION };
        let file = File { head, experts: self.experts(), slots: self.slots().to_vec() };
        serde_json::to_string(&file).expect("it has only text and numbers") + "\n"
    }

    /// Reads the text of a placement file.
    pub fn from_json(text: &str) -> Result<Self> {
        let invalid = |problem: String| Error::invalid("the placement file", problem);
        let unreadable = |error| invalid(format!("it is not JSON of the format {FORMAT}: {error}"));
        // Some editors save a byte order mark.
        let text = text.trim_start_matches('\u{feff}');
        let Head { format, version } = serde_json::from_str(text).map_err(unreadable)?;
        if (&*format, version) != (FORMAT, VERSION) {
            return Err(invalid(format!(
                "it is version {version} of {format:?}, and this release reads version {VERSION} of {FORMAT:?}"
            )));
        }
        let File { experts, slots, .. } = serde_json::from_str(text).map_err(unreadable)?;
        Self::new(experts, slots)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    /// This text must open in every release.
    const VERSION_1: &str =
        r#"{"format":"ferry-placement","version":1,"experts":3,"slots":[[0,2],[1,2]]}"#;

    #[gtest]
    fn version_1_opens_and_is_what_is_written() -> googletest::Result<()> {
        let map = ExpertMap::new(3, vec![vec![0, 2], vec![1, 2]])?;
        expect_eq!(map.to_json().trim_end(), VERSION_1);
        for text in
            [VERSION_1.to_owned(), format!("\u{feff}{}\r\n", VERSION_1.replace(',', ",\r\n"))]
        {
            expect_eq!(ExpertMap::from_json(&text)?, map);
        }
        Ok(())
    }

    #[gtest]
    fn another_version_or_a_damaged_file_is_named() {
        for (text, cause) in [
            (r#"{"format":"ferry-placement","version":2}"#, "it is version 2 of"),
            (&VERSION_1[..60], "EOF while parsing"),
            (&VERSION_1.replace("[0,2]", "[2]"), "no rank holds expert 0"),
        ] {
            expect_that!(ExpertMap::from_json(text), err(displays_as(contains_substring(cause))));
        }
    }
}
