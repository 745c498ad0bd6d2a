//! Wraps the memory of torch's tensors as Ferry's [`Tensor`]s.

use ferry::{DType, Device, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::description::{Description, MAX_DIMENSIONS};
use crate::dlpack::Exchange;
use crate::errors::{invalid, raise};

pub type Object<'py> = Bound<'py, PyAny>;

const DTYPES: [(&str, DType); 12] = [
    ("bfloat16", DType::BF16),
    ("float32", DType::F32),
    ("int64", DType::I64),
    ("int32", DType::I32),
    ("float8_e4m3fn", DType::F8E4M3),
    ("float16", DType::F16),
    ("bool", DType::U8),
    ("uint8", DType::U8),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("float64", DType::F64),
    ("float8_e5m2", DType::F8E5M2),
];

/// Reads the tensors of one device.
pub struct Reader {
    pub device: Device,
    gpu: i64,
    exchange: Option<Exchange>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl Reader {
    pub fn new(py: Python<'_>, device: Device, gpu: Option<usize>) -> PyResult<Self> {
        let torch = py.import("torch")?;
        let dtype = |&(name, dtype)| Ok((torch.getattr::<&str>(name)?.unbind(), dtype));
        let dtypes = DTYPES.iter().map(dtype).collect::<PyResult<_>>()?;
        let exchange = Exchange::of(torch.getattr("Tensor")?);
        Ok(Self { device, gpu: gpu.map_or(-1, |gpu| gpu as i64), exchange, dtypes })
    }

    /// Reads a tensor as a matrix. A vector becomes one column. A tensor of more than two
    /// dimensions must be contiguous, and all its dimensions but the last become rows.
    pub fn read(&self, name: &str, tensor: &Object) -> PyResult<Tensor> {
        self.read_as(name, tensor, |sizes, strides| match (sizes, strides) {
            (&[rows], &[stride]) => Some(([rows, 1], [stride, 1])),
            (&[rows, columns], &[down, across]) => Some(([rows, columns], [down, across])),
            ([outer @ .., columns], _) => is_dense(sizes, strides)
                .then(|| ([outer.iter().product(), *columns], [*columns, 1])),
            _ => None,
        })
    }

    pub fn optional(&self, name: &str, tensor: Option<&Object>) -> PyResult<Option<Tensor>> {
        tensor.map(|tensor| self.read(name, tensor)).transpose()
    }

    /// Reads the tensor that one of a plan's tables is copied to. A matrix that is one column
    /// expanded, with a stride of 0, is read as that column.
    pub fn table(&self, name: &str, tensor: &Object) -> PyResult<Tensor> {
        self.read_as(name, tensor, |sizes, strides| match (sizes, strides) {
            (&[rows], &[down]) | (&[rows, _], &[down, 0]) => Some(([rows, 1], [down, 1])),
            (&[rows, columns], &[down, across]) => Some(([rows, columns], [down, across])),
            _ => None,
        })
    }

    /// Reads the output scales of a low-latency dispatch: `[experts, rows, scales]`, in which each
    /// expert's matrix is column-major.
    pub fn packed_scales(&self, name: &str, tensor: &Object) -> PyResult<Tensor> {
        self.read_as(name, tensor, |sizes, strides| {
            let (&[experts, rows, scales], &[each, down, across]) = (sizes, strides) else {
                return None;
            };
            is_dense(&[experts, scales, rows], &[each, across, down])
                .then_some(([experts * scales, rows], [rows, 1]))
        })
    }

    fn read_as(
        &self,
        name: &str,
        tensor: &Object,
        flatten: impl Fn(&[usize], &[usize]) -> Option<([usize; 2], [usize; 2])>,
    ) -> PyResult<Tensor> {
        let quick = self.exchange.as_ref().and_then(|exchange| exchange.describe(tensor));
        let Description { gpu, address, dimensions, sizes, strides, dtype } =
            quick.map_or_else(|| self.describe(name, tensor), Ok)?;
        if gpu != self.gpu {
            let own = if self.gpu < 0 { "cpu".to_owned() } else { format!("cuda:{}", self.gpu) };
            let problem =
                format!("it is on {}, but the group is on {own}", tensor.getattr("device")?);
            return Err(invalid(name, problem));
        }
        let flat = sizes.get(..dimensions).and_then(|sizes| flatten(sizes, &strides[..dimensions]));
        let Some((shape, strides)) = flat else {
            let (shape, strides) = (tensor.getattr("shape")?, tensor.call_method0("stride")?);
            return Err(invalid(
                name,
                format!("{shape} with strides {strides} is no contiguous matrix"),
            ));
        };
        // SAFETY: torch has described its own memory, and the crate's callers keep that valid.
        unsafe { self.device.wrap(address as _, shape, strides, dtype) }.map_err(raise)
    }

    /// The slow way to a description, for what DLPack does not serve.
    fn describe(&self, name: &str, tensor: &Object) -> PyResult<Description> {
        let py = tensor.py();
        let Ok(gpu) = tensor.call_method0(intern!(py, "get_device")) else {
            return Err(invalid(
                name,
                format!("it is a {}, not a tensor", tensor.get_type().name()?),
            ));
        };
        let (sizes, dimensions) = numbers(&tensor.getattr(intern!(py, "shape"))?)?;
        Ok(Description {
            gpu: gpu.extract()?,
            address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            dimensions,
            sizes,
            strides: numbers(&tensor.call_method0(intern!(py, "stride"))?)?.0,
            dtype: self.dtype(name, &tensor.getattr(intern!(py, "dtype"))?)?,
        })
    }

    /// A type that Ferry does not know travels as integers of the same size.
    fn dtype(&self, name: &str, dtype: &Object) -> PyResult<DType> {
        if let Some((_, known)) = self.dtypes.iter().find(|(known, _)| dtype.is(known)) {
            return Ok(*known);
        }
        match dtype.getattr("itemsize")?.extract()? {
            1_usize => Ok(DType::U8),
            2 => Ok(DType::I16),
            4 => Ok(DType::I32),
            8 => Ok(DType::I64),
            _ => Err(invalid(name, format!("its dtype is {dtype}, which is wider than 8 bytes"))),
        }
    }
}

/// The first numbers of a tuple, and its length.
fn numbers(tuple: &Object) -> PyResult<([usize; MAX_DIMENSIONS], usize)> {
    let (tuple, mut numbers) = (tuple.cast::<PyTuple>()?, [0; MAX_DIMENSIONS]);
    for (number, item) in numbers.iter_mut().zip(tuple) {
        *number = item.extract()?;
    }
    Ok((numbers, tuple.len()))
}

fn is_dense(sizes: &[usize], strides: &[usize]) -> bool {
    let mut axes = sizes.iter().zip(strides).rev();
    let step = |inner, (&size, &stride)| (size == 1 || stride == inner).then_some(inner * size);
    sizes.contains(&0) || axes.try_fold(1, step).is_some()
}
