//! What one rank measures, and sends to the rank that prints the report.

use serde::{Deserialize, Serialize};

use crate::selection::{Memory, Operation};

/// One rank's part in one result.
#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub op: Operation,
    pub memory: Memory,
    /// Microseconds per call, for each sample.
    pub samples: Vec<f64>,
    /// The bytes of the rank's own tokens.
    pub token_bytes: usize,
    /// The bytes of the rows that its experts receive or return.
    pub row_bytes: usize,
    /// The bytes that cross between nodes for its tokens.
    pub wire_bytes: usize,
}

/// All that one rank has measured. On one node, only `calls` and `max_rows` are filled in.
#[derive(Default, Serialize, Deserialize)]
pub struct Measured {
    pub calls: Vec<Measurement>,
    /// The rows that one dispatch sends to other nodes.
    pub wire_rows: u64,
    /// The rows of a fused dispatch's output.
    pub max_rows: Option<usize>,
    /// Normal mode again, with a tenth of the tokens.
    pub tenth: Vec<Measurement>,
    /// Samples of one low-latency dispatch by itself: soon after another, and after a pause.
    pub alone: Option<[Vec<f64>; 2]>,
    pub socket: Option<Baseline>,
}

/// The speed of plain TCP sockets between the same ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Baseline {
    /// The slowest rank's GB/s, while every rank streams to a rank of the next node.
    pub stream_gbps: f64,
    /// Half of a round trip of one token's bytes between rank 0 and its partner, both spinning.
    pub one_way_us: f64,
}
