//! Ranks that are absent from the start, and new processes that take the places of masked ranks.
//!
//! A newcomer begins as a rank that is out. Once all members have connected to it, they and the
//! newcomer join a vote to unmask it, as for any rank that returns.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Config, Membership, Peer};
use crate::hosts::Hosts;
use crate::report::{Phase, Ranks, Report};

/// What a newcomer must know of the memberships before it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct History {
    next_round: u64,
    masked: Ranks,
}

impl History {
    /// The ranks that are masked now, the newcomers among them.
    pub fn masked(&self) -> &Ranks {
        &self.masked
    }
}

impl Membership {
    /// A member of a group that has just formed without the ranks of `absent`.
    pub fn without(config: Config, absent: Ranks, now: Instant) -> Self {
        Self::after(config, History { next_round: 1, masked: absent }, now)
    }

    /// A newcomer, which is connected to the members and to the other `newcomers`.
    pub fn newcomer(config: Config, history: History, newcomers: &Ranks, now: Instant) -> Self {
        let mut membership = Self::after(config, history, now);
        (membership.own.phase, membership.own.is_new) = (Phase::Out, true);
        membership.reset_peers(newcomers);
        membership
    }

    /// What a running member tells a newcomer.
    pub fn history(&self) -> History {
        History { next_round: self.next_round, masked: self.own.proposal.masked.clone() }
    }

    /// Records that the masked ranks of `newcomers` are new processes now, and where all ranks are.
    /// The connections to the other masked ranks must have ended, since those have none to the
    /// newcomers.
    pub fn handle_newcomers(&mut self, newcomers: &Ranks, hosts: Vec<usize>) {
        self.hosts = Hosts(hosts);
        self.end_paths_to_masked();
        self.reset_peers(newcomers);
    }

    fn after(config: Config, History { next_round, masked }: History, now: Instant) -> Self {
        let mut membership =
            Self { next_round, masks: vec![masked.clone()], ..Self::new(config, now) };
        (membership.own.proposal.masked, membership.own.masked) = (masked.clone(), masked);
        membership.end_paths_to_masked();
        membership
    }

    fn end_paths_to_masked(&mut self) {
        let masked = self.peers.iter_mut().filter(|(rank, _)| self.own.masked.contains(rank));
        masked.for_each(|(_, peer)| peer.path.has_ended = true);
    }

    fn reset_peers(&mut self, newcomers: &Ranks) {
        let report = Arc::new(Report { phase: Phase::Out, is_new: true, ..Report::default() });
        for (_, peer) in self.peers.iter_mut().filter(|(rank, _)| newcomers.contains(rank)) {
            *peer = Peer { report: report.clone(), ..Peer::default() };
        }
    }
}
