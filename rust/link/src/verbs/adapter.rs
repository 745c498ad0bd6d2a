//! An open adapter and its queue pairs. Every call into libibverbs is here.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Instant;
use std::{io, slice};

use ferry_executor::WireMemory;
use ibverbs_sys::{
    ibv_access_flags as Access, ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq, ibv_ece,
    ibv_event_type, ibv_gid, ibv_mr, ibv_pd, ibv_port_attr, ibv_qp, ibv_qp_attr,
    ibv_qp_attr_mask as Mask, ibv_qp_cap, ibv_qp_init_attr, ibv_qp_state, ibv_qp_type, ibv_recv_wr,
    ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wr_opcode,
};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::addresses::Endpoint;
use super::library::Library;
use super::options::{Options, Relaxed};

/// Work requests that a queue pair has room for, in each direction.
pub const DEPTH: usize = 16;

/// An object of libibverbs, with the function that destroys it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: the library's objects may be used from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: for the same reason as `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of the function named `call`. It reads `errno`, so no other call may come
    /// between.
    fn new(
        call: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self, String> {
        NonNull::new(raw)
            .map(|raw| Self(raw, destroy))
            .ok_or_else(|| failed(call, io::Error::last_os_error()))
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is this value's own, and what depends on it has gone before.
        unsafe { (self.1)(self.raw()) };
    }
}

fn failed(call: &str, error: io::Error) -> String {
    let limit =
        getrlimit(Resource::Memlock).current.filter(|_| error.kind() == io::ErrorKind::OutOfMemory);
    let hint = limit.map(|bytes| {
        format!("; this process may lock only {bytes} bytes, which `ulimit -l unlimited` lifts")
    });
    format!("{call} failed: {error}{}", hint.unwrap_or_default())
}

/// Converts the status of a call that returns 0 or an `errno`. Some of rdma-core's providers return
/// -1 and set `errno` instead.
fn outcome(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status)),
    }
}

fn check(call: &str, status: c_int) -> Result<(), String> {
    outcome(status).map_err(|error| failed(call, error))
}

/// An open RDMA device, with one completion queue for all of its queue pairs. The fields are in the
/// order in which libibverbs needs them destroyed.
pub struct Adapter {
    library: &'static Library,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    domain: Owned<ibv_pd>,
    context: Owned<ibv_context>,
}

/// Wire memory that an adapter may use.
pub struct Registered {
    region: Owned<ibv_mr>,
    pub memory: WireMemory,
    _adapter: Arc<Adapter>,
}

pub struct QueuePair {
    pair: Owned<ibv_qp>,
    adapter: Arc<Adapter>,
}

/// A vendor's options that two ends negotiate in enhanced connection establishment (ECE), such as
/// RoCE's congestion control.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ece {
    pub vendor: u32,
    options: u32,
}

/// What a queue pair needs to know of its other end.
pub struct Route<'a> {
    pub ends: &'a [Endpoint; 2],
    pub number: u32,
    /// 0 on RoCE.
    pub lid: u16,
    /// Whether packets carry the GIDs.
    pub is_global: bool,
    pub mtu: u32,
    pub flow_label: u32,
    /// The other end's offer, if both ends make one. The adapter keeps the options that it supports.
    pub ece: Option<Ece>,
    /// An address that does not answer is retried until this time.
    pub ask_until: Instant,
}

/// One RDMA write, from registered wire memory to a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub from: u64,
    pub bytes: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    /// With an immediate, the write gives the peer a completion.
    pub immediate: Option<u32>,
}

