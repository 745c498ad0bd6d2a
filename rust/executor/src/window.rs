//! A rank's window, which is the memory that the other ranks of its node map. `node.rs` has the
//! rank's mappings of theirs.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytemuck::Zeroable;
use ferry_core::abi::{self, Address, WindowHeader};
use ferry_core::{DType, Directory, Error, Result, Topology, WindowLayout, WireLayout};
use parking_lot::Mutex;

use crate::arena::Arena;
use crate::backend::{Capabilities, DeviceKind, LaunchOptions, Location, PAGE_BYTES, Region};
use crate::backing::{Backing, Lender};
use crate::closing::close;
use crate::device::Device;
use crate::mapping::Mapping;
use crate::node::{Identity, Peer};
use crate::status::StatusBlock;
use crate::suspension::Suspension;
use crate::tensor::{Tensor, bytes_of};
use crate::wire::Waker;

/// Where a window's memory is, and how kernels are launched on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowOptions {
    /// It applies to the kernels of the group's calls, but not to copies and fills.
    pub launch: LaunchOptions,
    /// Whether all that follows the header and its tables is in pinned host memory, for tests. That
    /// moves the window's parts, so the ranks of a node must agree on it.
    pub has_far_data: bool,
    /// Whether peers map it by fabric handles, as those on other hosts must. The ranks of a node must
    /// agree on it.
    pub is_on_fabric: bool,
    /// Whether other groups with this option, and an arena of the same size, use the same arena.
    pub shares_arena: bool,
    /// Whether a framework lends from the arena, and orders the reuse of its blocks. The arena can
    /// then be shared by all devices of the process on the same GPU, and not only on one device.
    pub is_lent_by_framework: bool,
}

impl WindowOptions {
    pub(crate) fn header_location(&self) -> Location {
        if self.is_on_fabric { Location::Fabric } else { Location::Device }
    }

    pub(crate) fn data_location(&self) -> Location {
        if self.has_far_data { Location::Far } else { self.header_location() }
    }
}

/// Moves back the parts that are mapped by themselves, so that each begins a page: the arena, and
/// with far data the staging.
fn on_pages(layout: WindowLayout, has_far_data: bool) -> WindowLayout {
    let WindowLayout { staging, eager, low_latency, arena } = layout;
    let gap_before = |part: &Range<usize>| part.start.next_multiple_of(PAGE_BYTES) - part.start;
    let moved = |part: Range<usize>, gap| part.start + gap..part.end + gap;
    let gap = if has_far_data { gap_before(&staging) } else { 0 };
    let [staging, eager, low_latency, arena] =
        [staging, eager, low_latency, arena].map(|part| moved(part, gap));
    WindowLayout { staging, eager, low_latency, arena: moved(arena.clone(), gap_before(&arena)) }
}

/// Everything that a rank's kernels touch besides tensors.
pub(crate) struct Memory {
    pub own: Arc<Mapping>,
    /// What is mapped in `own`. It is `None` while the window is suspended.
    pub backing: Mutex<Option<Backing>>,
    /// The peers' windows, by local rank.
    pub peers: Mutex<BTreeMap<usize, Peer>>,
    /// Keeps alive the memory that the kernels share with the link.
    others: Mutex<Vec<Box<dyn Send>>>,
    _status: Arc<StatusBlock>,
}

impl Region for Memory {
    fn addresses(&self) -> Range<Address> {
        self.own.addresses()
    }
}

/// A rank's peer-visible memory: a header of signals, staging, and the arena from which it lends
/// tensors. Dropping it never waits for a peer.
pub struct Window {
    device: Device,
    layout: WindowLayout,
    options: WindowOptions,
    /// `None` only while the window is being dropped.
    memory: Option<Arc<Memory>>,
    status: Arc<StatusBlock>,
    identity: Identity,
    pub(crate) peers: abi::Peers,
    internode: Option<abi::Internode>,
    /// See [`Window::hold_until_closed`].
    keep_alive: Option<Box<dyn Send + Sync>>,
    /// See [`Window::let_calls_finish`].
    lets_calls_finish: AtomicBool,
    /// How often the membership has changed.
    pub(crate) restarts: AtomicU64,
    pub(crate) suspension: Suspension,
}

