//! Turns the record that a kernel leaves in the status block into an error.

use crate::arguments::is_low_latency;
use crate::blame::{Blame, Cause};
use crate::error::Error;
use crate::format::format_name;
use crate::{abi, dtype};

/// The name of an `abi::Operation`.
pub fn operation_name(operation: u32) -> &'static str {
    match operation {
        0 => "the time between calls",
        abi::OP_BARRIER => "barrier",
        abi::OP_COUNT => "plan with exact sizes",
        abi::OP_PLAN => "plan",
        abi::OP_PLAN_DISPATCH => "plan and dispatch",
        abi::OP_DISPATCH => "dispatch",
        abi::OP_DISPATCH_WEIGHTS => "dispatch of weights",
        abi::OP_COMBINE => "combine",
        abi::OP_COMBINE_WEIGHTS => "combine of weights",
        abi::OP_LOW_LATENCY_DISPATCH => "low-latency dispatch",
        abi::OP_LOW_LATENCY_COMBINE => "low-latency combine",
        abi::OP_FETCH_WEIGHTS => "fetch of weights",
        abi::OP_REDUCE_GRADIENTS => "reduction of gradients",
        abi::OP_MOVE_EXPERTS => "move of experts",
        _ => "an unknown operation",
    }
}

fn is_combine(operation: u32) -> bool {
    [abi::OP_COMBINE, abi::OP_LOW_LATENCY_COMBINE].contains(&operation)
}

/// Whether the call moves rows between experts and their copies in spare slots.
fn is_of_copies(operation: u32) -> bool {
    [abi::OP_FETCH_WEIGHTS, abi::OP_REDUCE_GRADIENTS].contains(&operation)
}

fn field_name(field: u32, operation: u32) -> &'static str {
    match field {
        abi::FIELD_OPERATION => "the operation",
        abi::FIELD_CHANNELS => "the SMs in use",
        abi::FIELD_EXPERTS => "the number of experts",
        abi::FIELD_TOPK if is_of_copies(operation) => "the spare slots",
        abi::FIELD_HIDDEN if is_of_copies(operation) => "an expert's size in units of 16 bytes",
        abi::FIELD_HIDDEN if operation == abi::OP_MOVE_EXPERTS => "an expert's size in bytes",
        abi::FIELD_VARIANT if operation == abi::OP_MOVE_EXPERTS => "the placements",
        abi::FIELD_SCALES if is_combine(operation) => "the format of the returning rows",
        abi::FIELD_WEIGHTED if operation == abi::OP_LOW_LATENCY_COMBINE => "ready counters",
        abi::FIELD_TOPK => "top-k",
        abi::FIELD_TYPE => "the dtype",
        abi::FIELD_HIDDEN => "the hidden size",
        abi::FIELD_SCALES => "the scales per row",
        abi::FIELD_ALIGNMENT => "the arrangement of rows",
        abi::FIELD_WEIGHTED => "weights",
        abi::FIELD_MAX_TOKENS if is_low_latency(operation) => "the maximum tokens",
        // In normal mode only the plan that `balance` makes has this field.
        abi::FIELD_MAX_TOKENS => "the spare slots",
        abi::FIELD_VARIANT if operation == abi::OP_LOW_LATENCY_COMBINE => "splitting the halves",
        abi::FIELD_VARIANT if operation == abi::OP_COMBINE => "the order of the sum",
        abi::FIELD_VARIANT => "the cast",
        _ => "the plan",
    }
}

fn sum_order_name(order: u32) -> Option<&'static str> {
    match order {
        abi::SUM_BY_RANK => Some("by rank"),
        abi::SUM_BY_SLOT => Some("by slot"),
        abi::SUM_WITHOUT_NODES => Some("by slot without sums on nodes"),
        abi::SUM_ONCE => Some("rounded once"),
        _ => None,
    }
}

fn field_value(field: u32, operation: u32, value: u64) -> String {
    let flag = |off, on| match value {
        0 => Some(off),
        1 => Some(on),
        _ => None,
    };
    let name = match field {
        abi::FIELD_OPERATION => Some(operation_name(value as u32)),
        abi::FIELD_TYPE => {
            dtype::NAMES.iter().find(|(dtype, _)| *dtype as u64 == value).map(|(_, name)| *name)
        }
        abi::FIELD_ALIGNMENT if value == 0 => Some("a row per rank"),
        abi::FIELD_ALIGNMENT => return format!("a row per expert, aligned to {value}"),
        abi::FIELD_SCALES if is_combine(operation) => flag("their own", "fp8"),
        abi::FIELD_SCALES if value >> abi::PAYLOAD_SHIFT != 0 => {
            let (scales, words) = (value % (1 << abi::PAYLOAD_SHIFT), value >> abi::PAYLOAD_SHIFT);
            return format!("{scales} and a payload of {} bytes", 4 * words);
        }
        abi::FIELD_WEIGHTED if operation == abi::OP_LOW_LATENCY_COMBINE => flag("none", "some"),
        abi::FIELD_WEIGHTED => flag("none", "weights"),
        abi::FIELD_VARIANT if operation == abi::OP_LOW_LATENCY_COMBINE => flag("unsplit", "split"),
        abi::FIELD_VARIANT if operation == abi::OP_COMBINE => {
            u32::try_from(value).ok().and_then(sum_order_name)
        }
        abi::FIELD_VARIANT if operation == abi::OP_MOVE_EXPERTS => {
            return format!("those with the hash {value:08x}");
        }
        abi::FIELD_VARIANT => u32::try_from(value).ok().and_then(format_name),
        abi::FIELD_PLAN => return format!("the one from call {value}"),
        _ => None,
    };
    name.map_or_else(|| value.to_string(), str::to_owned)
}