impl Adapter {
    pub fn open(
        library: &'static Library,
        name: &str,
        queue_pairs: usize,
    ) -> Result<Arc<Self>, String> {
        // SAFETY: the list has `count` devices until it is freed, and each later call takes objects
        // that are alive.
        unsafe {
            let mut count = 0;
            let list = (library.get_device_list)(&mut count);
            let devices =
                if list.is_null() { &[] } else { slice::from_raw_parts(list, count as usize) };
            let is_named = |device: &&*mut _| {
                CStr::from_ptr((library.get_device_name)(**device)).to_bytes() == name.as_bytes()
            };
            let open = |device: &*mut _| {
                Owned::new("ibv_open_device", (library.open_device)(*device), library.close_device)
            };
            let context = devices.iter().find(is_named).map(open);
            if !list.is_null() {
                (library.free_device_list)(list);
            }
            let context = context.ok_or(
                "libibverbs does not list it: its provider is not installed, or /dev/infiniband is not in this container",
            )??;
            let domain =
                Owned::new("ibv_alloc_pd", (library.alloc_pd)(context.raw()), library.dealloc_pd)?;
            let channel = (library.create_comp_channel)(context.raw());
            let channel =
                Owned::new("ibv_create_comp_channel", channel, library.destroy_comp_channel)?;
            let entries = (2 * DEPTH * queue_pairs.max(1)) as c_int;
            let completions =
                (library.create_cq)(context.raw(), entries, ptr::null_mut(), channel.raw(), 0);
            let completions = Owned::new("ibv_create_cq", completions, library.destroy_cq)?;
            let adapter = Self { library, completions, channel, domain, context };
            for fd in [adapter.events(), adapter.reports()] {
                rustix::io::ioctl_fionbio(fd, true)
                    .map_err(|error| failed("ioctl", error.into()))?;
            }
            Ok(Arc::new(adapter))
        }
    }

    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr, String> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the call fills the start of the struct.
        check("ibv_query_port", unsafe {
            (self.library.query_port)(self.context.raw(), port, &mut attributes)
        })?;
        Ok(attributes)
    }

    /// GPU memory is registered as a dma-buf, or else through the kernel's peer memory module.
    pub fn register(
        self: &Arc<Self>,
        memory: WireMemory,
        relaxed: Relaxed,
    ) -> Result<Registered, String> {
        let (library, domain) = (self.library, self.domain.raw());
        let (address, bytes) = (memory.address(), memory.bytes());
        let mut access = Access::IBV_ACCESS_LOCAL_WRITE | Access::IBV_ACCESS_REMOTE_WRITE;
        if relaxed != Relaxed::Off {
            access |= Access::IBV_ACCESS_RELAXED_ORDERING;
        }
        let own = |call, raw| Owned::new(call, raw, library.dereg_mr);
        let by_address = || match library.reg_mr_iova2 {
            // SAFETY: the memory outlives the registration. An older Linux ignores the flag for
            // relaxed ordering.
            Some(register) => own("ibv_reg_mr", unsafe {
                register(domain, address as _, bytes, address, access.0)
            }),
            None if relaxed == Relaxed::Required => {
                Err("this libibverbs has no relaxed ordering".to_owned())
            }
            None => {
                let access = access.0 & !Access::IBV_ACCESS_RELAXED_ORDERING.0;
                // SAFETY: the memory outlives the registration.
                own("ibv_reg_mr", unsafe {
                    (library.reg_mr)(domain, address as _, bytes, access as c_int)
                })
            }
        };
        let region = match (memory.dma_buf(), library.reg_dmabuf_mr) {
            (Some(fd), Some(register)) => (fd.map_err(|error| error.to_string()))
                .and_then(|fd| {
                    // SAFETY: the descriptor stands for the memory, from its start.
                    own("ibv_reg_dmabuf_mr", unsafe {
                        register(domain, 0, bytes, address, fd.as_raw_fd(), access.0 as c_int)
                    })
                })
                .or_else(|first| {
                    by_address()
                        .map_err(|second| format!("{first}, and without nvidia-peermem {second}"))
                }),
            _ => by_address(),
        };
        Ok(Registered { region: region?, memory, _adapter: self.clone() })
    }

    /// Creates a queue pair, and fills its receive queue with requests that have this `id`.
    pub fn create_queue_pair(
        self: &Arc<Self>,
        port: u8,
        options: &Options,
        id: u64,
    ) -> Result<QueuePair, String> {
        let depth = DEPTH as u32;
        let mut initial = ibv_qp_init_attr {
            send_cq: self.completions.raw(),
            recv_cq: self.completions.raw(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue outlive the pair.
        let raw = unsafe { (self.library.create_qp)(self.domain.raw(), &mut initial) };
        let pair = QueuePair {
            pair: Owned::new("ibv_create_qp", raw, self.library.destroy_qp)?,
            adapter: self.clone(),
        };
        let attributes = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_INIT,
            pkey_index: options.pkey_index,
            port_num: port,
            qp_access_flags: Access::IBV_ACCESS_REMOTE_WRITE.0,
            ..Default::default()
        };
        pair.modify(
            attributes,
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
        )?;
        (0..DEPTH).try_for_each(|_| pair.post_receive(id)).map(|()| pair)
    }

    /// The completions that are waiting, as many as fit in `room`.
    pub fn poll<'a>(&self, room: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc], String> {
        // SAFETY: every provider has this operation, which fills no more than it has room for.
        let count = unsafe {
            (*self.context.raw()).ops.poll_cq.unwrap_unchecked()(
                self.completions.raw(),
                room.len() as c_int,
                room.as_mut_ptr(),
            )
        };
        let count = usize::try_from(count).map_err(|_| format!("ibv_poll_cq returned {count}"))?;
        Ok(&room[..count])
    }

    /// Makes [`Adapter::events`] readable at the next completion.
    pub fn arm(&self) {
        // SAFETY: every provider has this operation. If it fails, a wait lasts its whole timeout.
        unsafe {
            (*self.context.raw()).ops.req_notify_cq.unwrap_unchecked()(self.completions.raw(), 0)
        };
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    /// It is readable while [`Adapter::take_report`] has something.
    pub fn reports(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the device is.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw()).async_fd) }
    }

    /// The next asynchronous event, in which the adapter reports on its ports and queues. It comes
    /// with the number of its port, which means something only for an event of a port.
    pub fn take_report(&self) -> Option<(ibv_event_type, u8)> {
        let mut event = ibv_async_event::default();
        // SAFETY: the first call fills the event, whose union any integer can be read from. It is
        // acknowledged at once, since destroying its queue would otherwise wait for that.
        unsafe {
            ((self.library.get_async_event)(self.context.raw(), &mut event) == 0).then(|| {
                (self.library.ack_async_event)(&mut event);
                (event.event_type, event.element.port_num as u8)
            })
        }
    }

    /// Returns whether there was an event, after which the adapter is no longer armed.
    pub fn take_event(&self) -> bool {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the first call writes through its pointers, and the second takes the queue it
        // named.
        unsafe {
            let has_event =
                (self.library.get_cq_event)(self.channel.raw(), &mut queue, &mut context) == 0;
            if has_event {
                (self.library.ack_cq_events)(queue, 1);
            }
            has_event
        }
    }
}

