//! Reads a tensor's description through DLPack's C exchange API, which runs no Python and so is
//! much faster than calling the tensor's methods. torch has that API from version 2.10.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use ferry::DType;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::description::{Description, MAX_DIMENSIONS};

/// Generated from `dlpack.h`.
#[allow(dead_code, non_upper_case_globals, non_snake_case, clippy::all)]
mod sys {
    include!(env!("FERRY_DLPACK"));
}

/// The function with which a class of tensors describes its instances.
pub struct Exchange {
    class: Py<PyAny>,
    describe: unsafe extern "C" fn(*mut c_void, *mut sys::DLTensor) -> c_int,
}

impl Exchange {
    /// `None` if `class` lacks the API, or has another major version of it.
    pub fn of(class: Bound<'_, PyAny>) -> Option<Self> {
        let capsule =
            class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: a capsule of that name holds a static table, and every version begins with a
        // header.
        let header = unsafe { table.cast::<sys::DLPackExchangeAPIHeader>().as_ref() };
        if header.version.major != sys::DLPACK_MAJOR_VERSION {
            return None;
        }
        // SAFETY: the table has this layout in this major version.
        let table = unsafe { table.cast::<sys::DLPackExchangeAPI>().as_ref() };
        Some(Self { class: class.unbind(), describe: table.dltensor_from_py_object_no_sync? })
    }

    /// `None` unless `tensor` is of exactly that class, has a common type, and is on the CPU or a
    /// GPU.
    pub fn describe(&self, tensor: &Bound<'_, PyAny>) -> Option<Description> {
        let mut view = MaybeUninit::uninit();
        if !tensor.get_type().is(&self.class) {
            return None;
        }
        // SAFETY: the object is of the table's class, and the GIL is held.
        if unsafe { (self.describe)(tensor.as_ptr().cast(), view.as_mut_ptr()) } != 0 {
            PyErr::take(tensor.py());
            return None;
        }
        // SAFETY: the call has succeeded, and so has filled it.
        let view = unsafe { view.assume_init() };
        let dimensions =
            usize::try_from(view.ndim).ok().filter(|count| (1..=MAX_DIMENSIONS).contains(count))?;
        let numbers = |first: *const i64| {
            // SAFETY: the array has a number for each dimension, and is valid until Python runs
            // again.
            let numbers =
                (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, dimensions) })?;
            Some(std::array::from_fn(|axis| numbers.get(axis).map_or(0, |&number| number as usize)))
        };
        Some(Description {
            gpu: match view.device.device_type {
                sys::kDLCPU => -1,
                sys::kDLCUDA => view.device.device_id.into(),
                _ => return None,
            },
            address: if view.data.is_null() {
                0
            } else {
                view.data as usize + view.byte_offset as usize
            },
            dimensions,
            sizes: numbers(view.shape)?,
            strides: numbers(view.strides)?,
            dtype: dtype(view.dtype)?,
        })
    }
}

fn dtype(sys::DLDataType { code, bits, lanes }: sys::DLDataType) -> Option<DType> {
    match (code.into(), bits, lanes) {
        (sys::kDLInt, 32, 1) => Some(DType::I32),
        (sys::kDLInt, 64, 1) => Some(DType::I64),
        (sys::kDLUInt | sys::kDLBool, 8, 1) => Some(DType::U8),
        (sys::kDLFloat, 16, 1) => Some(DType::F16),
        (sys::kDLFloat, 32, 1) => Some(DType::F32),
        (sys::kDLBfloat, 16, 1) => Some(DType::BF16),
        (sys::kDLFloat8_e4m3fn, 8, 1) => Some(DType::F8E4M3),
        _ => None,
    }
}
