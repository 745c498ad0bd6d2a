//! Normal mode across nodes: sizes the kernels of each call, and queues them.
//!
//! A call is two kernels. In the entry kernel all ranks exchange call headers, and the second
//! kernel moves the data in rounds. The protocols are in `cuda/internode`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod rounds;

use ferry_core::{Kernel, Result, abi, chunk_bytes, staged_bytes};
use ferry_executor::{Budget, Grid, LaunchContext};
use ferry_layout::Transport;

/// The most bytes of a row that a warp moves at once. At this size, half a row of 7168 BF16 values,
/// shared memory has room for a buffer for every warp.
const LARGEST_CHUNK: u32 = 7168;

/// The `Transport` of a group of several nodes.
pub struct AcrossNodes(pub abi::Internode);

impl AcrossNodes {
    /// Queues the entry kernel. `extra` has the arguments that only some calls give.
    fn enter(
        &self,
        context: &LaunchContext,
        signature: abi::CallSignature,
        plan: abi::PlanView,
        extra: abi::InternodeEntryArgs,
    ) -> Result<()> {
        let args = abi::InternodeEntryArgs {
            peers: *context.window.peers(),
            signature,
            internode: self.0,
            plan,
            ..extra
        };
        context.launch(Kernel::InternodeEntry(args), Grid { blocks: 1, warps: 32, shared_bytes: 0 })
    }
}

/// The arguments with which the entry kernel prepares for a kernel that runs `rounds`.
fn entry_for(rounds: &abi::Rounds) -> abi::InternodeEntryArgs {
    abi::InternodeEntryArgs { round_tokens: rounds.tokens, ..abi::zeroed() }
}

fn grid(context: &LaunchContext) -> Grid {
    Grid { blocks: context.budget.sms, warps: abi::INTERNODE_WARPS, shared_bytes: 0 }
}

impl Transport for AcrossNodes {
    fn barrier(&self, context: &LaunchContext) -> Result<()> {
        self.enter(
            context,
            abi::CallSignature::new(abi::OP_BARRIER, 0, &[]),
            abi::zeroed(),
            abi::zeroed(),
        )
    }

    fn refuse(&self, context: &LaunchContext) -> Result<()> {
        let args = abi::InternodeRefuseArgs { peers: *context.window.peers(), internode: self.0 };
        context.launch(Kernel::InternodeRefuse(args), Grid { blocks: 1, warps: 1, shared_bytes: 0 })
    }

    fn plan(&self, context: &LaunchContext, base: abi::PlanArgs) -> Result<()> {
        // A record has a 4-byte weight and a 2-byte expert id for each top-k slot.
        let record_bytes = (6 * base.plan.topk).next_multiple_of(16);
        let rounds = rounds::for_dispatch(
            context,
            &self.0,
            &base.signature,
            record_bytes,
            self.0.max_node_size,
        )?;
        let counts = abi::InternodeEntryArgs {
            tiles: base.tiles,
            tokens_per_expert: base.tokens_per_expert,
            expert_copies: base.expert_copies,
            ..abi::zeroed()
        };
        if base.signature.values[abi::FIELD_OPERATION as usize] == abi::OP_COUNT {
            return self.enter(context, base.signature, base.plan, counts);
        }
        self.enter(
            context,
            base.signature,
            base.plan,
            abi::InternodeEntryArgs { round_tokens: rounds.tokens, ..counts },
        )?;
        context.launch(
            Kernel::InternodePlan(abi::InternodePlanArgs { base, internode: self.0, rounds }),
            grid(context),
        )
    }

    fn dispatch(&self, context: &LaunchContext, mut base: abi::DispatchArgs) -> Result<()> {
        let record_bytes = staged_bytes(base.row_bytes, base.scale_columns);
        let rounds = rounds::for_dispatch(context, &self.0, &base.signature, record_bytes, 0)?;
        base.chunk_bytes = chunk_bytes(base.row_bytes, LARGEST_CHUNK);
        let warps = context.budget.buffers(base.chunk_bytes, 0, 0).min(abi::INTERNODE_WARPS);
        let shared_bytes = Budget::shared_bytes_for(warps, base.chunk_bytes, 0);
        self.enter(context, base.signature, base.plan, entry_for(&rounds))?;
        let args = abi::InternodeDispatchArgs { base, internode: self.0, rounds };
        context
            .launch(Kernel::InternodeDispatch(args), Grid { warps, shared_bytes, ..grid(context) })
    }

    fn combine(&self, context: &LaunchContext, mut base: abi::CombineArgs) -> Result<()> {
        // To be summed in top-k slot order, a row must name its slot. A lent row has no room for
        // that, so it is staged like any other.
        base.input_offset = if base.sent_ids == 0 { base.input_offset } else { 0 };
        let rounds = rounds::for_combine(context, &self.0, &base)?;
        self.enter(context, base.signature, base.plan, entry_for(&rounds))?;
        let args = abi::InternodeCombineArgs { base, internode: self.0, rounds };
        context.launch(Kernel::InternodeCombine(args), grid(context))
    }

    fn combine_weights(
        &self,
        context: &LaunchContext,
        args: abi::CombineWeightsArgs,
    ) -> Result<()> {
        let abi::CombineWeightsArgs { peers, signature, plan, input, output, .. } = args;
        let (row_bytes, element_type) = (4 * plan.topk, abi::TYPE_F32);
        self.combine(
            context,
            abi::CombineArgs {
                peers,
                signature,
                plan,
                input,
                output,
                row_bytes,
                element_type,
                ..abi::zeroed()
            },
        )
    }
}
