//! The ways in which the rows of a low-latency combine can cross between nodes.

use std::fmt;
use std::str::FromStr;

use ferry_core::{Error, Result};

/// How the rows of a low-latency combine cross between nodes. On one node it changes nothing.
///
/// With any path but [`ReturnPath::Direct`], a rank connects only to its own rail, and its window gets
/// room for all rows that it may receive. The send half of a split combine then does the whole call, and
/// so waits for its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReturnPath {
    /// Each row goes straight from its expert's rank to its token's.
    #[default]
    Direct,
    /// Each row returns through the rank of its node that is on the token's rail. The results have the
    /// same bits as with [`ReturnPath::Direct`].
    Rail,
    /// That rank sums its node's rows for the token first, so that a token crosses the wire once for each
    /// node. Each such sum is rounded, so results depend on which ranks share a node.
    NodeSums,
}

const NAMES: [(ReturnPath, &str); 3] = [
    (ReturnPath::Direct, "direct"),
    (ReturnPath::Rail, "rail"),
    (ReturnPath::NodeSums, "node-sums"),
];

impl fmt::Display for ReturnPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(path, _)| path == self).expect("each has a name").1)
    }
}

impl FromStr for ReturnPath {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = || {
            Error::invalid("the return path", format!("{name:?} is not direct, rail or node-sums"))
        };
        NAMES.iter().find(|(_, its)| *its == name).map(|(path, _)| *path).ok_or_else(unknown)
    }
}