/// Who is to blame for a fault that a kernel of `rank` has recorded, if the record alone says so.
/// For a timeout it does not: the awaited peer may itself be waiting for another.
pub fn blame_for(fault: &abi::Fault, rank: usize) -> Option<Blame> {
    let value = |value| field_value(fault.field, fault.operation, value);
    Some(match fault.kind {
        abi::FAULT_PEER_REFUSED => Blame { rank: fault.peer as usize, cause: Cause::Refused },
        abi::FAULT_MASKED => Blame { rank, cause: Cause::Masked },
        abi::FAULT_MISMATCH => Blame {
            rank,
            cause: Cause::Mismatch {
                what: field_name(fault.field, fault.operation).to_owned(),
                ours: value(fault.ours),
                peer: fault.peer as usize,
                theirs: value(fault.theirs),
            },
        },
        _ => return None,
    })
}

/// The error for a fault of `rank` that no peer is to blame for.
pub fn own_error(fault: &abi::Fault, rank: usize) -> Error {
    let (operation, call) = (operation_name(fault.operation), fault.call);
    match fault.kind {
        abi::FAULT_ABORTED => Error::Aborted { rank, operation, call },
        abi::FAULT_OVERFLOW => {
            Error::Overflow { rank, call, rows: fault.theirs, capacity: fault.ours }
        }
        abi::FAULT_OUT_OF_TURN => Error::TooManyInFlight { limit: fault.ours as usize },
        abi::FAULT_STALE => {
            Error::invalid(operation, "its layout or plan was made before the group recovered")
        }
        abi::FAULT_NOT_DISPATCHED => {
            let (token, slot, id) = (fault.ours, fault.field, fault.theirs);
            let problem = format!(
                "on rank {rank}, token {token}, slot {slot} names expert {id} in {operation} \
                 (call {call}), but the dispatch did not send that token there"
            );
            Error::invalid("topk_idx", problem)
        }
        abi::FAULT_TOO_MANY_EXPERTS => {
            let (token, experts, topk) = (fault.ours, fault.theirs, fault.field);
            let problem = format!(
                "on rank {rank}, token {token} has {experts} experts, but a token may have at most \
                 {topk}"
            );
            Error::invalid("routing_map", problem)
        }
        abi::FAULT_NOT_READY => {
            let (index, value, threshold) = (fault.field, fault.theirs, fault.ours);
            let problem = format!(
                "on rank {rank}, counter {index} was still {value} and not {threshold} when \
                 {operation} (call {call}) timed out"
            );
            Error::invalid("the ready counters", problem)
        }
        abi::FAULT_FOREIGN_EXPERT => {
            let (holder, slot, expert) = (fault.peer, fault.ours, fault.theirs);
            let problem = format!(
                "in {operation} (call {call}), spare slot {slot} of rank {holder} names expert \
                 {expert}, which is not in that rank's node"
            );
            Error::invalid("the mapping", problem)
        }
        _ => Error::Stalled { rank, operation, call },
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_mismatch_names_the_field_and_both_values() {
        let fault = abi::Fault {
            kind: abi::FAULT_MISMATCH,
            peer: 3,
            operation: abi::OP_COMBINE,
            field: abi::FIELD_TYPE,
            call: 7,
            ours: abi::TYPE_BF16.into(),
            theirs: abi::TYPE_F32.into(),
        };
        let scene =
            crate::blame::Scene { operation: operation_name(fault.operation), call: fault.call };
        expect_eq!(
            blame_for(&fault, 1).unwrap().to_error(scene, &[]).to_string(),
            "ranks disagree on the dtype in combine (call 7): rank 1 has bf16, rank 3 has f32"
        );
    }

    #[gtest]
    fn a_field_that_the_modes_share_is_named_for_its_use_in_each() {
        let name = |operation| field_name(abi::FIELD_MAX_TOKENS, operation);
        expect_eq!(name(abi::OP_LOW_LATENCY_DISPATCH), "the maximum tokens");
        expect_eq!(name(abi::OP_PLAN), "the spare slots");
        expect_eq!(name(abi::OP_PLAN_DISPATCH), "the spare slots");
    }
}
