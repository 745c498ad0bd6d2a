//! An open endpoint with its completion queue and its registered memory. Every call on one of
//! libfabric's objects is here.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

use ferry_executor::WireMemory;
use serde::{Deserialize, Serialize};

use super::library::{Library, Offer, WITH_DMA_BUF, string};
use super::sys;

/// Calls a function of one of an object's tables, with the object as its first argument.
macro_rules! call {
    ($object:expr, $table:ident . $function:ident ($($argument:expr),*)) => {
        (*(*$object).$table).$function.expect("every provider has it")($object.cast(), $($argument),*)
    };
}

/// One of libfabric's objects, each of which begins with a `fid`.
struct Owned<T>(NonNull<T>);

// SAFETY: with `FI_THREAD_DOMAIN`, any one thread at a time may use a domain's objects.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    /// `open` must write the object through its pointer if it returns 0.
    fn new(
        library: &Library,
        name: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, String> {
        let mut raw = ptr::null_mut();
        library.check(name, open(&mut raw))?;
        NonNull::new(raw).map(Self).ok_or_else(|| format!("{name} gave nothing"))
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.raw().cast()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is this value's own, and what depends on it has gone before.
        unsafe { call!(self.fid(), ops.close()) };
    }
}

/// What a peer needs to write to registered memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Target {
    /// What the provider calls the first byte: its address, or 0.
    pub start: u64,
    pub key: u64,
}

/// Memory that an endpoint may use.
pub struct Registered {
    region: Owned<sys::fid_mr>,
    pub target: Target,
    pub memory: WireMemory,
}

/// One RDMA write with an immediate.
pub struct Write<'a> {
    pub source: &'a Registered,
    pub from: u64,
    pub bytes: usize,
    /// From [`Endpoint::insert`].
    pub peer: u64,
    pub target: Target,
    pub to: u64,
    pub immediate: u32,
}

/// An entry of the completion queue.
pub enum Completion {
    /// The write with this context has arrived at its peer.
    Sent(*mut sys::fi_context2),
    /// A peer's write with this immediate has arrived.
    Arrived(u32),
    /// The context is null unless the failure is that of a write.
    Failed(*mut sys::fi_context2, String),
}

/// The fields are in the order in which libfabric needs them closed.
pub struct Endpoint {
    endpoint: Owned<sys::fid_ep>,
    /// The regions outlive the endpoint, which may have writes under way until it is closed.
    pub regions: Vec<Registered>,
    addresses: Owned<sys::fid_av>,
    completions: Owned<sys::fid_cq>,
    domain: Owned<sys::fid_domain>,
    _fabric: Owned<sys::fid_fabric>,
    pub offer: Offer,
}

impl Endpoint {
    pub fn open(offer: &Offer, peers: usize) -> Result<Self, String> {
        let (library, info, none) = (offer.library(), offer.raw(), ptr::null_mut());
        // SAFETY: each call takes objects that are alive, and attributes that outlive it.
        unsafe {
            let fabric = Owned::new(library, "fi_fabric", |it| {
                (library.fabric)((*info).fabric_attr, it, none)
            })?;
            let domain = Owned::new(library, "fi_domain", |it| {
                call!(fabric.raw(), ops.domain(info, it, none))
            })?;
            let mut queue =
                sys::fi_cq_attr { format: sys::FI_CQ_FORMAT_DATA, ..Default::default() };
            let completions = Owned::new(library, "fi_cq_open", |it| {
                call!(domain.raw(), ops.cq_open(&mut queue, it, none))
            })?;
            let mut vector = sys::fi_av_attr {
                type_: sys::FI_AV_TABLE,
                count: peers.max(1),
                ..Default::default()
            };
            let addresses = Owned::new(library, "fi_av_open", |it| {
                call!(domain.raw(), ops.av_open(&mut vector, it, none))
            })?;
            let endpoint = Owned::new(library, "fi_endpoint", |it| {
                call!(domain.raw(), ops.endpoint(info, it, none))
            })?;
            let both_ways = (sys::FI_TRANSMIT | sys::FI_RECV).into();
            library.check(
                "fi_ep_bind",
                call!(endpoint.fid(), ops.bind(completions.fid(), both_ways)),
            )?;
            library.check("fi_ep_bind", call!(endpoint.fid(), ops.bind(addresses.fid(), 0)))?;
            if offer.takes_gpu_memory() {
                // A CUDA call in the provider could wait for a kernel that waits for the provider.
                let (level, name) =
                    (sys::FI_OPT_ENDPOINT as c_int, sys::FI_OPT_CUDA_API_PERMITTED as c_int);
                let status =
                    call!(endpoint.raw(), ops.setopt(level, name, ptr::from_ref(&false).cast(), 1));
                library.check("forbidding CUDA calls", status)?;
            }
            library.check(
                "fi_enable",
                call!(endpoint.fid(), ops.control(sys::FI_ENABLE as c_int, none)),
            )?;
            let (regions, offer) = (Vec::new(), offer.clone());
            Ok(Self { endpoint, regions, addresses, completions, domain, _fabric: fabric, offer })
        }
    }

