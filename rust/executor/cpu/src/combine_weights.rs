//! The twin of `cuda/intranode/combine_weights.cu`, with the same staging, rounds and steps.

use ferry_core::abi::{self, Descriptor};

use crate::call::{Call, Outcome};
use crate::channel::{Channel, round_of, staging};
use crate::memory::Memory;
use crate::routing::{Ids, Tiles, held_rows, slot_value, take_round};
use crate::sum::canonical;

pub fn run(memory: Memory, args: &abi::CombineWeightsArgs) -> Outcome {
    let plan = &args.plan;
    let (topk, length) = (plan.topk as usize, args.round_tokens as usize);
    let call = Call::new(memory, &args.peers, args.signature, plan.header)?;
    let mut channel = Channel::begin(call);
    channel.follow(plan, Descriptor::default())?;
    let tiles = Tiles::new(memory, plan.tiles, plan.tokens, channel.ranks());
    let inbox = |source, expert_rank: usize, offset: usize| {
        staging(&args.peers, source) + (4 * (expert_rank * length + offset) * topk) as u64
    };
    let held_ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };
    let value = |index| slot_value(plan, args.input, held_ids, index);

    let mut held: Vec<_> = held_rows(memory, plan, channel.ranks()).collect();
    for round in 0..channel.rounds(length).max(1) {
        if round > 0 {
            channel.take_step(2 * round)?;
        }
        for source in channel.present_ranks() {
            for (row, offset) in take_round(memory, plan, &mut held[source], round, length) {
                let values = memory.write(inbox(source, channel.rank(), offset), topk);
                values.iter_mut().zip(row * topk..).for_each(|(to, index)| *to = value(index));
            }
        }
        channel.take_step(2 * round + 1)?;
        for (offset, token) in round_of(plan.tokens, round, length).enumerate() {
            let sums: &mut [f32] = memory.write(args.output + (4 * token * topk) as u64, topk);
            sums.fill(0.0);
            for expert_rank in (0..channel.ranks())
                .filter(|&expert_rank| tiles.position(token, expert_rank).is_some())
            {
                let values: &[f32] = memory.read(inbox(channel.rank(), expert_rank, offset), topk);
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = canonical(*sum + value));
            }
        }
    }
    Ok(())
}