impl Window {
    /// Allocates the window of `rank`, with a header of zeros.
    pub fn create(
        device: &Device,
        layout: WindowLayout,
        topology: &Topology,
        rank: usize,
        timeout: Duration,
        options: WindowOptions,
    ) -> Result<Self> {
        let status = Arc::new(StatusBlock::new(device)?);
        {
            let mut queue = device.queue();
            queue.join_for_host("joining a group")?;
            queue.free_closed();
        }
        // The parts are allocated one by one, but the caller needs room for all of them.
        let needed = layout.bytes() as u64;
        let layout = on_pages(layout, options.has_far_data);
        let backing = match Backing::allocate(device, &layout, &options, &status) {
            Err(Error::OutOfMemory { free, .. }) => Err(Error::OutOfMemory { needed, free }),
            other => other,
        }?;
        let own = Arc::new(Mapping::new(device, layout.bytes().next_multiple_of(PAGE_BYTES))?);
        // SAFETY: nothing knows the addresses yet.
        unsafe { backing.install(device, &own)? };
        device.queue().backend.note_window(own.addresses());

        let mut peers = abi::Peers {
            status: status.address(),
            timeout_ns: timeout.as_nanos().min(1 << 62) as u64,
            staging_offset: layout.staging.start.try_into().expect("only tables lie before it"),
            staging_bytes: layout.staging.len() as u64,
            eager_offset: layout.eager.start as u64,
            eager_bytes: layout.eager.len() as u64 / 2,
            rank: rank as u32,
            ranks: topology.ranks() as u32,
            local_rank: topology.local_rank_of(rank) as u32,
            local_ranks: topology.ranks_in(topology.node_of(rank)).len() as u32,
            is_masking: topology.is_masking().into(),
            ..Zeroable::zeroed()
        };
        peers.windows[peers.local_rank as usize] = own.address();
        Ok(Self {
            device: device.clone(),
            identity: Identity::register(device, &own),
            memory: Some(Arc::new(Memory {
                own,
                backing: Mutex::new(Some(backing)),
                peers: Mutex::default(),
                others: Mutex::default(),
                _status: status.clone(),
            })),
            layout,
            options,
            status,
            peers,
            internode: None,
            keep_alive: None,
            lets_calls_finish: AtomicBool::new(false),
            restarts: AtomicU64::new(0),
            suspension: Suspension::default(),
        })
    }

    /// What the peers pass to [`Window::attach`].
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Lets the kernels reach other nodes. `shared` owns the memory and the file descriptor that
    /// `sizes` refers to, and lives as long as the window's memory.
    pub fn connect(
        &mut self,
        directory: &Directory,
        wire: &WireLayout,
        sizes: abi::Internode,
        shared: impl Send + 'static,
    ) -> Result<()> {
        let to = self.set_directory(directory, wire)?;
        self.memory().others.lock().push(Box::new(shared));
        self.internode = Some(directory.describe(to, sizes));
        Ok(())
    }

    /// Copies `directory` into the window, and returns the address of the copy.
    pub fn set_directory(&self, directory: &Directory, wire: &WireLayout) -> Result<Address> {
        self.write(wire.directory_offset, directory.bytes())?;
        let sources = offset_of!(WindowHeader, membership.sources);
        self.write(sources, &directory.describe(0, abi::zeroed()).sources.to_ne_bytes())?;
        Ok(self.header() + wire.directory_offset as u64)
    }

    /// What a kernel needs to reach other nodes, if the group has several.
    pub fn internode(&self) -> Option<&abi::Internode> {
        self.internode.as_ref()
    }

    /// Whether a restart replaces the window's memory, as on the CPU with masking on. Such a window
    /// has no arena, since lent tensors would lose their contents.
    pub fn is_replaced(&self) -> bool {
        self.peers().is_masking != 0 && self.device().kind() == DeviceKind::Cpu
    }

    /// A handle with which the link wakes this rank. A GPU's kernels poll, and so have none.
    pub fn waker(&self) -> Option<Waker> {
        self.device.queue().backend.wakes_proxy().then(|| Waker(self.memory().own.clone()))
    }

    /// Drops `keep_alive` once the window is dropped and the calls queued by then have ended.
    pub fn hold_until_closed(&mut self, keep_alive: impl Send + Sync + 'static) {
        self.keep_alive = Some(Box::new(keep_alive));
    }

