//! Stands in front of the real libfabric, whose path is in `FERRY_TEST_LIBFABRIC`, and makes its
//! software providers as strict as EFA.
//!
//! Writes are held back and passed on in random order, and any may be refused for lack of room. The
//! process aborts on a write that EFA would not take: one with an immediate of over four bytes, without
//! a context, or from memory that its descriptor does not cover.
#![allow(clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]

#[allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::all)]
mod sys {
    include!(env!("FERRY_LIBFABRIC_BINDINGS"));
}

use std::collections::BTreeMap;
use std::env;
use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};

static REAL: LazyLock<libloading::Library> = LazyLock::new(|| unsafe {
    libloading::Library::new(env::var("FERRY_TEST_LIBFABRIC").unwrap()).unwrap()
});

macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            REAL.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name)).unwrap()($($argument),*)
        }
    )*};
}

pass_on! {
    fi_version() -> u32;
    fi_getinfo(version: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const c_void, list: *mut c_void) -> c_int;
    fi_dupinfo(info: *const c_void) -> *mut c_void;
    fi_freeinfo(info: *mut c_void) -> ();
    fi_strerror(error: c_int) -> *const c_char;
}

/// A write that has been taken, and not passed on yet.
struct Held {
    local: sys::iovec,
    remote: sys::fi_rma_iov,
    descriptor: *mut c_void,
    message: sys::fi_msg_rma,
    flags: u64,
}

/// Ferry gives each domain one endpoint and one completion queue, which one thread makes in that order.
#[derive(Default)]
struct Port {
    endpoint: usize,
    held: Vec<Held>,
}

#[derive(Default)]
struct State {
    /// By the address of a replaced table of functions, the provider's own.
    tables: BTreeMap<usize, usize>,
    /// By domain, its queue, and by queue, its port.
    queues: BTreeMap<usize, usize>,
    ports: BTreeMap<usize, Port>,
    /// By the descriptor that Ferry is given, less 1: the provider's own, and the registered range.
    regions: Vec<(*mut c_void, Range<usize>)>,
}

unsafe impl Send for State {}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static REORDERED: AtomicU64 = AtomicU64::new(0);

/// How many writes have overtaken an earlier one.
#[unsafe(no_mangle)]
pub extern "C" fn double_reordered() -> u64 {
    REORDERED.load(Ordering::Relaxed)
}

/// Points `table` at a copy that `change` has changed. Every table begins with its size.
unsafe fn replace<T>(table: &mut *mut T, change: impl FnOnce(&mut T)) {
    let copy = Box::leak(Box::new([0_usize; 64])).as_mut_ptr().cast::<T>();
    copy.cast::<u8>().copy_from(table.cast(), *table.cast::<usize>());
    change(&mut *copy);
    STATE.lock().unwrap().tables.insert(copy as usize, *table as usize);
    *table = copy;
}

