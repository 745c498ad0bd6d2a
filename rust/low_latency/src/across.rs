//! What differs across nodes: the room that calls need, and the kernels that run them.

use ferry_core::{LowLatencyWire, Result, Topology, abi};
use ferry_executor::LaunchContext;

use crate::Slots;
use crate::slots::{ALIGNMENT, Shape, words};

/// Where the routes of a dispatch's message begin, and where a full message ends.
fn message_offsets(shape: Shape, max_node_size: u32, staged_bytes: u32) -> [u64; 2] {
    let begins = words((max_node_size * (shape.most_local_experts() + 1)).into());
    let (routes, tokens) =
        (u64::from(abi::CALL_HEADER_BYTES) + begins, u64::from(shape.max_tokens));
    [routes, routes + words(shape.most_routes() + tokens) + tokens * u64::from(staged_bytes)]
}

/// The most rows that a rank returns to one owner.
fn most_rows_per_owner(shape: Shape) -> u64 {
    u64::from(shape.max_tokens * shape.topk.min(shape.most_local_experts()))
}

/// The bytes of a slot in the window, and what wire memory needs.
pub fn room(
    topology: &Topology,
    shape: Shape,
    row_bytes: u32,
    staged_bytes: u32,
) -> (u64, LowLatencyWire) {
    let rows = |count: u64| {
        (count * u64::from(row_bytes.next_multiple_of(16))).next_multiple_of(ALIGNMENT)
    };
    let per_owner = most_rows_per_owner(shape);
    let usual = (2 * shape.most_routes()).min(u64::from(shape.ranks - 1) * per_owner);
    let wire = LowLatencyWire {
        slots: 0,
        message_bytes: message_offsets(shape, topology.max_node_size() as u32, staged_bytes)[1],
        returns_bytes: rows(shape.most_routes()),
        outgoing_bytes: rows(usual + per_owner),
    };
    (topology.source_slots() as u64 * (wire.message_bytes + 8) + wire.returns_bytes, wire)
}

/// The `routes_offset` of a dispatch that fits.
pub fn fit_dispatch(
    slots: &Slots,
    internode: &abi::Internode,
    shape: Shape,
    staged_bytes: u32,
) -> Result<u64> {
    let [routes, end] = message_offsets(shape, internode.max_node_size, staged_bytes);
    let source_slots = u64::from(internode.source_slots);
    slots
        .check_fit(
            crate::dispatch::WHAT,
            source_slots * end,
            source_slots * internode.message_bytes,
        )
        .map(|()| routes)
}

/// The `batch_rows` of a combine that fits.
pub fn fit_combine(
    slots: &Slots,
    internode: &abi::Internode,
    shape: Shape,
    staged_bytes: u32,
) -> Result<u32> {
    let (row, per_owner) = (u64::from(staged_bytes), most_rows_per_owner(shape));
    slots.check_fit(crate::combine::WHAT, shape.most_routes() * row, internode.returns_bytes)?;
    slots.check_fit(crate::combine::WHAT, per_owner * row, internode.outgoing_bytes)?;
    Ok((internode.outgoing_bytes / row - per_owner + 1).min(1 << 30) as u32)
}

/// The shared memory of a dispatch beside that of its movers and peers.
pub fn dispatch_table_bytes(shape: Shape) -> u32 {
    abi::INTERNODE_WARPS * 32 * 8 + 4 * (shape.ranks * shape.most_local_experts() + 1)
}

/// The blocks for this many items of a warp each. Ranks need not agree on them, and the steps of a
/// small call are quicker in one block.
pub fn blocks(context: &LaunchContext, items: u32) -> u32 {
    items.div_ceil(abi::INTERNODE_WARPS).clamp(1, context.budget.sms)
}
