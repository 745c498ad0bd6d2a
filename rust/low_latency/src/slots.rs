//! How much staging the mode needs, and where things lie in a slot.

use ferry_core::{
    Error, EvenSplit, Result, abi, check_experts, check_hidden, check_limit, check_topk,
    staged_bytes,
};

const ALIGNMENT: u64 = 128;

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

    /// The bytes that this mode adds to the window of each of `ranks` ranks.
    pub fn staging_bytes(&self, ranks: usize) -> Result<usize> {
        Ok(Slots::new(self, ranks)?.bytes())
    }

    /// The bytes of arena that one lent tensor in the packed layout takes, on a rank with the most
    /// experts. They are not part of [`LowLatencyOptions::staging_bytes`].
    pub fn lent_bytes(&self, ranks: usize) -> Result<usize> {
        Slots::new(self, ranks)?;
        let rows = EvenSplit::new(self.experts, ranks).largest() * ranks * self.max_tokens;
        Ok((rows * self.hidden * self.element_bytes).next_multiple_of(256))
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
        let staged = routes + words(2 * u64::from(self.ranks) * self.slots());
        [routes, staged, staged + u64::from(self.max_tokens) * u64::from(staged_bytes)]
    }

    /// Where a combine's pushed rows begin and end.
    pub fn combine_offsets(self, row_bytes: u32) -> [u64; 2] {
        let staged = words(self.slots());
        [staged, staged + self.slots() * u64::from(row_bytes.next_multiple_of(16))]
    }

    fn slots(self) -> u64 {
        u64::from(self.max_tokens * self.topk)
    }
}

fn words(count: u64) -> u64 {
    (4 * count).next_multiple_of(ALIGNMENT)
}

impl Slots {
    /// Checks `options`.
    pub fn new(options: &LowLatencyOptions, ranks: usize) -> Result<Self> {
        let shape = Shape {
            ranks: check_limit("the number of ranks in a node", ranks, 1, abi::MAX_NODE_RANKS)?,
            max_tokens: check_max_tokens(options.max_tokens)?,
            experts: check_experts(options.experts)?,
            topk: check_topk(options.topk)?,
        };
        let hidden = check_hidden(options.hidden)?;
        let row_bytes =
            hidden * check_limit("the element size in bytes", options.element_bytes, 1, 8)?;
        let staged = staged_bytes(row_bytes, hidden.div_ceil(abi::SCALE_BLOCK));
        let needed = shape.dispatch_offsets(staged)[2].max(shape.combine_offsets(row_bytes)[1]);
        Ok(Self {
            calls_in_flight: check_limit(
                "the number of calls in flight",
                options.calls_in_flight,
                2,
                abi::MAX_CALLS_IN_FLIGHT,
            )?,
            slot_bytes: needed.next_multiple_of(ALIGNMENT),
            max_tokens: shape.max_tokens,
        })
    }

    /// Of all slots together.
    pub fn bytes(&self) -> usize {
        self.count() as usize * self.slot_bytes as usize
    }

    pub(crate) fn count(&self) -> u32 {
        2 * self.calls_in_flight
    }

    pub(crate) fn check_fit(&self, what: &'static str, needed: u64) -> Result<()> {
        if needed <= self.slot_bytes {
            return Ok(());
        }
        let needed = needed.next_multiple_of(ALIGNMENT) * u64::from(self.count());
        Err(Error::StagingTooSmall { what, needed, available: self.bytes() as u64 })
    }
}
