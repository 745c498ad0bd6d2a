//! What the Python packages need beyond the public API. None of it is promised to stay.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use ferry_core::{Result, check_limit};
use ferry_executor::{CaptureGuard, Tensor};
use ferry_layout::{CallerTables, Layout};

use crate::Group;

#[doc(hidden)]
impl Group {
    /// Fills tensors in the shapes of a [`Layout`]'s: the tokens per rank, the tokens per expert and
    /// each token's ranks.
    pub fn count_tokens(&mut self, topk_idx: &Tensor, outputs: [&mut Tensor; 3]) -> Result<()> {
        let outputs = outputs.map(|output| &*output);
        self.layout_with(topk_idx, outputs[1].rows(), CallerTables::Written(outputs)).map(drop)
    }

    /// A layout that follows the last two of those, and has `topk_idx` only as cargo.
    pub fn given_layout(&mut self, topk_idx: &Tensor, given: [&Tensor; 2]) -> Result<Layout> {
        self.layout_with(topk_idx, given[0].rows(), CallerTables::Given(given))
    }

    /// A garbage collector drops a group while the results of its queued calls are still wanted. So
    /// those are not aborted then.
    pub fn outlast_drop(&self) {
        self.state.window.be_patient();
    }

    /// The size of the arena.
    pub fn arena_bytes(&self) -> usize {
        self.state.window.layout().arena.len()
    }

    /// Tells the peers that this rank will not make its next call.
    pub fn refuse(&mut self) {
        let _guard = CaptureGuard::take(self.device());
        // A recovery that fails leaves its error for the next call.
        let _ = self.recover_if_due();
        self.state.refuse();
    }

    /// Whether any rank is known to have failed.
    pub fn has_failed(&self) -> bool {
        self.state.health.has_failed() || self.state.health.has_peer_failed()
    }

    /// Whether a method has returned the group's failure already.
    pub fn has_reported(&self) -> bool {
        self.state.is_reported.load(Ordering::Relaxed)
    }

    /// Whether a peer is waiting in a recovery.
    pub fn is_awaited(&self) -> bool {
        self.state.threads.control.is_recovery_due()
    }

    /// [`Group::recover`], with `ranks` masked too, or else taken back. That needs the consent of all,
    /// and those ranks to ask for it as well.
    pub fn set_masked(&mut self, ranks: &[usize], is_masked: bool) -> Result<()> {
        for &rank in ranks {
            check_limit("the rank to mask", rank, 0, self.ranks() as u32 - 1)?;
        }
        let revise = |masked: &mut BTreeSet<usize>| {
            masked.retain(|rank| !ranks.contains(rank));
            masked.extend(ranks.iter().filter(|_| is_masked));
            !is_masked
        };
        self.regroup(u64::MAX, revise).map(drop)
    }
}
