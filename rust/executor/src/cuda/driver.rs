//! Calling the CUDA driver: its errors, its outputs, and making a context current.

use std::mem::MaybeUninit;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use ferry_core::{Error, Result};

/// Calls a function of the driver, and names it in the error. It must stand in an `unsafe` block.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use cuda;

pub fn check(call: &str, status: CUresult) -> Result<()> {
    let hint = || match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => crate::ulimit::address_space_hint(),
        _ => String::new(),
    };
    status.result().map_err(|error| Error::Device {
        call: call.to_owned(),
        cause: match error.error_string() {
            Ok(words) => format!("{} ({status:?})", words.to_string_lossy()),
            Err(_) => format!("{status:?}"),
        } + &hint(),
    })
}

/// The value that `call` returns through a pointer.
///
/// # Safety
///
/// `call` must have written it if it succeeds.
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// How many GPUs there are. A machine without the driver has none.
pub fn gpu_count() -> Result<usize> {
    // SAFETY: loading the driver's library runs only its own initialisers, and the other calls
    // write through the pointers that they are given.
    unsafe {
        if !sys::is_culib_present() {
            return Ok(0);
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
            status => check("cuInit", status)?,
        }
        Ok(output(|count| cuda!(cuDeviceGetCount(count)))? as usize)
    }
}

pub fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<usize> {
    // SAFETY: the call writes through the pointer that it is given.
    Ok(unsafe { output(|value| cuda!(cuDeviceGetAttribute(value, attribute, device)))? } as usize)
}

/// Proof that a context is current. Dropping it gives the thread its own context back.
///
/// Meanwhile the thread's capture mode is relaxed. In the stricter modes, querying any stream
/// invalidates a graph that the host program is capturing on another.
pub struct Entered(sys::CUstreamCaptureMode, std::marker::PhantomData<*const ()>);

impl Entered {
    pub fn new(context: sys::CUcontext) -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is never released, and the second call swaps through its pointer.
        unsafe {
            cuda!(cuCtxPushCurrent_v2(context))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        Ok(Self(mode, std::marker::PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes what `new` did, on the same thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.0);
            let _ = output(|context| cuda!(cuCtxPopCurrent_v2(context)));
        }
    }
}
