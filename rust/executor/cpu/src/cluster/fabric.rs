//! The twin of `cuda/internode/fabric.cuh`.

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ferry_core::abi::{self, Address, ClusterState, End, NodeEntry, RankEntry};

use crate::call::{Call, Outcome};
use crate::memory::{Place, field};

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
        Self {
            entries: memory.read(cluster.ranks, call.ranks()),
            nodes: memory.read(cluster.nodes, nodes),
            ends: memory.read(cluster.ends, nodes - 1 + cluster.sources as usize),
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
        self.memory.place(self.cluster.port + (size_of::<abi::Port>() + 8 * signal as usize) as u64)
    }

    pub fn end_signal(&self, end: usize, signal: u32) -> Place<u64> {
        self.signal_place(end as u32 * abi::END_SIGNALS + signal)
    }

    pub fn has_source_refused(&self, end: usize) -> bool {
        let ours = self.terms.values[abi::TERM_REFUSALS as usize];
        self.end_signal(end, abi::SIGNAL_REFUSAL).atomic().load(Acquire) > ours.into()
    }

    /// Waits for the first put of a call from a source, which never comes if it refused the call.
    pub fn await_introduction(&self, end: usize, signal: u32, count: u64) -> Outcome {
        let ready = || self.end_signal(end, signal).atomic().load(Acquire) >= count;
        self.wait(&[self.peer_at(end)], ready, |_| self.has_source_refused(end))
    }

    /// Sets this member's entry of a table, in the whole node.
    pub fn tell_members(&self, table: Table, value: u64) {
        for member in 0..self.members() {
            let state = field!(self.window(member), WindowHeader.cluster);
            self.signal(member, table(state).at(self.member()), value);
        }
    }

    /// Waits until all members have raised their entries to `value`.
    pub fn await_members(
        &self,
        table: Table,
        value: u64,
        has_refused: impl Fn(usize) -> bool,
    ) -> Outcome {
        (0..self.members()).try_for_each(|member| {
            let ready = || table(self.state()).at(member).atomic().load(Acquire) >= value;
            self.wait(&[self.rank_of(member)], ready, |_| has_refused(member))
        })
    }

    fn port(&self) -> Place<abi::Port> {
        self.memory.place(self.cluster.port)
    }
}
