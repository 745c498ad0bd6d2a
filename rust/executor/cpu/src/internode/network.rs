//! The twin of `cuda/internode/network.cuh`: the directory of ranks, puts, and signals.
//!
//! Puts always go through the proxy, since NVSHMEM needs a GPU. Unlike a GPU, a CPU rank can wake
//! the proxy, so it rings the doorbell if that is asleep.

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ferry_core::abi::{self, Address, Connection, InternodeState, NodeInfo, RankInfo};

use crate::call::{Call, Outcome};
use crate::memory::{Place, field};
use crate::wait::Awaited;

/// Selects one of the tables of `InternodeState` that have a signal for each local rank.
pub type Table = fn(Place<InternodeState>) -> Place<[u64; abi::MAX_NODE_RANKS as usize]>;

/// A call's access to the other nodes.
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

    /// The connection to this rank's forwarder on `node`, unless that is its own node.
    pub fn connection_to(node: &NodeInfo) -> Option<usize> {
        (node.connection != abi::NO_CONNECTION).then_some(node.connection as usize)
    }

    /// The connections to this rank's forwarders.
    pub fn forwarders(&self) -> Range<usize> {
        0..self.nodes.len() - 1
    }

    /// The connections to this rank's sources, in the order of their source slots, from slot 1.
    pub fn sources(&self) -> Range<usize> {
        self.nodes.len() - 1..self.connections.len()
    }

    pub fn peer_at(&self, connection: usize) -> usize {
        self.connections[connection].peer as usize
    }

    pub fn state(&self) -> Place<InternodeState> {
        field!(self.own(), WindowHeader.internode)
    }

    /// `offset` is relative to the connection's part of wire memory.
    pub fn wire(&self, connection: usize, offset: u64) -> Address {
        self.internode.wire + connection as u64 * self.internode.connection_bytes + offset
    }

    pub fn copy(&self, to: Address, from: Address, bytes: u64) {
        let bytes = bytes as usize;
        self.memory.write::<u8>(to, bytes).copy_from_slice(self.memory.read(from, bytes));
    }

    /// Posts a put. `command.tag` has the peer's rank and perhaps `TAG_IN_ORDER`; this adds the
    /// lap.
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
        // With this fence, either the proxy sees the command or this rank sees that it sleeps.
        fence(SeqCst);
        if field!(proxy_queue, ProxyQueue.sleeping).atomic().swap(0, Relaxed) != 0 {
            self.memory.ring(self.internode.doorbell);
        }
        Ok(())
    }

    /// Puts `bytes` at `offset` of a connection to the same offset on the peer. `signal` is a
    /// `ConnectionSignal`. Nothing is put to a masked peer.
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

    /// Waits until the first `count` commands have completed, so that their bytes may be
    /// overwritten.
    pub fn await_completed(&self, count: u64) -> Outcome {
        self.await_signal(self.rank(), field!(self.proxy_queue(), ProxyQueue.completed), count)
    }

    /// Waits until all commands have completed. A call on the CPU ends with this, because the
    /// program may exit as soon as the call returns, and the peers still need the puts.
    pub fn await_all_completed(&self) -> Outcome {
        self.await_completed(field!(self.state(), InternodeState.commands).get())
    }

    pub fn signal_place(&self, signal: u32) -> Place<u64> {
        self.memory.place(self.internode.signals + 8 * u64::from(signal))
    }

    pub fn connection_signal(&self, connection: usize, signal: u32) -> Place<u64> {
        self.signal_place(connection as u32 * abi::CONNECTION_SIGNALS + signal)
    }

    /// Whether `rank`, a source or a rank of this node, has refused more calls than this rank.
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

    /// What to wait for until `value` puts have arrived for `signal` on each of `connections`.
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

    /// What to wait for until every unmasked rank of the node has raised its entry of `table` to
    /// `value`.
    pub fn node_signals(&self, table: Table, value: u64) -> impl Iterator<Item = Awaited> + Clone {
        self.present_local_ranks().map(move |local_rank| Awaited {
            rank: self.rank_of(local_rank),
            signal: table(self.state()).at(local_rank),
            value,
        })
    }

    /// Sets this rank's entry of `table` in every window of the node.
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
