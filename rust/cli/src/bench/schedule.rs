//! Which calls of normal mode are timed, and how much room their tensors have.

use anyhow::Result;
use ferry::interop::capabilities;

use crate::machine::Machine;
use crate::selection::{Memory, Operation, Selection};
use crate::variant::Variant;
use crate::workload::Shape;

/// A fused dispatch is also timed together with its combine if no rank has more tokens than this.
const STEP_TOKENS: usize = 512;

pub struct Schedule {
    /// The calls that move rows. Each is timed with each of `memories`.
    pub ops: Vec<Operation>,
    pub memories: Vec<Memory>,
    pub has_layout: bool,
    /// The rows of a fused dispatch's output. Any other has exactly those that it needs.
    pub max_rows: Option<usize>,
    /// The bytes that one row takes in the tensors on the experts' side that exist at once.
    pub row_bytes: usize,
}

impl Schedule {
    /// `most_rows` are those of the rank that receives the most.
    pub fn new(
        machine: &Machine,
        shape: &Shape,
        variant: Variant,
        selection: &Selection,
        most_rows: usize,
    ) -> Result<Self> {
        let has_step = selection.has(
            Operation::Step,
            variant.fused && shape.tokens <= STEP_TOKENS && !machine.plays_peers,
        );
        let mut ops = vec![Operation::Dispatch, Operation::Combine];
        ops.retain(|&op| selection.has(op, true));
        ops.extend(has_step.then_some(Operation::Step));
        ops.extend(selection.has(Operation::Plan, false).then_some(Operation::Plan));
        let mut memories = selection.memories();
        let has_layout =
            selection.has(Operation::Layout, !variant.fused) && memories.contains(&Memory::Caller);
        memories.retain(|&memory| memory == Memory::Caller || !variant.is_per_expert());

        let usual_rows = affordable_rows(machine, shape)?.max(most_rows);
        let max_rows = variant.fused.then(|| selection.max_rows.unwrap_or(usual_rows));
        let (dispatched, combined) = (shape.dispatched_bytes(), 2 * shape.hidden);
        let row_bytes = if has_step { dispatched + combined } else { dispatched.max(combined) };
        Ok(Self { ops, memories, has_layout, max_rows, row_bytes })
    }
}

/// The rows that are enough for any routing, or fewer if the outputs of dispatch and the inputs of
/// combine would then take more than three quarters of a device's memory.
fn affordable_rows(machine: &Machine, shape: &Shape) -> Result<usize> {
    let sharers = machine.ranks_on_a_device(shape.ranks);
    let bytes = capabilities(&machine.device(0)?).memory_bytes / 4 * 3 / sharers;
    Ok(shape.worst_case_rows().min(bytes / (shape.dispatched_bytes() + 2 * shape.hidden)))
}
