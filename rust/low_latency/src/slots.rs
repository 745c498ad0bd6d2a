//! How much staging the mode needs, and where things lie in a slot.

use ferry_core::{
    Error, EvenSplit, LowLatencyWire, Result, Topology, abi, check_experts, check_hidden,
    check_limit, check_ranks, check_topk, staged_bytes,
};

use crate::across;

pub(crate) const ALIGNMENT: u64 = 128;

/// The largest low-latency call that a group is to serve. Any call that fits the same bytes works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LowLatencyOptions {
    max_tokens: usize,
    hidden: usize,
    experts: usize,
    topk: usize,
    calls_in_flight: usize,
    element_bytes: usize,
}

impl LowLatencyOptions {
    /// For up to `max_tokens` tokens of each rank in a call.
    pub fn new(max_tokens: usize, hidden: usize, experts: usize, topk: usize) -> Self {
        Self { max_tokens, hidden, experts, topk, calls_in_flight: 2, element_bytes: 2 }
    }

    /// A call may begin only once the one this many before it is received. From 2, the default, to 8.
    pub fn calls_in_flight(self, calls: usize) -> Self {
        Self { calls_in_flight: calls, ..self }
    }

    /// The size of the widest element that travels. By default 2, as for BF16.
    pub fn element_bytes(self, bytes: usize) -> Self {
        Self { element_bytes: bytes, ..self }
    }

    /// The bytes that this mode adds to the window of each of `ranks` ranks on one node.
    pub fn staging_bytes(&self, ranks: usize) -> Result<usize> {
        Ok(Slots::new(self, &Topology::of_sizes(&[ranks])?)?.bytes())
    }

    /// The bytes of arena that one lent tensor in the packed layout takes, on a rank with the most
    /// experts. They are not part of [`LowLatencyOptions::staging_bytes`].
    pub fn lent_bytes(&self, ranks: usize) -> Result<usize> {
        self.check(ranks)?;
        let rows = EvenSplit::new(self.experts, ranks).largest() * ranks * self.max_tokens;
        Ok((rows * self.hidden * self.element_bytes).next_multiple_of(256))
    }

    /// The largest call, with the bytes of its combined rows and of its staged tokens.
    fn check(&self, ranks: usize) -> Result<(Shape, u32, u32)> {
        let shape = Shape {
            ranks: check_ranks(ranks)?,
            max_tokens: check_max_tokens(self.max_tokens)?,
            experts: check_experts(self.experts)?,
            topk: check_topk(self.topk)?,
        };
        let hidden = check_hidden(self.hidden)?;
        let row_bytes =
            hidden * check_limit("the element size in bytes", self.element_bytes, 1, 8)?;
        Ok((shape, row_bytes, staged_bytes(row_bytes, hidden.div_ceil(abi::SCALE_BLOCK))))
    }
}

/// A group's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Slots {
    pub calls_in_flight: u32,
    pub slot_bytes: u64,
    /// What a call has unless it names another.
    pub max_tokens: u32,
    /// All zeros on one node.
    pub wire: LowLatencyWire,
}

/// The sizes that a slot's layout follows from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub ranks: u32,
    pub max_tokens: u32,
    pub experts: u32,
    pub topk: u32,
}

pub(crate) fn check_max_tokens(max_tokens: usize) -> Result<u32> {
    check_limit(
        "the maximum tokens of a low-latency call",
        max_tokens,
        1,
        abi::MAX_LOW_LATENCY_TOKENS,
    )
}

impl Shape {
    pub fn most_local_experts(self) -> u32 {
        self.experts.div_ceil(self.ranks)
    }

    /// Where a dispatch's routes and staged tokens begin, and where those end.
    pub fn dispatch_offsets(self, staged_bytes: u32) -> [u64; 3] {
        let routes = words(u64::from(self.ranks * (self.most_local_experts() + 1)));
        let staged = routes + words(2 * u64::from(self.ranks) * self.most_routes());
        [routes, staged, staged + u64::from(self.max_tokens) * u64::from(staged_bytes)]
    }

    /// Where a combine's pushed rows begin and end.
    pub fn combine_offsets(self, row_bytes: u32) -> [u64; 2] {
        let staged = words(self.most_routes());
        [staged, staged + self.most_routes() * u64::from(row_bytes.next_multiple_of(16))]
    }

    pub fn most_routes(self) -> u64 {
        u64::from(self.max_tokens * self.topk)
    }
}

pub(crate) fn words(count: u64) -> u64 {
    (4 * count).next_multiple_of(ALIGNMENT)
}

impl Slots {
    /// Checks `options`.
    pub fn new(options: &LowLatencyOptions, topology: &Topology) -> Result<Self> {
        let (shape, row_bytes, staged) = options.check(topology.ranks())?;
        let calls_in_flight = check_limit(
            "the number of calls in flight",
            options.calls_in_flight,
            2,
            abi::MAX_CALLS_IN_FLIGHT,
        )?;
        let (needed, wire) = if topology.nodes() == 1 {
            let needed = shape.dispatch_offsets(staged)[2].max(shape.combine_offsets(row_bytes)[1]);
            (needed, LowLatencyWire::default())
        } else {
            let (needed, wire) = across::room(topology, shape, row_bytes, staged);
            (needed, LowLatencyWire { slots: 2 * calls_in_flight, ..wire })
        };
        let slot_bytes = needed.next_multiple_of(ALIGNMENT);
        Ok(Self { calls_in_flight, slot_bytes, max_tokens: shape.max_tokens, wire })
    }

    /// Of all slots together.
    pub fn bytes(&self) -> usize {
        self.count() as usize * self.slot_bytes as usize
    }

    pub(crate) fn count(&self) -> u32 {
        2 * self.calls_in_flight
    }

    /// For a call that needs some bytes of a part of each slot, which has `room`.
    pub(crate) fn check_fit(&self, what: &'static str, needed: u64, room: u64) -> Result<()> {
        if needed <= room {
            return Ok(());
        }
        let more = (needed.next_multiple_of(ALIGNMENT) - room) * u64::from(self.count());
        let available = self.bytes() as u64;
        Err(Error::StagingTooSmall { what, needed: available + more, available })
    }
}