    /// Appends `memory` to `regions`. `gpu` is the ordinal of the GPU that has it, if one does.
    pub fn register(&mut self, memory: WireMemory, gpu: Option<usize>) -> Result<(), String> {
        let (library, address, bytes) = (self.offer.library(), memory.address(), memory.bytes());
        let range = sys::iovec { iov_base: address as _, iov_len: bytes as _ };
        let mut attributes = sys::fi_mr_attr {
            iov_count: 1,
            access: (sys::FI_WRITE | sys::FI_REMOTE_WRITE).into(),
            requested_key: self.regions.len() as u64,
            iface: gpu.map_or(sys::FI_HMEM_SYSTEM, |_| sys::FI_HMEM_CUDA),
            ..Default::default()
        };
        (attributes.__bindgen_anon_1.mr_iov, attributes.device.cuda) =
            (&range, gpu.unwrap_or(0) as c_int);
        // SAFETY: the memory outlives the region, and the attributes outlive each call.
        unsafe {
            let register = |attributes: &sys::fi_mr_attr, flags| {
                Owned::new(library, "fi_mr_regattr", |it| {
                    call!(self.domain.raw(), mr.regattr(attributes, flags, it))
                })
            };
            let as_dma_buf =
                memory.dma_buf().filter(|_| library.version >= WITH_DMA_BUF).and_then(|fd| {
                    let (fd, mut attributes) = (fd.ok()?, attributes);
                    let part = sys::fi_mr_dmabuf {
                        fd: fd.as_raw_fd(),
                        offset: 0,
                        len: bytes,
                        base_addr: address as _,
                    };
                    attributes.__bindgen_anon_1.dmabuf = &part;
                    register(&attributes, sys::FI_MR_DMABUF).ok()
                });
            let region = as_dma_buf.map_or_else(|| register(&attributes, 0), Ok)?;
            let mode = (*(*self.offer.raw()).domain_attr).mr_mode as u32;
            if mode & sys::FI_MR_ENDPOINT != 0 {
                library
                    .check("fi_mr_bind", call!(region.fid(), ops.bind(self.endpoint.fid(), 0)))?;
                let status =
                    call!(region.fid(), ops.control(sys::FI_ENABLE as c_int, ptr::null_mut()));
                library.check("fi_mr_enable", status)?;
            }
            let start = if mode & sys::FI_MR_VIRT_ADDR != 0 { address } else { 0 };
            let target = Target { start, key: (*region.raw()).key };
            self.regions.push(Registered { region, target, memory });
        }
        Ok(())
    }

    /// The address that peers pass to [`Endpoint::insert`].
    pub fn name(&self) -> Result<Vec<u8>, String> {
        let (mut name, mut length) = (vec![0_u8; 256], 256);
        // SAFETY: the call writes at most `length` bytes.
        let status = unsafe {
            call!(self.endpoint.raw(), cm.getname(name.as_mut_ptr().cast(), &mut length))
        };
        self.offer.library().check("fi_getname", status)?;
        name.truncate(length);
        Ok(name)
    }