impl Registered {
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.region.raw()).rkey }
    }
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        // SAFETY: the pair is alive.
        unsafe { (*self.pair.raw()).qp_num }
    }

    /// The options that this pair offers, unless its adapter or the library has no ECE.
    pub fn ece(&self) -> Option<Ece> {
        let (query, mut ece) = (self.adapter.library.query_ece?, ibv_ece::default());
        // SAFETY: the pair is alive, and the call fills the struct.
        let status = unsafe { query(self.pair.raw(), &mut ece) };
        (status == 0).then_some(Ece { vendor: ece.vendor_id, options: ece.options })
    }

    pub fn connect(&self, route: &Route, options: &Options) -> Result<(), String> {
        if let Some((Ece { vendor, options }, set)) = route.ece.zip(self.adapter.library.set_ece) {
            let mut ece = ibv_ece { vendor_id: vendor, options, comp_mask: 0 };
            // SAFETY: the pair is alive, and the call takes the struct.
            check("ibv_set_ece, which FERRY_IB_ECE_ENABLE=0 skips,", unsafe {
                set(self.pair.raw(), &mut ece)
            })?;
        }
        let [ours, theirs] = route.ends;
        let mut receiving = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTR,
            path_mtu: route.mtu,
            dest_qp_num: route.number,
            max_dest_rd_atomic: 1,
            // 0.16 ms, for when the peer's proxy has yet to post more receives.
            min_rnr_timer: 8,
            ..Default::default()
        };
        let path = &mut receiving.ah_attr;
        (path.dlid, path.sl, path.port_num) = (route.lid, options.service_level, ours.port.number);
        if route.is_global {
            path.is_global = 1;
            path.grh.dgid = ibv_gid { raw: theirs.gid.address.octets() };
            path.grh.sgid_index = ours.gid.index as u8;
            (path.grh.flow_label, path.grh.hop_limit) = (route.flow_label, 255);
            path.grh.traffic_class = options.traffic_class;
        }
        let of_path =
            Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mask = of_path | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        // On RoCE, Linux resolves the next hop in this call. It waits for a second, which is also
        // the time between its requests, so one lost packet fails the call. The queue pair is then
        // unchanged, and the call can be repeated.
        for tries in 1.. {
            match outcome(self.try_to_modify(receiving, mask)) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    if tries > options.retries || Instant::now() > route.ask_until {
                        let noun = if tries == 1 { "try" } else { "tries" };
                        return Err(format!("the address did not answer in {tries} {noun}"));
                    }
                }
                Err(error) => return Err(failed("ibv_modify_qp", error)),
                Ok(()) => break,
            }
        }
        let sending = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTS,
            timeout: options.timeout,
            retry_cnt: options.retries,
            // 7 means no limit, which is safe because the kernels' waits have their own deadline.
            rnr_retry: 7,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let of_retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(sending, of_retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Posts a receive request. Each write with an immediate from the peer uses one up.
    pub fn post_receive(&self, id: u64) -> Result<(), String> {
        let (mut request, mut refused) =
            (ibv_recv_wr { wr_id: id, ..Default::default() }, ptr::null_mut());
        // SAFETY: every provider has this operation, which copies the request.
        check("ibv_post_recv", unsafe {
            (*self.adapter.context.raw()).ops.post_recv.unwrap_unchecked()(
                self.pair.raw(),
                &mut request,
                &mut refused,
            )
        })
    }

    /// Posts a write, whose completion will have this `id`.
    pub fn post_write(&self, id: u64, source: &Registered, write: &Write) -> Result<(), String> {
        // SAFETY: the region is alive.
        let lkey = unsafe { (*source.region.raw()).lkey };
        let mut bytes =
            ibv_sge { addr: source.memory.address() + write.from, length: write.bytes, lkey };
        let mut request = ibv_send_wr {
            wr_id: id,
            sg_list: &mut bytes,
            // Some adapters take a length of 0 for 2 GiB.
            num_sge: (write.bytes > 0).into(),
            opcode: match write.immediate {
                Some(_) => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
                None => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            },
            send_flags: ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = write.immediate.unwrap_or(0).to_be();
        request.wr.rdma.remote_addr = write.remote_address;
        request.wr.rdma.rkey = write.remote_key;
        let mut refused = ptr::null_mut();
        // SAFETY: every provider has this operation, which copies the request. The adapter checks
        // both ranges against their keys.
        check("ibv_post_send", unsafe {
            (*self.adapter.context.raw()).ops.post_send.unwrap_unchecked()(
                self.pair.raw(),
                &mut request,
                &mut refused,
            )
        })
    }

    fn modify(&self, attributes: ibv_qp_attr, mask: Mask) -> Result<(), String> {
        check("ibv_modify_qp", self.try_to_modify(attributes, mask))
    }

    fn try_to_modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> c_int {
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the pair is alive, and the call only reads the attributes.
        unsafe { (self.adapter.library.modify_qp)(self.pair.raw(), &mut attributes, mask) }
    }
}
