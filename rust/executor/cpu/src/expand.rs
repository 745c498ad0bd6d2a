//! The twin of `cuda/layout/expand.cu`. One thread numbers all rows in one pass, so `EXPAND_COUNT`,
//! which counts for later blocks, has nothing to do.

use ferry_core::abi;

use crate::memory::{Memory, field};
use crate::routing::Ids;
use crate::sum::canonical;

pub fn run(memory: Memory, args: &abi::ExpandArgs) {
    let plan = &args.plan;
    if field!(memory.place(args.window), WindowHeader.failed).get() != 0
        || args.phase == abi::EXPAND_COUNT
    {
        return;
    }
    let rows = memory.place::<abi::PlanHeader>(plan.header).get().rows;
    let slots = rows as usize * plan.topk as usize;
    let ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };

    if args.phase == abi::EXPAND_PLACE {
        let slot_row: &mut [i32] = memory.write(plan.slot_row, slots);
        let mut next = memory.read::<u32>(plan.expert_begin, args.local_experts as usize).to_vec();
        ids.for_each(rows, plan.topk, args.local_experts, |slot| {
            slot_row[slot.index] =
                take_row(plan, &mut next, slot.expert, slot.new_expert().is_none());
        });
    } else {
        let row_weights: &mut [f32] = memory.write(args.row_weights, plan.output_rows as usize);
        let slot_row = memory.read(plan.slot_row, slots);
        weigh_rows(row_weights, slot_row, memory.read(args.held_weights, slots));
    }
}

/// The entry of `PlanView::slot_row` for a top-k slot that names the local `expert`. `next` has each
/// expert's next row, which the slot takes unless it `repeats` an earlier slot of its token.
pub fn take_row(
    plan: &abi::PlanView,
    next: &mut [u32],
    expert: Option<usize>,
    repeats: bool,
) -> i32 {
    let Some(expert) = expert else { return -1 };
    next[expert] += u32::from(!repeats);
    match next[expert] - 1 {
        row if row >= plan.output_rows => -1,
        row if repeats => -2 - row as i32,
        row => row as i32,
    }
}

/// Gives each row that `slot_row` names the sum of its top-k slots' weights.
pub fn weigh_rows(row_weights: &mut [f32], slot_row: &[i32], weights: &[f32]) {
    for (&row, &weight) in slot_row.iter().zip(weights) {
        match row {
            -1 => {}
            0.. => row_weights[row as usize] = weight,
            _ => {
                let sum = &mut row_weights[(-2 - row) as usize];
                *sum = canonical(*sum + weight);
            }
        }
    }
}