    /// Returns the number by which a write names the endpoint that has `name`.
    pub fn insert(&mut self, name: &[u8]) -> Result<u64, String> {
        // The provider reads as many bytes as its own names have, and a peer's could be shorter.
        let (padded, mut number) = ([name, &[0; 256]].concat(), u64::MAX);
        // SAFETY: the call reads one name, and writes one number.
        let count = unsafe {
            call!(
                self.addresses.raw(),
                ops.insert(padded.as_ptr().cast(), 1, &mut number, 0, ptr::null_mut())
            )
        };
        if count == 1 { Ok(number) } else { Err("fi_av_insert refuses its address".to_owned()) }
    }

    /// Begins a write, and returns false if the provider has no room for it now.
    ///
    /// # Safety
    ///
    /// `context` must stay where it is until its completion, or until the endpoint is dropped.
    pub unsafe fn write(
        &self,
        write: &Write,
        context: *mut sys::fi_context2,
    ) -> Result<bool, String> {
        let from = write.source.memory.address() + write.from;
        let local = sys::iovec { iov_base: from as _, iov_len: write.bytes as _ };
        let remote = sys::fi_rma_iov {
            addr: write.target.start + write.to,
            len: write.bytes,
            key: write.target.key,
        };
        // SAFETY: the region is alive. The call copies the message, and the caller vouches for the context.
        let status = unsafe {
            let mut descriptor: *mut c_void = (*write.source.region.raw()).mem_desc;
            let message = sys::fi_msg_rma {
                msg_iov: &local,
                desc: &mut descriptor,
                iov_count: 1,
                addr: write.peer,
                rma_iov: &remote,
                rma_iov_count: 1,
                context: context.cast(),
                data: write.immediate.into(),
            };
            let flags = sys::FI_REMOTE_CQ_DATA | sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE;
            call!(self.endpoint.raw(), rma.writemsg(&message, flags.into())) as c_int
        };
        match status == -(sys::FI_EAGAIN as c_int) {
            true => Ok(false),
            false => self.offer.library().check("fi_writemsg", status).map(|()| true),
        }
    }

    /// Lets the provider make progress, and returns some completions.
    pub fn poll(&self) -> Vec<Completion> {
        let (mut entries, queue) = ([sys::fi_cq_data_entry::default(); 32], self.completions.raw());
        // SAFETY: the call fills no more entries than there are.
        let count = unsafe { call!(queue, ops.read(entries.as_mut_ptr().cast(), entries.len())) };
        let completion =
            |entry: &sys::fi_cq_data_entry| match entry.flags & u64::from(sys::FI_REMOTE_WRITE) {
                0 => Completion::Sent(entry.op_context.cast()),
                _ => Completion::Arrived(entry.data as u32),
            };
        match u32::try_from(-count) {
            Ok(0 | sys::FI_EAGAIN) => Vec::new(),
            Ok(sys::FI_EAVAIL) => vec![self.read_failure()],
            Ok(error) => {
                let cause = self.offer.library().describe(error as c_int);
                vec![Completion::Failed(ptr::null_mut(), format!("fi_cq_read failed: {cause}"))]
            }
            Err(_) => entries[..count as usize].iter().map(completion).collect(),
        }
    }

    fn read_failure(&self) -> Completion {
        let (mut entry, queue) = (sys::fi_cq_err_entry::default(), self.completions.raw());
        // SAFETY: the first call fills the entry, and the second returns a string for what is in it.
        let detail = unsafe {
            call!(queue, ops.readerr(&mut entry, 0));
            string(call!(queue, ops.strerror(entry.prov_errno, entry.err_data, ptr::null_mut(), 0)))
        };
        let cause = format!("{} ({detail})", self.offer.library().describe(entry.err));
        Completion::Failed(entry.op_context.cast(), cause)
    }
}