    /// Lets the calls that are still queued when the window is dropped run until they finish or
    /// time out. Otherwise they are aborted after a short grace period.
    pub fn let_calls_finish(&self) {
        self.lets_calls_finish.store(true, Ordering::Relaxed);
    }

    /// The device that runs this rank's kernels.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The hardware limits of the window's device.
    pub fn capabilities(&self) -> &Capabilities {
        self.device.capabilities()
    }

    /// Where the window's parts lie.
    pub fn layout(&self) -> &WindowLayout {
        &self.layout
    }

    pub(crate) fn options(&self) -> WindowOptions {
        self.options
    }

    /// What a kernel needs to reach the ranks of its node.
    pub fn peers(&self) -> &abi::Peers {
        &self.peers
    }

    /// Where this rank's kernels report.
    pub fn status(&self) -> &Arc<StatusBlock> {
        &self.status
    }

    /// The address of the `WindowHeader`.
    pub fn header(&self) -> Address {
        self.peers.windows[self.peers.local_rank as usize]
    }

    /// The arena, unless its size is 0 or the window is suspended.
    pub fn arena(&self) -> Option<Arc<Arena>> {
        self.with_lender(|lender| Some(lender.arena.clone()))
    }

    /// Allocates a tensor in the arena, where peers can read and write it without a copy. Returns
    /// `None` if the arena has no room, or if lending is not safe now.
    pub fn lend(&self, rows: usize, columns: usize, dtype: DType) -> Result<Option<Tensor>> {
        let bytes = bytes_of(rows, columns, dtype)?;
        let block = self.with_lender(|lender| {
            lender.arena.take_for(lender.clone(), bytes).filter(|_| lender.arena.is_safe())
        });
        Ok(block.map(|block| Tensor::in_block(&self.device, block, rows, columns, dtype)))
    }

    /// How many tensors from [`Window::lend`] are alive, or are kept by a graph.
    pub fn lent_tensors(&self) -> usize {
        self.with_lender(|lender| Some(Arc::strong_count(lender) - 1)).unwrap_or(0)
    }

    /// Where peers find `tensor` in the window, if it lies in the arena.
    pub fn offset_of(&self, tensor: &Tensor) -> Option<u64> {
        let arena = self.with_lender(|lender| Some(lender.arena.addresses()))?;
        let extent = tensor.extent();
        (arena.start <= extent.start && extent.end <= arena.end)
            .then(|| self.layout.arena.start as u64 + (extent.start - arena.start))
    }

    fn with_lender<T>(&self, read: impl FnOnce(&Arc<Lender>) -> Option<T>) -> Option<T> {
        self.memory().backing.lock().as_ref()?.lender.as_ref().and_then(read)
    }

    /// Waits for the device, and returns how many bytes normal mode has moved.
    pub fn traffic(&self) -> Result<abi::Traffic> {
        if let Some(traffic) = self.suspension.traffic() {
            return Ok(traffic);
        }
        let mut traffic = abi::Traffic::zeroed();
        let from = self.header() + offset_of!(WindowHeader, traffic) as u64;
        let mut queue = self.device.queue();
        queue.join_for_host("traffic")?;
        // SAFETY: both ranges hold a `Traffic`.
        unsafe {
            queue.backend.transfer(&raw mut traffic as Address, from, size_of_val(&traffic))?
        };
        Ok(traffic)
    }

    /// Waits for the device, and writes to the header or to the tables that follow it.
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= self.layout.staging.start);
        let (to, from) = (self.header() + offset as u64, bytes.as_ptr() as Address);
        // SAFETY: the one range lies before the window's staging, and the other is the slice's.
        unsafe { self.device.queue().backend.transfer(to, from, bytes.len()) }
    }

    /// What a kernel still reads or writes once the window's memory is gone.
    pub(crate) fn remains(&self) -> [Arc<dyn Send + Sync>; 2] {
        [self.memory().own.keep_addresses(), self.status.clone()]
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        self.memory.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        close(
            self.device.clone(),
            memory,
            self.status.clone(),
            self.keep_alive.take(),
            *self.lets_calls_finish.get_mut(),
        );
    }
}
