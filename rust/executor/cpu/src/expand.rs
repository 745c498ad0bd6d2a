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
        let mut next = memory.read::<i32>(plan.expert_begin, args.local_experts as usize).to_vec();
        ids.for_each(rows, plan.topk, args.local_experts, |slot| {
            slot_row[slot.index] = match (slot.new_expert(), slot.expert) {
                (Some(expert), _) => {
                    next[expert] += 1;
                    next[expert] - 1
                }
                (None, Some(expert)) => -2 - (next[expert] - 1),
                (None, None) => -1,
            };
        });
    } else {
        let row_weights: &mut [f32] = memory.write(args.row_weights, plan.output_rows as usize);
        let weights: &[f32] = memory.read(args.held_weights, slots);
        for (&row, &weight) in memory.read::<i32>(plan.slot_row, slots).iter().zip(weights) {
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
}
