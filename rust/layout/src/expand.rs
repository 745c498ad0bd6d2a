//! Gives each held token a row with each of its local experts. The kernel talks to no peer.

use ferry_core::{DType, Kernel, Result, abi};
use ferry_executor::{Grid, LaunchContext, Tensor};

use crate::plan::Plan;

/// The scratch memory with which a plan's rows are numbered by expert.
pub struct Expansion {
    block_counts: Tensor,
}

impl Expansion {
    pub fn allocate(context: &LaunchContext, plan: &Plan) -> Result<Self> {
        let (blocks, experts) = (grid(context, plan).blocks, plan.rows_per_expert.rows());
        Ok(Self { block_counts: context.device().empty(blocks as usize, experts, DType::I32)? })
    }

    /// Queues the kernels that fill `abi::PlanView::slot_row`.
    pub fn queue(&self, context: &LaunchContext, plan: &Plan) -> Result<()> {
        let block_counts = context.table(&self.block_counts);
        [abi::EXPAND_COUNT, abi::EXPAND_PLACE].into_iter().try_for_each(|phase| {
            launch(context, plan, abi::ExpandArgs { phase, block_counts, ..Default::default() })
        })
    }
}

/// Queues the kernel that turns a weight for each slot into a weight for each row.
pub fn weigh_rows(
    context: &LaunchContext,
    plan: &Plan,
    by_slot: &Tensor,
    by_row: &Tensor,
) -> Result<()> {
    let phase = abi::ExpandArgs {
        phase: abi::EXPAND_WEIGHTS,
        held_weights: context.table(by_slot),
        row_weights: context.table(by_row),
        ..Default::default()
    };
    launch(context, plan, phase)
}

/// `phase` has the arguments that differ between phases.
fn launch(context: &LaunchContext, plan: &Plan, phase: abi::ExpandArgs) -> Result<()> {
    let args = abi::ExpandArgs {
        plan: plan.view(context)?,
        window: context.window.header(),
        held_ids: context.table(&plan.held_ids),
        id_bytes: plan.held_ids.dtype().size() as u32,
        local_experts: plan.rows_per_expert.rows() as u32,
        ..phase
    };
    context.launch(Kernel::Expand(args), grid(context, plan))
}

/// Each warp has a counter for each local expert in shared memory.
fn grid(context: &LaunchContext, plan: &Plan) -> Grid {
    let counter_bytes = 4 * plan.rows_per_expert.rows().max(1) as u32;
    let warps = (context.budget.shared_bytes / counter_bytes).min(32);
    let blocks = plan.shape.capacity.div_ceil(8 * warps).clamp(1, context.budget.sms);
    Grid { blocks, warps, shared_bytes: warps * counter_bytes }
}
