//! Moves the experts' weights from one placement to another. The weights travel as the tokens of
//! ordinary dispatches, so they reach any rank over any link.

use std::hash::{DefaultHasher, Hash, Hasher};

use ferry_core::{Error, Result, abi};
use ferry_executor::{LaunchContext, Tensor, interop};
use ferry_layout::{DispatchOptions, NodeMap, PlanOptions, PlanRequest, Routing, Transport};

use crate::map::ExpertMap;
use crate::place::check_fits_group;

/// The most bytes of an expert that make one token.
const LARGEST_TOKEN: usize = 14 << 10;

/// One copy of an expert, as a rank and an expert slot there.
type Slot = (usize, usize);

/// The copy from which `rank` gets `expert`: its own, or one in its node, or any. The ranks take turns
/// among equally near ones. `nodes` has the node of each rank that is not masked.
fn source_of(old: &ExpertMap, nodes: &[Option<usize>], rank: usize, expert: usize) -> Result<Slot> {
    let slot_on =
        |holder: usize| Some((holder, old.slots()[holder].iter().position(|&it| it == expert)?));
    let copies: Vec<Slot> =
        (0..nodes.len()).filter(|&holder| nodes[holder].is_some()).filter_map(slot_on).collect();
    let distance = |&(holder, _): &Slot| (holder != rank, nodes[holder] != nodes[rank]);
    let least = copies.iter().map(distance).min().ok_or_else(|| {
        Error::invalid("the old placement", format!("only masked ranks hold expert {expert}"))
    })?;
    let nearest: Vec<Slot> = copies.into_iter().filter(|copy| distance(copy) == least).collect();
    Ok(nearest[rank % nearest.len()])
}

/// Fills `moved` for the placement `new`, from the `weights` of `old`.
pub fn move_experts(
    context: &LaunchContext,
    transport: &dyn Transport,
    node_map: &NodeMap,
    nodes: &[Option<usize>],
    [old, new]: [&ExpertMap; 2],
    weights: &Tensor,
    moved: &mut Tensor,
) -> Result<()> {
    let token_bytes = check_tensors(context, [old, new], weights, moved)?;
    let (rank, ranks) = (context.rank(), context.ranks());
    let input = interop::bytes_of_rows(weights, 0..weights.rows(), token_bytes)?;
    let tokens = input.rows() / weights.rows();

    // In one dispatch a rank fills at most one slot, and a token goes to at most `MAX_TOPK` ranks.
    let mut dispatches = Vec::new();
    for slot in 0..new.slots_per_rank() {
        for first in (0..ranks).step_by(abi::MAX_TOPK as usize) {
            let receivers = first..ranks.min(first + abi::MAX_TOPK as usize);
            let mut ids = vec![vec![-1; receivers.len()]; weights.rows()];
            for receiver in receivers.filter(|&receiver| nodes[receiver].is_some()) {
                let Some(&expert) = new.slots()[receiver].get(slot) else { continue };
                let (source, from) = source_of(old, nodes, receiver, expert)?;
                if source == rank {
                    ids[from][receiver - first] = receiver as i32;
                }
            }
            dispatches.push((slot, ids));
        }
    }
    transport.barrier(context, signature([old, new], tokens * token_bytes))?;
    for (slot, ids) in dispatches {
        let by_token: Vec<i32> = ids.iter().flat_map(|row| row.repeat(tokens)).collect();
        let ids = context.device().upload(&by_token, input.rows(), ids[0].len())?;
        let mut output = interop::bytes_of_rows(moved, slot..slot + 1, token_bytes)?;
        let options = PlanOptions::default().max_rows(tokens);
        let request =
            PlanRequest::new(context, transport, node_map, Routing::Ids(&ids, ranks), &options)?;
        let plain = DispatchOptions::default();
        request.plan_and_dispatch(context, None, &input, &mut output, plain)?;
    }
    Ok(())
}

/// What the ranks must agree on. The dispatches would not notice a difference, and would leave wrong
/// weights.
fn signature(maps: [&ExpertMap; 2], expert_bytes: usize) -> abi::CallSignature {
    let mut hasher = DefaultHasher::new();
    (maps.map(ExpertMap::slots), expert_bytes).hash(&mut hasher);
    let bytes = u32::try_from(expert_bytes).unwrap_or(u32::MAX);
    let fields = [(abi::FIELD_HIDDEN, bytes), (abi::FIELD_VARIANT, hasher.finish() as u32)];
    abi::CallSignature::new(abi::OP_MOVE_EXPERTS, 0, &fields)
}

/// Returns the size of a token: the largest that divides an expert.
fn check_tensors(
    context: &LaunchContext,
    [old, new]: [&ExpertMap; 2],
    weights: &Tensor,
    moved: &Tensor,
) -> Result<usize> {
    check_fits_group(context, old)?;
    check_fits_group(context, new)?;
    if old.experts() != new.experts() {
        let problem =
            format!("it has {} experts, and the old one {}", new.experts(), old.experts());
        return Err(Error::invalid("the new placement", problem));
    }
    for (name, tensor, map) in [("the weights", weights, old), ("the moved weights", moved, new)] {
        (context.operand(name, tensor).dtype(&[weights.dtype()])?)
            .shape(map.slots_per_rank(), weights.columns(), "[expert slots of a rank, elements]")?
            .address()?;
    }
    if interop::overlap(weights, moved) {
        return Err(Error::invalid("the moved weights", "they overlap the weights"));
    }
    let bytes = weights.columns() * weights.dtype().size();
    let divides = |size: &usize| bytes.is_multiple_of(*size);
    // Rows move fastest in multiples of 16 bytes.
    (1..=LARGEST_TOKEN.min(bytes))
        .filter(divides)
        .max_by_key(|size| (size % 16 == 0, *size))
        .ok_or_else(|| Error::invalid("the weights", "an expert has no elements"))
}
