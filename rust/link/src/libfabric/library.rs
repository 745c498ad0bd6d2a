//! libfabric, opened at run time, and the list of what it offers. Its other calls go through the
//! tables of functions that its objects point to.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Arc, LazyLock};

use super::sys;
use crate::loader::loader_cause;

/// The oldest version with which a provider can be kept from calling CUDA, and that of the headers.
const OLDEST: u32 = 1 << 16 | 18;
const NEWEST: u32 = sys::FI_MAJOR_VERSION << 16 | sys::FI_MINOR_VERSION;
/// The first that registers a dma-buf.
pub const WITH_DMA_BUF: u32 = 1 << 16 | 20;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const sys::fi_info,
    *mut *mut sys::fi_info,
) -> c_int;
type OpenFabric =
    unsafe extern "C" fn(*mut sys::fi_fabric_attr, *mut *mut sys::fid_fabric, *mut c_void) -> c_int;

pub struct Library {
    /// The version of the API that Ferry asks for.
    pub version: u32,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const sys::fi_info) -> *mut sys::fi_info,
    freeinfo: unsafe extern "C" fn(*mut sys::fi_info),
    pub fabric: OpenFabric,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    _code: libloading::Library,
}

/// Loads the library on first use. It is never closed.
pub fn library() -> Result<&'static Library, String> {
    static LIBRARY: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(Library::open);
    let library = LIBRARY.as_ref().map_err(|error| {
        format!(
            "libfabric.so.1 cannot be loaded ({}); on AWS, put the EFA installer's \
             /opt/amazon/efa/lib on the loader's path",
            loader_cause(error)
        )
    })?;
    match library.version {
        ..OLDEST => {
            Err(format!("it has libfabric 1.{}, and Ferry needs 1.18", library.version & 0xffff))
        }
        _ => Ok(library),
    }
}

/// A list from `fi_getinfo` or `fi_dupinfo`.
struct List(NonNull<sys::fi_info>, &'static Library);

// SAFETY: the list is plain data, which nothing changes once it is shared.
unsafe impl Send for List {}
// SAFETY: as for `Send`.
unsafe impl Sync for List {}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is this value's own.
        unsafe { (self.1.freeinfo)(self.0.as_ptr()) }
    }
}

/// One domain of one provider, with the kind of endpoint that the link needs.
#[derive(Clone)]
pub struct Offer {
    list: Arc<List>,
    index: usize,
    pub provider: String,
    pub fabric: String,
    pub domain: String,
}

impl Offer {
    pub fn library(&self) -> &'static Library {
        self.list.1
    }

    /// It is valid for as long as the offer lives.
    pub fn raw(&self) -> *mut sys::fi_info {
        // SAFETY: the list has that many entries.
        (0..self.index).fold(self.list.0.as_ptr(), |info, _| unsafe { (*info).next })
    }

    /// Whether the provider takes the memory of a GPU.
    pub fn takes_gpu_memory(&self) -> bool {
        // SAFETY: see `raw`.
        unsafe { (*self.raw()).caps & sys::FI_HMEM != 0 }
    }

    pub fn is_ipv6(&self) -> bool {
        // SAFETY: see `raw`.
        unsafe { (*self.raw()).addr_format == sys::FI_SOCKADDR_IN6 }
    }
}

/// # Safety
///
/// `text` must be null, or end with a zero.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

impl Library {
    fn open() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers are its own, and the types are those of `fabric.h`.
        unsafe {
            let code = libloading::Library::new("libfabric.so.1")?;
            Ok(Self {
                version: code.get::<extern "C" fn() -> u32>("fi_version")?().min(NEWEST),
                getinfo: *code.get("fi_getinfo")?,
                dupinfo: *code.get("fi_dupinfo")?,
                freeinfo: *code.get("fi_freeinfo")?,
                fabric: *code.get("fi_fabric")?,
                strerror: *code.get("fi_strerror")?,
                _code: code,
            })
        }
    }

    /// The words for an error number of either sign.
    pub fn describe(&self, error: c_int) -> String {
        // SAFETY: the call returns a static string for any number.
        unsafe { string((self.strerror)(error.abs())) }
    }

    pub fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        if status == 0 { Ok(()) } else { Err(format!("{call} failed: {}", self.describe(status))) }
    }

    /// The offers of reliable, unconnected endpoints whose RDMA writes carry an immediate, the
    /// library's favourite first. `FI_PROVIDER` narrows them. Ferry asks for no order, and accepts all
    /// that EFA demands of its callers.
    pub fn offers(&'static self, for_gpu_memory: bool) -> Result<Vec<Offer>, String> {
        // SAFETY: a copy of nothing is a new entry with all its parts, zeroed. `fi_getinfo` writes a
        // list through its last pointer if it succeeds.
        unsafe {
            let hints =
                List(NonNull::new((self.dupinfo)(ptr::null())).ok_or("fi_dupinfo failed")?, self);
            let wanted = &mut *hints.0.as_ptr();
            let gpu = if for_gpu_memory { sys::FI_HMEM } else { 0 };
            wanted.caps = u64::from(sys::FI_RMA | sys::FI_WRITE | sys::FI_REMOTE_WRITE) | gpu;
            wanted.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*wanted.ep_attr).type_ = sys::FI_EP_RDM;
            (*wanted.tx_attr).op_flags = sys::FI_DELIVERY_COMPLETE.into();
            let domain = &mut *wanted.domain_attr;
            (domain.threading, domain.cq_data_size) = (sys::FI_THREAD_DOMAIN, 4);
            domain.mr_mode = (sys::FI_MR_LOCAL
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_PROV_KEY
                | sys::FI_MR_ENDPOINT
                | sys::FI_MR_HMEM) as c_int;
            let mut first = ptr::null_mut();
            let status =
                (self.getinfo)(self.version, ptr::null(), ptr::null(), 0, wanted, &mut first);
            self.check("no provider that FI_PROVIDER admits has RDMA writes: fi_getinfo", status)?;

            let list = Arc::new(List(NonNull::new(first).ok_or("fi_getinfo gave nothing")?, self));
            let infos = std::iter::successors(first.as_ref(), |info| info.next.as_ref());
            let offer = |(index, info): (usize, &sys::fi_info)| Offer {
                list: list.clone(),
                index,
                provider: string((*info.fabric_attr).prov_name),
                fabric: string((*info.fabric_attr).name),
                domain: string((*info.domain_attr).name),
            };
            Ok(infos.enumerate().map(offer).collect())
        }
    }
}
