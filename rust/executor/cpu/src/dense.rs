//! The twins of `gather_routing.cu`, `scatter_weights.cu` and `summarize_plan.cu` in `cuda/layout`.

use ferry_core::abi;

use crate::call::{Call, Outcome};
use crate::memory::{Memory, field};
use crate::sum::canonical;

/// The id and the weight of one top-k slot.
type Choice = (i32, f32);

const UNUSED: Choice = (-1, 0.0);

pub fn gather_routing(memory: Memory, args: &abi::GatherRoutingArgs) -> Outcome {
    let (topk, experts) = (args.topk as usize, args.experts as usize);
    let (mut outcome, mut choices) = (Ok(()), Vec::new());
    for token in 0..args.tokens as usize {
        choices.clear();
        if args.map == 0 {
            choose_from_ids(memory, args, token, &mut choices);
        } else {
            let flags: &[u8] = memory.read(args.map + (token * experts) as u64, experts);
            choices.extend((0..).zip(flags).filter(|(_, flag)| **flag != 0).map(|it| (it.0, 0.0)));
        }
        if choices.len() > topk {
            outcome = Call::new(memory, &args.peers, args.signature, 0)
                .and_then(|call| Err(call.fail_too_many_experts(token, choices.len(), topk)));
        }
        // Planning across nodes reads the ids even after a fault, so every slot is written.
        choices.resize(topk, UNUSED);
        for (index, &(id, mut weight)) in (token * topk..).zip(&choices) {
            if args.probs != 0 && is_expert(args, id) {
                weight = memory.entry(args.probs, token * experts + id as usize);
            }
            if args.ids != 0 {
                memory.place(args.ids + 4 * index as u64).set(id);
            }
            if args.weights != 0 {
                memory.place(args.weights + 4 * index as u64).set(weight);
            }
        }
    }
    outcome
}

fn is_expert(args: &abi::GatherRoutingArgs, id: i32) -> bool {
    (id as u32) < args.experts
}

fn given_id(memory: Memory, args: &abi::GatherRoutingArgs, index: usize) -> i32 {
    match args.id_bytes {
        2 => memory.entry::<i16>(args.given_ids, index).into(),
        4 => memory.entry(args.given_ids, index),
        _ => {
            let id: i64 = memory.entry(args.given_ids, index);
            id.clamp(i32::MIN.into(), i32::MAX.into()) as i32
        }
    }
}

/// Fills `choices` with the token's slots, as `abi::GatherRoutingArgs::ids` orders them.
fn choose_from_ids(
    memory: Memory,
    args: &abi::GatherRoutingArgs,
    token: usize,
    choices: &mut Vec<Choice>,
) {
    let topk = args.topk as usize;
    for index in token * topk..(token + 1) * topk {
        let id = given_id(memory, args, index);
        if !is_expert(args, id) {
            choices.push((id, 0.0));
            continue;
        }
        let table = args.given_weights;
        let weight = if table == 0 { 0.0 } else { memory.entry(table, index) };
        if let Some((_, sum)) = choices.iter_mut().find(|earlier| earlier.0 == id) {
            *sum = canonical(*sum + weight);
            choices.push(UNUSED);
        } else {
            choices.push((id, weight));
        }
    }
    if args.ids != 0 {
        let mut sorted: Vec<_> =
            choices.iter().copied().filter(|it| is_expert(args, it.0)).collect();
        sorted.sort_by_key(|choice| choice.0);
        for (slot, choice) in choices.iter_mut().filter(|it| is_expert(args, it.0)).zip(sorted) {
            *slot = choice;
        }
    }
}

pub fn scatter_weights(memory: Memory, args: &abi::ScatterWeightsArgs) {
    let (tokens, topk, experts) = (args.tokens as usize, args.topk as usize, args.experts as usize);
    let ids: &[u16] = memory.read(args.ids, tokens * topk);
    let weights: &[f32] = memory.read(args.weights, tokens * topk);
    let probs: &mut [f32] = memory.write(args.probs, tokens * experts);
    probs.fill(0.0);
    for (index, (&id, &weight)) in ids.iter().zip(weights).enumerate() {
        if usize::from(id) < experts {
            probs[index / topk * experts + usize::from(id)] = weight;
        }
    }
}

pub fn summarize_plan(memory: Memory, args: &abi::SummarizePlanArgs) {
    let (plan, experts) = (&args.plan, args.local_experts as usize);
    let padded_rows: &mut [i64] = memory.write(args.padded_rows, experts);
    let rows_per_expert: &mut [u32] = memory.write(args.rows_per_expert, experts);
    let (mut held_tokens, mut has_dropped) = (0, true);
    if field!(memory.place(args.window), WindowHeader.failed).get() != 0 {
        padded_rows.fill(0);
        rows_per_expert.fill(0);
    } else {
        let begin: &[u32] = memory.read(plan.expert_begin, experts + 1);
        for (rows, ends) in padded_rows.iter_mut().zip(begin.windows(2)) {
            *rows = (ends[1] - ends[0]).into();
        }
        rows_per_expert.copy_from_slice(memory.read(plan.rows_per_expert, experts));
        held_tokens = memory.place::<abi::PlanHeader>(plan.header).get().rows;
        has_dropped = plan.dropped != 0 && memory.place::<u32>(plan.dropped).get() != 0;
    }
    memory.place(args.held_tokens).set(held_tokens);
    memory.place(args.has_dropped).set(u32::from(has_dropped));
}
