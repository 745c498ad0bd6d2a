//! An [`ExpertMap`] on the device, and the call that follows it.

use ferry_core::{Error, Kernel, Result, abi, check_limit};
use ferry_executor::{Grid, LaunchContext, Tensor};
use ferry_layout::NodeMap;

use crate::map::ExpertMap;

/// An [`ExpertMap`] on a rank's device. It keeps its address when it changes, so a captured graph follows
/// the change.
#[derive(Debug)]
pub struct Placement {
    map: ExpertMap,
    /// `abi::PlaceArgs::copies`.
    copies: Tensor,
}

impl Placement {
    /// The map that it has now.
    pub fn map(&self) -> &ExpertMap {
        &self.map
    }

    /// The expert slots of the whole group, which a dispatch takes as its number of experts.
    pub fn expert_slots(&self) -> usize {
        self.map.slots().len() * self.map.slots_per_rank()
    }

    /// Waits for the device, and replaces the map by one with as many experts, ranks and slots for each
    /// rank. All ranks must do so between the same two steps.
    pub fn set(&mut self, map: &ExpertMap) -> Result<()> {
        let sizes = |map: &ExpertMap| [map.experts(), map.slots().len(), map.slots_per_rank()];
        let (new, old) = (sizes(map), sizes(&self.map));
        if new != old {
            let problem = format!(
                "its experts, ranks and slots for each rank are {new:?}, but must stay {old:?}"
            );
            return Err(Error::invalid("the placement", problem));
        }
        self.copies.write(&copies_table(map))?;
        self.map = map.clone();
        Ok(())
    }
}

fn copies_table(map: &ExpertMap) -> Vec<i32> {
    let (each, mut by_expert) = (map.slots_per_rank(), vec![Vec::new(); map.experts()]);
    for (rank, own) in map.slots().iter().enumerate() {
        for (slot, &expert) in own.iter().enumerate() {
            by_expert[expert].push((rank * each + slot) as i32);
        }
    }
    let mut table = vec![map.experts() as i32 + 1];
    for copies in &by_expert {
        table.push(table[table.len() - 1] + copies.len() as i32);
    }
    table.extend(by_expert.concat());
    table.resize(map.experts() + 1 + map.slots().len() * each, -1);
    table
}

pub(crate) fn check_fits_group(context: &LaunchContext, map: &ExpertMap) -> Result<()> {
    let (its, ranks) = (map.slots().len(), context.ranks());
    if its == ranks {
        return Ok(());
    }
    Err(Error::invalid(
        "the placement",
        format!("it is for {its} ranks, and the group has {ranks}"),
    ))
}

pub(crate) fn check_expert_slots(ranks: usize, each: usize) -> Result<u32> {
    check_limit("the number of expert slots", ranks * each, 1, abi::MAX_EXPERTS)
}

/// Copies `map` to the device.
pub fn new_placement(context: &LaunchContext, map: &ExpertMap) -> Result<Placement> {
    check_fits_group(context, map)?;
    check_expert_slots(context.ranks(), map.slots_per_rank())?;
    let table = copies_table(map);
    let copies = context.device().upload(&table, table.len(), 1)?;
    Ok(Placement { map: map.clone(), copies })
}

/// Queues the kernel that turns `topk_idx` into `slot_idx`.
pub fn place(
    context: &LaunchContext,
    nodes: &NodeMap,
    placement: &Placement,
    topk_idx: &Tensor,
    slot_idx: &mut Tensor,
) -> Result<()> {
    check_fits_group(context, &placement.map)?;
    let args = abi::PlaceArgs {
        ids: nodes.routed_ids(context, topk_idx, placement.map.experts(), slot_idx)?,
        copies: context.operand("the placement", &placement.copies).address()?,
        slots: abi::Divisor::new(placement.map.slots_per_rank() as u32),
    };
    let warps = (args.ids.tokens * args.ids.topk).div_ceil(32).max(1);
    let blocks = warps.div_ceil(abi::BALANCE_WARPS).min(context.budget.sms);
    let grid = Grid { blocks, warps: warps.min(abi::BALANCE_WARPS), shared_bytes: 0 };
    context.launch(Kernel::Place(args), grid)
}
