//! Normal mode across nodes. Every call is an entry, in which the ranks meet, and then its rounds.
//! The protocols are in `cuda/internode`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod rounds;

use ferry_core::{Kernel, Result, abi, piece_bytes, staged_bytes};
use ferry_executor::{Budget, Grid, Launcher};
use ferry_intranode::Carrier;

/// A buffer of half a row of 7168 BF16 values lets every warp have one.
const LARGEST_PIECE: u32 = 7168;

/// The carrier of a group of several nodes.
pub struct AcrossNodes(pub abi::Cluster);

impl AcrossNodes {
    /// `rest` has what only a plan needs.
    fn enter(
        &self,
        launcher: &Launcher,
        terms: abi::Terms,
        plan: abi::PlanView,
        rest: abi::EntryArgs,
    ) -> Result<()> {
        let args = abi::EntryArgs {
            peers: *launcher.window.peers(),
            terms,
            cluster: self.0,
            plan,
            ..rest
        };
        launcher.launch(Kernel::ClusterEntry(args), Grid { blocks: 1, warps: 32, shared_bytes: 0 })
    }
}

fn before(rounds: &abi::Rounds) -> abi::EntryArgs {
    abi::EntryArgs { round_tokens: rounds.tokens, ..abi::zeroed() }
}

fn grid(launcher: &Launcher) -> Grid {
    Grid { blocks: launcher.budget.sms, warps: abi::CLUSTER_WARPS, shared_bytes: 0 }
}

impl Carrier for AcrossNodes {
    fn barrier(&self, launcher: &Launcher) -> Result<()> {
        self.enter(launcher, abi::Terms::new(abi::OP_BARRIER, 0, &[]), abi::zeroed(), abi::zeroed())
    }

    fn refuse(&self, launcher: &Launcher) -> Result<()> {
        let args = abi::ClusterRefuseArgs { peers: *launcher.window.peers(), cluster: self.0 };
        launcher.launch(Kernel::ClusterRefuse(args), Grid { blocks: 1, warps: 1, shared_bytes: 0 })
    }

    fn plan(&self, launcher: &Launcher, base: abi::PlanArgs) -> Result<()> {
        let record_bytes = (6 * base.plan.topk).next_multiple_of(16);
        let rounds =
            rounds::outward(launcher, &self.0, &base.terms, record_bytes, self.0.most_members)?;
        let counts = abi::EntryArgs {
            tiles: base.tiles,
            tokens_per_expert: base.tokens_per_expert,
            ..abi::zeroed()
        };
        if base.terms.values[abi::TERM_OPERATION as usize] == abi::OP_COUNT {
            return self.enter(launcher, base.terms, base.plan, counts);
        }
        self.enter(
            launcher,
            base.terms,
            base.plan,
            abi::EntryArgs { round_tokens: rounds.tokens, ..counts },
        )?;
        launcher.launch(
            Kernel::ClusterPlan(abi::ClusterPlanArgs { base, cluster: self.0, rounds }),
            grid(launcher),
        )
    }

    fn dispatch(&self, launcher: &Launcher, mut base: abi::DispatchArgs) -> Result<()> {
        let record_bytes = staged_bytes(base.row_bytes, base.scale_columns);
        let rounds = rounds::outward(launcher, &self.0, &base.terms, record_bytes, 0)?;
        base.piece_bytes = piece_bytes(base.row_bytes, LARGEST_PIECE);
        let warps = launcher.budget.buffers(base.piece_bytes, 0, 0).min(abi::CLUSTER_WARPS);
        let shared_bytes = Budget::shared_bytes_for(warps, base.piece_bytes, 0);
        self.enter(launcher, base.terms, base.plan, before(&rounds))?;
        let args = abi::ClusterDispatchArgs { base, cluster: self.0, rounds };
        launcher
            .launch(Kernel::ClusterDispatch(args), Grid { warps, shared_bytes, ..grid(launcher) })
    }

    fn combine(&self, launcher: &Launcher, mut base: abi::CombineArgs) -> Result<()> {
        // A lent row has no room for its slot.
        base.input_offset = if base.sent_ids == 0 { base.input_offset } else { 0 };
        let rounds = rounds::homeward(launcher, &self.0, &base)?;
        self.enter(launcher, base.terms, base.plan, before(&rounds))?;
        let args = abi::ClusterCombineArgs { base, cluster: self.0, rounds };
        launcher.launch(Kernel::ClusterCombine(args), grid(launcher))
    }

    fn combine_weights(&self, launcher: &Launcher, args: abi::CombineWeightsArgs) -> Result<()> {
        let abi::CombineWeightsArgs { peers, terms, plan, input, output, .. } = args;
        let (row_bytes, element_type) = (4 * plan.topk, abi::TYPE_F32);
        self.combine(
            launcher,
            abi::CombineArgs {
                peers,
                terms,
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
