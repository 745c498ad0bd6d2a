//! DLPack's C exchange API, version 1, which describes a tensor without running any Python. torch
//! has it from 2.10.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use ferry::DType;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::tensors::{Description, Object};

/// Its kind, its bits and its lanes.
#[repr(C)]
struct DlType(u8, u8, u16);

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    dtype: DlType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut PyObject, *mut DlTensor) -> c_int;

#[repr(C)]
struct Table {
    version: [u32; 2],
    _others: [usize; 4],
    describe: Option<Describe>,
}

const CPU: i32 = 1;
const CUDA: i32 = 2;

pub struct Exchange {
    class: Py<PyAny>,
    describe: Describe,
}

impl Exchange {
    pub fn of(class: Object) -> Option<Self> {
        let capsule =
            class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table =
            capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<Table>().as_ptr();
        // SAFETY: a capsule of that name holds a static table, and every version begins alike.
        let describe = unsafe { ((*table).version[0] == 1).then(|| (*table).describe)?? };
        Some(Self { class: class.unbind(), describe })
    }

    /// `None` for anything but a plain tensor of a common type, on the CPU or a GPU.
    pub fn describe(&self, tensor: &Object) -> Option<Description> {
        let mut view = MaybeUninit::uninit();
        if !tensor.get_type().is(&self.class) {
            return None;
        }
        // SAFETY: the object is of the table's class, and the GIL is held.
        if unsafe { (self.describe)(tensor.as_ptr(), view.as_mut_ptr()) } != 0 {
            PyErr::take(tensor.py());
            return None;
        }
        // SAFETY: the call has filled it.
        let view: DlTensor = unsafe { view.assume_init() };
        let dimensions =
            usize::try_from(view.dimensions).ok().filter(|count| (1..=4).contains(count))?;
        let numbers = |first: *const i64| {
            // SAFETY: it has one for each dimension, until Python runs again.
            let numbers =
                (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, dimensions) })?;
            Some(std::array::from_fn(|axis| numbers.get(axis).map_or(0, |&number| number as usize)))
        };
        Some(Description {
            gpu: match view.device {
                [CPU, _] => -1,
                [CUDA, gpu] => gpu.into(),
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
            dtype: match view.dtype {
                DlType(0, 32, 1) => DType::I32,
                DlType(0, 64, 1) => DType::I64,
                DlType(1 | 6, 8, 1) => DType::U8,
                DlType(2, 16, 1) => DType::F16,
                DlType(2, 32, 1) => DType::F32,
                DlType(4, 16, 1) => DType::BF16,
                DlType(10, 8, 1) => DType::F8E4M3,
                _ => return None,
            },
        })
    }
}
