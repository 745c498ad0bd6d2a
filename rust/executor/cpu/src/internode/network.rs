//! The twin of `cuda/internode/fabric.cuh`.

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ferry_core::abi::{self, Address, Connection, InternodeState, NodeInfo, RankInfo};

use crate::call::{Call, Outcome};
use crate::memory::{Place, field};
use crate::wait::Awaited;

/// One of the tables by member of a `InternodeState`.
pub type Table = fn(Place<InternodeState>) -> Place<[u64; abi::MAX_NODE_RANKS as usize]>;

pub struct Network<'a> {
    pub call: Call<'a>,
    pub internode: &'a abi::Internode,
    pub rank_infos: &'a [RankInfo],
    pub nodes: &'a [NodeInfo],
    pub connections: &'a [Connection],
    ranks_by_node: &'a [u32],
}

impl<'a> Deref for Network<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl<'a> Network<'a> {
    pub fn new(call: Call<'a>, internode: &'a abi::Internode) -> Self {
        let (memory, nodes) = (call.memory, internode.node_count as usize);
        let sources = match call.peers.is_masking {
            0 => internode.sources,
            _ => field!(call.own(), WindowHeader.membership.sources).get(),
        };
        Self {
            rank_infos: memory.read(internode.ranks, call.ranks()),
            nodes: memory.read(internode.nodes, nodes),
            connections: memory.read(internode.connections, nodes - 1 + sources as usize),
            ranks_by_node: memory.read(internode.ranks_by_node, call.ranks()),
            call,
            internode,
        }
    }

    pub fn ranks_of(&self, node: &NodeInfo) -> impl Iterator<Item = usize> + use<'a> {
        self.ranks_by_node[node.first as usize..][..node.size as usize]
            .iter()
            .map(|&rank| rank as usize)
    }

    pub fn rank_of(&self, local_rank: usize) -> usize {
        self.ranks_by_node[self.internode.node_begin as usize + local_rank] as usize
    }

    /// The end towards the forwarder on `node`, unless that is this rank's own.
    pub fn connection_to(node: &NodeInfo) -> Option<usize> {
        (node.connection != abi::NO_CONNECTION).then_some(node.connection as usize)
    }

    pub fn forwarders(&self) -> Range<usize> {
        0..self.nodes.len() - 1
    }

    /// The end of lane 1 comes first.
    pub fn sources(&self) -> Range<usize> {
        self.nodes.len() - 1..self.connections.len()
    }

    pub fn peer_at(&self, connection: usize) -> usize {
        self.connections[connection].peer as usize
    }

    pub fn state(&self) -> Place<InternodeState> {
        field!(self.own(), WindowHeader.internode)
    }

    /// `offset` is in the end's part of wire memory.
    pub fn wire(&self, connection: usize, offset: u64) -> Address {
        self.internode.wire + connection as u64 * self.internode.connection_bytes + offset
    }

    pub fn copy(&self, to: Address, from: Address, bytes: u64) {
        let bytes = bytes as usize;
        self.memory.write::<u8>(to, bytes).copy_from_slice(self.memory.read(from, bytes));
    }

    /// Posts a put. `command.tag` has the peer and the tags.
    pub fn put(&self, command: abi::Command) -> Outcome {
        let (proxy_queue, ring) = (self.proxy_queue(), u64::from(abi::RING_COMMANDS));
        let number = field!(self.state(), InternodeState.commands).add(1) - 1;
        self.await_completed((number + 1).saturating_sub(ring))?;
        let entry = field!(proxy_queue, ProxyQueue.commands).at((number % ring) as usize);
        field!(entry, Command.from).set(command.from);
        field!(entry, Command.to).set(command.to);
        field!(entry, Command.bytes).set(command.bytes);
        field!(entry, Command.signal).set(command.signal);
        let lap = (number / ring + 1) as u32;
        field!(entry, Command.tag).atomic().store(lap << abi::TAG_LAP_SHIFT | command.tag, Release);
        // The proxy sees the command, or this rank sees that it sleeps.
        fence(SeqCst);
        if field!(proxy_queue, ProxyQueue.sleeping).atomic().swap(0, Relaxed) != 0 {
            self.memory.ring(self.internode.doorbell);
        }
        Ok(())
    }

    /// Puts bytes of an end to the same place of its other end, for one of its `EndSignal`s.
    pub fn send(
        &self,
        connection: usize,
        offset: u64,
        bytes: u64,
        signal: u32,
        tags: u32,
    ) -> Outcome {
        let Connection { peer, index_on_peer } = self.connections[connection];
        if self.masked().has(peer as usize) {
            return Ok(());
        }
        self.put(abi::Command {
            from: connection as u64 * self.internode.connection_bytes + offset,
            to: u64::from(index_on_peer) * self.internode.connection_bytes + offset,
            bytes,
            signal: index_on_peer * abi::CONNECTION_SIGNALS + signal,
            tag: peer | tags,
        })
    }

    /// Waits until the first `count` commands have left.
    pub fn await_completed(&self, count: u64) -> Outcome {
        self.await_signal(self.rank(), field!(self.proxy_queue(), ProxyQueue.completed), count)
    }

    /// A call on the CPU returns once it is done, and the program may then exit.
    pub fn await_all_completed(&self) -> Outcome {
        self.await_completed(field!(self.state(), InternodeState.commands).get())
    }

    pub fn signal_place(&self, signal: u32) -> Place<u64> {
        self.memory.place(self.internode.signals + 8 * u64::from(signal))
    }

    pub fn connection_signal(&self, connection: usize, signal: u32) -> Place<u64> {
        self.signal_place(connection as u32 * abi::CONNECTION_SIGNALS + signal)
    }

    /// Whether a source, or a rank of this node, has refused more calls than this one.
    pub fn has_refused(&self, rank: usize) -> bool {
        let RankInfo { source_slot, local_rank, .. } = self.rank_infos[rank];
        if source_slot == 0 {
            return self.has_refused_more(local_rank as usize);
        }
        let signal = self.connection_signal(
            self.sources().start + source_slot as usize - 1,
            abi::SIGNAL_REFUSAL,
        );
        signal.atomic().load(Acquire) > self.signature.values[abi::FIELD_REFUSALS as usize].into()
    }

    /// The puts for a signal of each of `ends`, up to the `value`th.
    pub fn puts(
        &self,
        connections: Range<usize>,
        signal: u32,
        value: u64,
    ) -> impl Iterator<Item = Awaited> + Clone {
        connections.map(move |connection| Awaited {
            rank: self.peer_at(connection),
            signal: self.connection_signal(connection, signal),
            value,
        })
    }

    /// Each member's entry of a table.
    pub fn node_signals(&self, table: Table, value: u64) -> impl Iterator<Item = Awaited> + Clone {
        self.present_local_ranks().map(move |local_rank| Awaited {
            rank: self.rank_of(local_rank),
            signal: table(self.state()).at(local_rank),
            value,
        })
    }

    /// Sets this member's entry of a table, in the whole node.
    pub fn signal_node(&self, table: Table, value: u64) {
        for local_rank in self.present_local_ranks() {
            let state = field!(self.window(local_rank), WindowHeader.internode);
            self.signal(local_rank, table(state).at(self.local_rank()), value);
        }
    }

    fn proxy_queue(&self) -> Place<abi::ProxyQueue> {
        self.memory.place(self.internode.proxy_queue)
    }
}
