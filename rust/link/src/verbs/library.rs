//! libibverbs, opened at run time. ibverbs-sys supplies only the types.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::LazyLock;

use ibverbs_sys::{
    ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_ece, ibv_mr, ibv_pd,
    ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_init_attr,
};

use crate::loader::loader_cause;

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($optional:ident($($optional_argument:ty),*) -> $optional_result:ty;)* }
    ) => {
        /// The functions of libibverbs, each under its name without `ibv_`.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> $optional_result>,)*
            _code: libloading::Library,
        }

        impl Library {
            fn open() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers are its own, and the types are those of
                // `infiniband/verbs.h`.
                unsafe {
                    let code = libloading::Library::new("libibverbs.so.1")?;
                    Ok(Self {
                        $($name: *code.get(concat!("ibv_", stringify!($name)))?,)*
                        $($optional: code.get(concat!("ibv_", stringify!($optional))).ok().map(|symbol| *symbol),)*
                        _code: code,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        fork_init() -> c_int;
        get_device_list(*mut c_int) -> *mut *mut ibv_device;
        free_device_list(*mut *mut ibv_device);
        get_device_name(*mut ibv_device) -> *const c_char;
        open_device(*mut ibv_device) -> *mut ibv_context;
        close_device(*mut ibv_context) -> c_int;
        query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        dealloc_pd(*mut ibv_pd) -> c_int;
        reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        dereg_mr(*mut ibv_mr) -> c_int;
        create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        destroy_cq(*mut ibv_cq) -> c_int;
        get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ack_cq_events(*mut ibv_cq, c_uint);
        get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ack_async_event(*mut ibv_async_event);
        create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        destroy_qp(*mut ibv_qp) -> c_int;
    }
    optional {
        query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    }
}

/// Before Linux 5.12, a fork can leave an adapter writing to pages that are no longer the parent's,
/// and data loaders fork. This must come before any memory is registered. On a later Linux it does
/// nothing.
fn allow_forks(library: &Library) {
    // SAFETY: the call takes nothing.
    let status = unsafe { (library.fork_init)() };
    if status != 0 {
        let cause = io::Error::from_raw_os_error(status);
        tracing::warn!(
            "a fork may corrupt RDMA transfers, since ibv_fork_init failed ({cause}); start the \
             process with RDMAV_FORK_SAFE=1"
        );
    }
}

/// Loads the library on first use. It is never closed.
pub fn library() -> Result<&'static Library, String> {
    static LIBRARY: LazyLock<Result<Library, libloading::Error>> =
        LazyLock::new(|| Library::open().inspect(allow_forks));
    LIBRARY.as_ref().map_err(|error| {
        let cause = loader_cause(error);
        format!("libibverbs.so.1, of rdma-core, cannot be loaded ({cause})")
    })
}
