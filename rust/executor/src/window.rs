//! A rank's window, which is the memory that the other ranks of its node map, and the rank's
//! mappings of theirs.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use bytemuck::Zeroable;
use ferry_core::abi::{self, Address, WindowHeader};
use ferry_core::{DType, Directory, Error, Result, Topology, WindowLayout, WireLayout};
use parking_lot::Mutex;

use crate::backend::{Capabilities, DeviceKind, LaunchOptions, PAGE_BYTES, Region, Work};
use crate::closing::close;
use crate::device::Device;
use crate::pool::Pool;
use crate::status::StatusBlock;
use crate::tensor::Tensor;
use crate::tensor::bytes_of;
use crate::wire::Waker;

/// This process's own windows, by serial number. Ranks that are threads share one mapping of each.
static WINDOWS: Mutex<BTreeMap<u64, Weak<dyn Region>>> = Mutex::new(BTreeMap::new());

/// What a peer needs to know of a window besides its file descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Differs between processes.
    pub process: u64,
    /// Differs between the devices of a process.
    pub queue: u64,
    /// Differs between the windows of a process.
    pub serial: u64,
    /// The size of the mapping.
    pub bytes: u64,
}

/// Where a window's memory is, and how kernels are launched on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowOptions {
    /// It applies to the kernels of the group's calls, but not to copies and fills.
    pub launch: LaunchOptions,
    /// Whether all that follows the header and its tables is in pinned host memory, for tests. That
    /// moves the window's parts, so the ranks of a node must agree on it.
    pub has_far_data: bool,
}

/// Moves all parts back, so that the first begins a page.
fn past_header_pages(layout: WindowLayout) -> WindowLayout {
    let WindowLayout { staging, eager, low_latency, arena } = layout;
    let gap = staging.start.next_multiple_of(PAGE_BYTES) - staging.start;
    let [staging, eager, low_latency, arena] =
        [staging, eager, low_latency, arena].map(|part| part.start + gap..part.end + gap);
    WindowLayout { staging, eager, low_latency, arena }
}

fn this_process() -> u64 {
    static SALT: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
    *SALT ^ u64::from(process::id())
}

/// Everything that a rank's kernels touch besides tensors.
struct Memory {
    own: Arc<dyn Region>,
    /// The peers' windows, by local rank.
    peers: Mutex<BTreeMap<usize, Arc<dyn Region>>>,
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
    /// The memory and its arena, until the window is dropped.
    open: Option<(Arc<Memory>, Arc<Pool>)>,
    status: Arc<StatusBlock>,
    identity: Identity,
    fd: Option<OwnedFd>,
    peers: abi::Peers,
    internode: Option<abi::Internode>,
    /// See [`Window::hold_until_closed`].
    keep_alive: Option<Box<dyn Send + Sync>>,
    /// See [`Window::let_calls_finish`].
    lets_calls_finish: AtomicBool,
    /// How often the header has been cleared.
    pub(crate) restarts: AtomicU64,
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
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let status = Arc::new(StatusBlock::new(device)?);
        let mut queue = device.queue();
        queue.join_for_host("joining a group")?;
        queue.free_closed();
        let layout = if options.has_far_data { past_header_pages(layout) } else { layout };
        let (own, fd) = if options.has_far_data {
            let header_bytes = layout.staging.start;
            let (own, fd) =
                queue.backend.allocate_far(header_bytes, layout.bytes() - header_bytes)?;
            (own, Some(fd))
        } else {
            queue.backend.allocate(layout.bytes(), true)?
        };
        let own: Arc<dyn Region> = own.into();
        let clear = Work::fill(own.address(), 0, size_of::<WindowHeader>());
        // A new memfd is zeros already, and takes memory only where it is used.
        if device.kind() != DeviceKind::Cpu {
            // SAFETY: the header is in the window, which outlives the wait.
            unsafe { queue.submit(&clear)? };
            queue.backend.synchronize()?;
        }
        drop(queue);

        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let mut windows = WINDOWS.lock();
        windows.retain(|_, window| window.strong_count() > 0);
        windows.insert(serial, Arc::downgrade(&own));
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
        let bytes = own.bytes() as u64;
        let memory = Arc::new(Memory {
            own,
            peers: Mutex::default(),
            others: Mutex::default(),
            _status: status.clone(),
        });
        Ok(Self {
            device: device.clone(),
            open: Some((memory.clone(), Pool::new(memory, layout.arena.clone()))),
            identity: Identity { process: this_process(), queue: device.queue_id(), serial, bytes },
            layout,
            options,
            status,
            fd,
            peers,
            internode: None,
            keep_alive: None,
            lets_calls_finish: AtomicBool::new(false),
            restarts: AtomicU64::new(0),
        })
    }

    /// What the peers pass to [`Window::attach`] with the file descriptor.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// The file descriptor through which peers map the window. Only the first call returns it.
    pub fn take_fd(&mut self) -> Option<OwnedFd> {
        self.fd.take()
    }

    /// Maps the window of another rank of the node.
    pub fn attach(
        &mut self,
        local_rank: usize,
        identity: Identity,
        fd: BorrowedFd<'_>,
    ) -> Result<()> {
        let nearby = (identity.process == this_process() && !self.is_replaced())
            .then(|| WINDOWS.lock().get(&identity.serial).and_then(Weak::upgrade));
        let region = match nearby.flatten() {
            Some(region) => self.device.queue().backend.adopt(&*region).map(|()| region)?,
            None if self.options.has_far_data => {
                return Err(Error::invalid(
                    "far data",
                    "a node's ranks must be threads of one process",
                ));
            }
            None => self.device.queue().backend.import(fd, identity.bytes as usize)?.into(),
        };
        self.peers.windows[local_rank] = region.address();
        self.open().0.peers.lock().insert(local_rank, region);
        Ok(())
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
        self.open().0.others.lock().push(Box::new(shared));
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
        self.device.queue().backend.wakes_proxy().then(|| Waker(self.open().0.own.clone()))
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

    /// Allocates a tensor in the arena, where peers can read and write it without a copy. Returns
    /// `None` if the arena has no room.
    pub fn lend(&self, rows: usize, columns: usize, dtype: DType) -> Result<Option<Tensor>> {
        let bytes = bytes_of(rows, columns, dtype)?;
        let block = self.open().1.take(bytes);
        Ok(block.map(|block| Tensor::in_block(&self.device, block, rows, columns, dtype)))
    }

    /// Where `tensor` is in the window, if it lies in the arena.
    pub fn offset_of(&self, tensor: &Tensor) -> Option<u64> {
        let (extent, arena) = (tensor.extent(), &self.layout.arena);
        let start = extent.start.checked_sub(self.header())?;
        (start >= arena.start as u64 && extent.end - self.header() <= arena.end as u64)
            .then_some(start)
    }

    /// Waits for the device, and returns how many bytes normal mode has moved.
    pub fn traffic(&self) -> Result<abi::Traffic> {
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

    /// The window of a rank of this node, which may be this rank.
    pub(crate) fn region(&self, local_rank: usize) -> Arc<dyn Region> {
        let memory = &self.open().0;
        memory.peers.lock().get(&local_rank).unwrap_or(&memory.own).clone()
    }

    pub(crate) fn memory(&self) -> Arc<dyn Send + Sync> {
        self.open().0.clone()
    }

    fn open(&self) -> &(Arc<Memory>, Arc<Pool>) {
        self.open.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let Some((memory, _)) = self.open.take() else { return };
        close(
            self.device.clone(),
            memory,
            self.status.clone(),
            self.keep_alive.take(),
            *self.lets_calls_finish.get_mut(),
        );
    }
}
