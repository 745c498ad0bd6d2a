//! Turns the record that a kernel leaves in the status block into an error.

use std::time::Duration;

use crate::{Error, abi, dtype};

/// The name of an `abi::Operation`.
pub fn operation_name(operation: u32) -> &'static str {
    match operation {
        abi::OP_BARRIER => "barrier",
        abi::OP_COUNT => "plan with exact sizes",
        abi::OP_PLAN => "plan",
        abi::OP_DISPATCH => "dispatch",
        abi::OP_DISPATCH_WEIGHTS => "dispatch of weights",
        abi::OP_COMBINE => "combine",
        abi::OP_COMBINE_WEIGHTS => "combine of weights",
        abi::OP_LOW_LATENCY_DISPATCH => "low-latency dispatch",
        abi::OP_LOW_LATENCY_COMBINE => "low-latency combine",
        _ => "an unknown operation",
    }
}

fn term_name(term: u32, operation: u32) -> &'static str {
    match term {
        abi::TERM_OPERATION => "the operation",
        abi::TERM_CHANNELS => "the SMs in use",
        abi::TERM_EXPERTS => "the number of experts",
        abi::TERM_TOPK => "top-k",
        abi::TERM_TYPE => "the dtype",
        abi::TERM_HIDDEN => "the hidden size",
        abi::TERM_SCALES => "the scales per row",
        abi::TERM_ALIGNMENT => "the arrangement of rows",
        abi::TERM_WEIGHTED => "weights",
        abi::TERM_MAX_TOKENS => "the maximum tokens",
        abi::TERM_VARIANT if operation == abi::OP_LOW_LATENCY_COMBINE => "splitting the halves",
        abi::TERM_VARIANT if operation == abi::OP_COMBINE => "the order of the sum",
        abi::TERM_VARIANT => "the cast",
        _ => "the plan",
    }
}

fn term_value(term: u32, operation: u32, value: u64) -> String {
    let pick = |names: &[&'static str]| names.get(value as usize).copied();
    let name = match term {
        abi::TERM_OPERATION => Some(operation_name(value as u32)),
        abi::TERM_TYPE => {
            dtype::NAMES.iter().find(|(dtype, _)| *dtype as u64 == value).map(|(_, name)| *name)
        }
        abi::TERM_ALIGNMENT if value == 0 => Some("a row per rank"),
        abi::TERM_ALIGNMENT => return format!("a row per expert, aligned to {value}"),
        abi::TERM_WEIGHTED => pick(&["none", "weights"]),
        abi::TERM_VARIANT if operation == abi::OP_LOW_LATENCY_COMBINE => {
            pick(&["unsplit", "split"])
        }
        abi::TERM_VARIANT if operation == abi::OP_COMBINE => pick(&["by rank", "by slot"]),
        abi::TERM_VARIANT => {
            pick(&["none", "fp8", "fp8 with power-of-two scales", "fp8 with ue8m0"])
        }
        abi::TERM_PLAN => return format!("the one from call {value}"),
        _ => None,
    };
    name.map_or_else(|| value.to_string(), str::to_owned)
}

/// The error that `fault` stands for on `rank`. `departure` says what became of a peer that left,
/// in words that follow "rank 3, which".
pub fn describe_fault(
    fault: &abi::Fault,
    rank: usize,
    timeout: Duration,
    departure: impl FnOnce(usize) -> String,
) -> Error {
    let (peer, call) = (fault.peer as usize, fault.call);
    let operation = operation_name(fault.operation);
    let mismatch =
        |what, ours, theirs| Error::Mismatch { operation, call, what, rank, ours, peer, theirs };
    match fault.kind {
        // A rank waits for itself when it waits for its own puts to leave.
        abi::FAULT_TIMEOUT if peer == rank => Error::Link {
            rank,
            cause: format!(
                "its puts did not leave within {timeout:?} in {operation} (call {call})"
            ),
        },
        abi::FAULT_TIMEOUT => Error::Timeout { rank, peer, operation, call, timeout },
        abi::FAULT_ABORTED => Error::Aborted { rank, operation, call },
        abi::FAULT_PEER_GONE => Error::PeerLeft { peer, operation, call, cause: departure(peer) },
        abi::FAULT_PEER_REFUSED => Error::PeerRefused { peer, operation, call },
        abi::FAULT_MISMATCH => mismatch(
            term_name(fault.term, fault.operation),
            term_value(fault.term, fault.operation, fault.ours),
            term_value(fault.term, fault.operation, fault.theirs),
        ),
        abi::FAULT_OVERFLOW => {
            Error::Overflow { rank, call, rows: fault.theirs, capacity: fault.ours }
        }
        abi::FAULT_OUT_OF_TURN => Error::TooManyInFlight { limit: fault.ours as usize },
        _ => Error::Stalled { rank, operation, call },
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_mismatch_names_the_term_and_both_values() {
        let fault = abi::Fault {
            kind: abi::FAULT_MISMATCH,
            peer: 3,
            operation: abi::OP_COMBINE,
            term: abi::TERM_TYPE,
            call: 7,
            ours: abi::TYPE_BF16.into(),
            theirs: abi::TYPE_F32.into(),
        };
        expect_eq!(
            describe_fault(&fault, 1, Duration::ZERO, |_| String::new()).to_string(),
            "ranks disagree on the dtype in combine (call 7): rank 1 has bf16, rank 3 has f32"
        );
    }
}
