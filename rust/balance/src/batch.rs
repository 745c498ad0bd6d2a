//! Planning copies for one batch: each rank counts its tokens, a dispatch takes the counts to all, and
//! every rank makes the same plan from them.

use ferry_core::{DType, Error, Kernel, Result, abi, check_limit};
use ferry_executor::{Grid, LaunchContext, Tensor};
use ferry_layout::{DispatchOptions, NodeMap, PlanOptions, PlanRequest, Routing, Transport};

use crate::place::check_expert_slots;

/// Checks the call, and queues its kernels. `outputs` are `slot_idx`, the mapping and the load.
pub fn balance(
    context: &LaunchContext,
    transport: &dyn Transport,
    nodes: &NodeMap,
    topk_idx: &Tensor,
    experts: usize,
    outputs: [&mut Tensor; 3],
) -> Result<()> {
    let ([slot_idx, mapping, load], ranks) = (outputs, context.ranks());
    let ids = nodes.routed_ids(context, topk_idx, experts, slot_idx)?;
    // The plan counts the rows of the whole group in 32 bits.
    let choices = ids.tokens as usize * ids.topk as usize;
    check_limit("a rank's tokens times top-k", choices, 0, u32::MAX / ranks as u32)?;
    let spare = check_spare(mapping)?;
    check_expert_slots(ranks, experts.div_ceil(ranks) + spare as usize)?;
    let by_rank = |name, tensor, columns, why| {
        context.operand(name, tensor).dtype(&[DType::I32])?.shape(ranks, columns, why)?.address()
    };
    let mapping = by_rank("the mapping", mapping, spare as usize, "[ranks, spare slots]")?;
    let load = by_rank("the load", load, 1, "[ranks, 1]")?;
    let (routers, shared_bytes) = size_tables(context, &ids, spare)?;

    // A block is worth its start if each of its warps has ids to read.
    let reads = ids.tokens.div_ceil(32 / ids.topk);
    let blocks = reads.div_ceil(abi::BALANCE_WARPS).clamp(1, context.budget.sms);
    let table = |rows, columns| context.device().empty(rows, columns, DType::I32);
    let (rows, topk) = (ranks.div_ceil(abi::MAX_TOPK as usize), ranks.min(abi::MAX_TOPK as usize));
    let (block_counts, counts) = (table(blocks as usize, experts)?, table(rows, experts)?);
    let (count_ids, mut all_counts) = (table(rows, topk)?, table(ranks, experts)?);
    let count = abi::CountLoadArgs {
        ids,
        block_counts: context.table(&block_counts),
        counts: context.table(&counts),
        count_ids: context.table(&count_ids),
        block_tokens: ids.tokens.div_ceil(blocks),
        reserved: 0,
    };
    let grid = |shared_bytes| Grid { blocks, warps: abi::BALANCE_WARPS, shared_bytes };
    context.launch(Kernel::CountLoad(count), grid(4 * ids.experts))?;

    let options = PlanOptions::default().max_rows(ranks);
    let routing = Routing::Ids(&count_ids, ranks);
    // Ranks that differ in either number would make different plans.
    let fields = [(abi::FIELD_EXPERTS, ids.experts), (abi::FIELD_MAX_TOKENS, spare)];
    let request =
        PlanRequest::new(context, transport, nodes, routing, &options)?.comparing(&fields);
    let plain = DispatchOptions::default();
    let plan = request.plan_and_dispatch(context, None, &counts, &mut all_counts, plain)?;

    let args = abi::BalanceArgs {
        count,
        window: context.window.header(),
        all_counts: context.table(&all_counts),
        source_end: context.table(plan.source_end()),
        mapping,
        load,
        spare,
        routers,
    };
    context.launch(Kernel::Balance(args), grid(shared_bytes))
}

pub(crate) fn check_spare(mapping: &Tensor) -> Result<u32> {
    check_limit("the number of spare slots", mapping.columns(), 1, abi::MAX_SPARE_SLOTS)
}

/// Returns the warps that route a block's tokens, and the shared memory of `Balancer`.
fn size_tables(context: &LaunchContext, ids: &abi::RoutedIds, spare: u32) -> Result<(u32, u32)> {
    let bytes = |routers| 4 * ((2 + routers) * ids.experts + 3 * ids.ranks * (1 + spare));
    let available = context.budget.shared_bytes - abi::BLOCK_STATE_BYTES;
    let routers = (1..=abi::BALANCE_WARPS).rfind(|&routers| bytes(routers) <= available);
    routers.map(|routers| (routers, bytes(routers))).ok_or_else(|| {
        let problem = format!(
            "planning {spare} spare slots on each of {} ranks needs {} bytes of shared memory, \
             and the device has {available}",
            ids.ranks,
            bytes(1)
        );
        Error::invalid("the mapping", problem)
    })
}
