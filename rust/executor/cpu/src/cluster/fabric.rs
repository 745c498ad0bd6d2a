//! The twin of `cuda/internode/fabric.cuh`.

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ferry_core::abi::{self, Address, ClusterState, End, NodeEntry, RankEntry};

use crate::call::{Call, Outcome};
use crate::memory::{Place, field};
use crate::wait::Awaited;

/// One of the tables by member of a `ClusterState`.
pub type Table = fn(Place<ClusterState>) -> Place<[u64; abi::MAX_NODE_RANKS as usize]>;

pub struct Fabric<'a> {
    pub call: Call<'a>,
    pub cluster: &'a abi::Cluster,
    pub entries: &'a [RankEntry],
    pub nodes: &'a [NodeEntry],
    pub ends: &'a [End],
    members: &'a [u32],
}

impl<'a> Deref for Fabric<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl<'a> Fabric<'a> {
    pub fn new(call: Call<'a>, cluster: &'a abi::Cluster) -> Self {
        let (memory, nodes) = (call.memory, cluster.node_count as usize);
        let sources = match call.peers.is_masking {
            0 => cluster.sources,
            _ => field!(call.own(), WindowHeader.membership.sources).get(),
        };
        Self {
            entries: memory.read(cluster.ranks, call.ranks()),
            nodes: memory.read(cluster.nodes, nodes),
            ends: memory.read(cluster.ends, nodes - 1 + sources as usize),
            members: memory.read(cluster.members, call.ranks()),
            call,
            cluster,
        }
    }

    pub fn ranks_of(&self, node: &NodeEntry) -> impl Iterator<Item = usize> + use<'a> {
        self.members[node.first as usize..][..node.size as usize].iter().map(|&rank| rank as usize)
    }

    pub fn rank_of(&self, member: usize) -> usize {
        self.members[self.cluster.first_member as usize + member] as usize
    }

    /// The end towards the forwarder on `node`, unless that is this rank's own.
    pub fn end_towards(node: &NodeEntry) -> Option<usize> {
        (node.end != abi::NO_END).then_some(node.end as usize)
    }

    pub fn forwarders(&self) -> Range<usize> {
        0..self.nodes.len() - 1
    }

    /// The end of lane 1 comes first.
    pub fn sources(&self) -> Range<usize> {
        self.nodes.len() - 1..self.ends.len()
    }

    pub fn peer_at(&self, end: usize) -> usize {
        self.ends[end].peer as usize
    }

    pub fn state(&self) -> Place<ClusterState> {
        field!(self.own(), WindowHeader.cluster)
    }

    /// `offset` is in the end's part of wire memory.
    pub fn wire(&self, end: usize, offset: u64) -> Address {
        self.cluster.wire + end as u64 * self.cluster.end_bytes + offset
    }

    pub fn copy(&self, to: Address, from: Address, bytes: u64) {
        let bytes = bytes as usize;
        self.memory.write::<u8>(to, bytes).copy_from_slice(self.memory.read(from, bytes));
    }

    /// Posts a put. `command.tag` has the peer and the tags.
    pub fn put(&self, command: abi::Command) -> Outcome {
        let (port, ring) = (self.port(), u64::from(abi::RING_COMMANDS));
        let number = field!(self.state(), ClusterState.commands).add(1) - 1;
        self.await_completed((number + 1).saturating_sub(ring))?;
        let entry = field!(port, Port.commands).at((number % ring) as usize);
        field!(entry, Command.from).set(command.from);
        field!(entry, Command.to).set(command.to);
        field!(entry, Command.bytes).set(command.bytes);
        field!(entry, Command.signal).set(command.signal);
        let lap = (number / ring + 1) as u32;
        field!(entry, Command.tag).atomic().store(lap << abi::TAG_LAP_SHIFT | command.tag, Release);
        // The proxy sees the command, or this rank sees that it sleeps.
        fence(SeqCst);
        if field!(port, Port.sleeping).atomic().swap(0, Relaxed) != 0 {
            self.memory.ring(self.cluster.doorbell);
        }
        Ok(())
    }

    /// Puts bytes of an end to the same place of its other end, for one of its `EndSignal`s.
    pub fn send(&self, end: usize, offset: u64, bytes: u64, signal: u32, tags: u32) -> Outcome {
        let End { peer, far_end } = self.ends[end];
        if self.masked().has(peer as usize) {
            return Ok(());
        }
        self.put(abi::Command {
            from: end as u64 * self.cluster.end_bytes + offset,
            to: u64::from(far_end) * self.cluster.end_bytes + offset,
            bytes,
            signal: far_end * abi::END_SIGNALS + signal,
            tag: peer | tags,
        })
    }

    /// Waits until the first `count` commands have left.
    pub fn await_completed(&self, count: u64) -> Outcome {
        self.await_signal(self.rank(), field!(self.port(), Port.completed), count)
    }

    /// A call on the CPU returns once it is done, and the program may then exit.
    pub fn await_all_completed(&self) -> Outcome {
        self.await_completed(field!(self.state(), ClusterState.commands).get())
    }

    pub fn signal_place(&self, signal: u32) -> Place<u64> {
        self.memory.place(self.cluster.signals + 8 * u64::from(signal))
    }

    pub fn end_signal(&self, end: usize, signal: u32) -> Place<u64> {
        self.signal_place(end as u32 * abi::END_SIGNALS + signal)
    }

    /// Whether a source, or a rank of this node, has refused more calls than this one.
    pub fn has_refused(&self, rank: usize) -> bool {
        let RankEntry { lane, member, .. } = self.entries[rank];
        if lane == 0 {
            return self.has_refused_more(member as usize);
        }
        let signal = self.end_signal(self.sources().start + lane as usize - 1, abi::SIGNAL_REFUSAL);
        signal.atomic().load(Acquire) > self.terms.values[abi::TERM_REFUSALS as usize].into()
    }

    /// The puts for a signal of each of `ends`, up to the `value`th.
    pub fn puts(
        &self,
        ends: Range<usize>,
        signal: u32,
        value: u64,
    ) -> impl Iterator<Item = Awaited> + Clone {
        ends.map(move |end| Awaited {
            rank: self.peer_at(end),
            signal: self.end_signal(end, signal),
            value,
        })
    }

    /// Each member's entry of a table.
    pub fn entries_of(&self, table: Table, value: u64) -> impl Iterator<Item = Awaited> + Clone {
        self.present_members().map(move |member| Awaited {
            rank: self.rank_of(member),
            signal: table(self.state()).at(member),
            value,
        })
    }

    /// Sets this member's entry of a table, in the whole node.
    pub fn tell_members(&self, table: Table, value: u64) {
        for member in self.present_members() {
            let state = field!(self.window(member), WindowHeader.cluster);
            self.signal(member, table(state).at(self.member()), value);
        }
    }

    fn port(&self) -> Place<abi::Port> {
        self.memory.place(self.cluster.port)
    }
}