unsafe fn original<'a, T>(table: *mut T) -> &'a T {
    &*(STATE.lock().unwrap().tables[&(table as usize)] as *const T)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fi_fabric(
    attributes: *mut c_void,
    fabric: *mut *mut sys::fid_fabric,
    context: *mut c_void,
) -> c_int {
    type Open = unsafe extern "C" fn(*mut c_void, *mut *mut sys::fid_fabric, *mut c_void) -> c_int;
    let status = REAL.get::<Open>("fi_fabric").unwrap()(attributes, fabric, context);
    if status == 0 {
        replace(&mut (**fabric).ops, |table| table.domain = Some(open_domain));
    }
    status
}

unsafe extern "C" fn open_domain(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    domain: *mut *mut sys::fid_domain,
    context: *mut c_void,
) -> c_int {
    let status = original((*fabric).ops).domain.unwrap()(fabric, info, domain, context);
    if status == 0 {
        replace(&mut (**domain).ops, |table| {
            table.cq_open = Some(open_queue);
            table.endpoint = Some(open_endpoint);
        });
        replace(&mut (**domain).mr, |table| table.regattr = Some(register));
    }
    status
}

unsafe extern "C" fn open_queue(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_cq_attr,
    queue: *mut *mut sys::fid_cq,
    context: *mut c_void,
) -> c_int {
    let status = original((*domain).ops).cq_open.unwrap()(domain, attributes, queue, context);
    if status == 0 {
        replace(&mut (**queue).ops, |table| table.read = Some(read));
        STATE.lock().unwrap().queues.insert(domain as usize, *queue as usize);
    }
    status
}

unsafe extern "C" fn open_endpoint(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    endpoint: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    let status = original((*domain).ops).endpoint.unwrap()(domain, info, endpoint, context);
    if status == 0 {
        replace(&mut (**endpoint).rma, |table| table.writemsg = Some(write));
        let state = &mut *STATE.lock().unwrap();
        state.ports.retain(|_, port| port.endpoint != *endpoint as usize);
        state.ports.insert(
            state.queues[&(domain as usize)],
            Port { endpoint: *endpoint as usize, held: Vec::new() },
        );
    }
    status
}

/// Gives Ferry a region of its own making, so that it has a descriptor whatever the provider needs.
unsafe extern "C" fn register(
    domain: *mut sys::fid,
    attributes: *const sys::fi_mr_attr,
    flags: u64,
    region: *mut *mut sys::fid_mr,
) -> c_int {
    unsafe extern "C" fn close(wrapper: *mut sys::fid) -> c_int {
        let inner = (*wrapper).context.cast::<sys::fid>();
        (*(*inner).ops).close.unwrap()(inner)
    }
    let table = (*domain.cast::<sys::fid_domain>()).mr;
    let status = original(table).regattr.unwrap()(domain, attributes, flags, region);
    if status == 0 {
        let (range, regions) =
            (*(*attributes).__bindgen_anon_1.mr_iov, &mut STATE.lock().unwrap().regions);
        regions.push((
            (**region).mem_desc,
            range.iov_base as usize..range.iov_base as usize + range.iov_len,
        ));
        let ops = Box::leak(Box::new(sys::fi_ops { close: Some(close), ..Default::default() }));
        let fid = sys::fid { context: (*region).cast(), ops, ..(**region).fid };
        *region = Box::leak(Box::new(sys::fid_mr {
            fid,
            mem_desc: regions.len() as _,
            key: (**region).key,
        }));
    }
    status
}

unsafe extern "C" fn write(
    endpoint: *mut sys::fid_ep,
    message: *const sys::fi_msg_rma,
    flags: u64,
) -> isize {
    let (state, message) = (&mut *STATE.lock().unwrap(), *message);
    assert!(message.data >> 32 == 0 && !message.context.is_null() && message.iov_count == 1);
    let (local, remote) = (*message.msg_iov, *message.rma_iov);
    let (descriptor, range) = state.regions[*message.desc as usize - 1].clone();
    let start = local.iov_base as usize;
    assert!(local.iov_len > 0 && range.start <= start && start + local.iov_len <= range.end);
    if fastrand::u8(..8) == 0 {
        return -(sys::FI_EAGAIN as isize);
    }
    let port = state.ports.values_mut().find(|port| port.endpoint == endpoint as usize).unwrap();
    port.held.push(Held { local, remote, descriptor, message, flags });
    0
}

/// Passes some of the held writes on first.
unsafe extern "C" fn read(queue: *mut sys::fid_cq, entries: *mut c_void, count: usize) -> isize {
    let take =
        |port: &mut Port| (port.endpoint as *mut sys::fid_ep, std::mem::take(&mut port.held));
    let (endpoint, mut held) =
        STATE.lock().unwrap().ports.get_mut(&(queue as usize)).map(take).unwrap();
    for _ in 0..fastrand::usize(..=held.len()) {
        let index = fastrand::usize(..held.len());
        let Held { local, remote, descriptor, message, flags } = &mut held[index];
        let message =
            sys::fi_msg_rma { msg_iov: local, desc: descriptor, rma_iov: remote, ..*message };
        // A write that the provider refuses for good stays held, as if its peer were silent.
        if original((*endpoint).rma).writemsg.unwrap()(endpoint, &message, *flags) == 0 {
            held.remove(index);
            REORDERED.fetch_add((index > 0).into(), Ordering::Relaxed);
        }
    }
    STATE.lock().unwrap().ports.get_mut(&(queue as usize)).unwrap().held = held;
    original((*queue).ops).read.unwrap()(queue, entries, count)
}
