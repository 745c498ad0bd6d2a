//! What the crates of normal and low-latency mode use to check their tensors and launch their
//! kernels.

use ferry_core::abi::{self, Address};
use ferry_core::{DType, Error, Kernel, Result};

use crate::backend::{Build, Grid, Work};
use crate::device::Device;
use crate::graph::Origin;
use crate::tensor::Tensor;
use crate::window::Window;

/// What the ranks of a group have agreed to size their kernels by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// Blocks that a kernel may have. 1 on the CPU.
    pub sms: u32,
    /// Shared memory that a block may have.
    pub shared_bytes: u32,
    /// Bytes of staging that one rank can expect to stay in the cache.
    pub cache_bytes: u32,
    /// How many blocks of a kernel may wait for each other: half of the GPU, so that two such kernels
    /// cannot keep each other's blocks from starting.
    pub resident_sms: u32,
    /// Whether small batches are sent eagerly. Only tests and benchmarks turn that off.
    pub is_eager: bool,
}

impl Budget {
    /// How many buffers of `chunk_bytes` fit in a block's shared memory, beside the state of
    /// `ranks` peers and `other` bytes.
    pub fn buffers(&self, chunk_bytes: u32, ranks: u32, other: u32) -> u32 {
        let fixed = abi::BLOCK_STATE_BYTES + Self::shared_bytes_for(0, 0, ranks) + other;
        self.shared_bytes.saturating_sub(fixed) / (chunk_bytes + abi::BUFFER_STATE_BYTES)
    }

    /// [`Budget::buffers`], or an error if not even one fits.
    pub fn some_buffers(&self, chunk_bytes: u32, ranks: u32, other: u32) -> Result<u32> {
        let buffers = self.buffers(chunk_bytes, ranks, other);
        if buffers > 0 {
            return Ok(buffers);
        }
        let needed = abi::BLOCK_STATE_BYTES + Self::shared_bytes_for(1, chunk_bytes, ranks) + other;
        let problem = format!(
            "with {ranks} ranks and their experts it needs {needed} bytes of shared memory, and \
             the device has {}",
            self.shared_bytes
        );
        Err(Error::invalid("the call", problem))
    }

    /// The largest size, in multiples of 512 bytes, at which that many buffers fit beside `other` bytes.
    pub fn buffer_bytes(&self, buffers: u32, other: u32) -> u32 {
        let fixed = abi::BLOCK_STATE_BYTES + Self::shared_bytes_for(buffers, 0, 0) + other;
        (self.shared_bytes - fixed) / buffers / 512 * 512
    }

    /// The dynamic shared memory of a block with that many buffers.
    pub fn shared_bytes_for(buffers: u32, chunk_bytes: u32, ranks: u32) -> u32 {
        buffers * (chunk_bytes + abi::BUFFER_STATE_BYTES) + ranks * abi::PEER_STATE_BYTES
    }
}

/// A rank's window and budget, which is all that a mode needs to launch kernels.
///
/// [`LaunchContext::launch`] is not marked `unsafe`, so that the modes hold no unsafe code. They
/// are trusted to pass only addresses that come from an [`Operand`] of the shape that the ABI
/// states.
#[derive(Clone, Copy)]
pub struct LaunchContext<'a> {
    /// The rank's window.
    pub window: &'a Window,
    /// The group's budget.
    pub budget: Budget,
}

/// A tensor that is being checked as the argument of a call.
#[derive(Clone, Copy)]
#[must_use]
pub struct Operand<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    device: &'a Device,
}

/// Stands in for the null pointer of an empty tensor, which a kernel would take for "absent".
const NOTHING: Address = 256;

impl<'a> LaunchContext<'a> {
    /// This rank's device.
    pub fn device(&self) -> &'a Device {
        self.window.device()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.window.peers().rank as usize
    }

    /// The number of ranks in the group.
    pub fn ranks(&self) -> usize {
        self.window.peers().ranks as usize
    }

    /// Whether work is being recorded rather than run.
    pub fn is_capturing(&self) -> bool {
        self.device().queue().backend.is_capturing()
    }

    /// Begins to check an argument. `name` is what its errors call it.
    pub fn operand<'b>(&self, name: &'b str, tensor: &'b Tensor) -> Operand<'b>
    where
        'a: 'b,
    {
        Operand { name, tensor, device: self.device() }
    }

    /// The address of a table that Ferry has allocated on this device.
    pub fn table(&self, tensor: &Tensor) -> Address {
        tensor.keep(&mut self.device().queue());
        tensor.as_ptr() as Address
    }

    /// The provenance of tables that are made now.
    pub fn provenance(&self) -> Provenance {
        Provenance {
            window: self.window.identity().serial,
            restarts: self.window.restarts(),
            origin: Origin::of(self.device()),
        }
    }

    /// Queues a kernel.
    pub fn launch(&self, kernel: Kernel, grid: Grid) -> Result<()> {
        let build = Build {
            is_full: self.window.peers().is_masking != 0 || needs_full_build(&kernel),
            uses_nvshmem: self.window.internode().is_some_and(|internode| internode.pes != 0),
        };
        let options = self.window.options().launch;
        let mut queue = self.device().queue();
        queue.keep_window(self.window);
        // SAFETY: the modes are trusted with the addresses, as `LaunchContext` says. The memory of
        // operands and tables is reused only in the queue's order, or else the queue keeps it.
        unsafe { queue.submit(&Work { kernel, grid, build, options }) }
    }
}

/// Where the tables of a layout or plan come from: which group, which membership of it, and which
/// capture. Kernels trust those tables, so the host checks this before each use.
#[derive(Clone, Debug)]
pub struct Provenance {
    window: u64,
    restarts: u64,
    origin: Origin,
}

impl Provenance {
    /// Refuses tables that a kernel launched now could not trust.
    pub fn check(&self, name: &str, context: &LaunchContext) -> Result<()> {
        if self.window != context.window.identity().serial {
            return Err(Error::invalid(name, "it was made by another group"));
        }
        self.check_membership(name, context)?;
        self.origin.check(name, context.device())
    }

    /// Refuses tables from before a recovery.
    pub fn check_membership(&self, name: &str, context: &LaunchContext) -> Result<()> {
        if self.restarts != context.window.restarts() {
            return Err(Error::invalid(name, "it was made before the group recovered"));
        }
        Ok(())
    }

    /// Whether work queued now is in the same capture as the tables, or like them in none.
    pub fn is_current(&self, context: &LaunchContext) -> bool {
        self.origin.is_current(context.device())
    }
}

impl Operand<'_> {
    /// Requires this shape. `why` names its dimensions for the error, as in "[tokens, hidden]".
    pub fn shape(self, rows: usize, columns: usize, why: &str) -> Result<Self> {
        let actual = [self.tensor.rows(), self.tensor.columns()];
        if actual == [rows, columns] {
            return Ok(self);
        }
        Err(self.refuse(format!("its shape is {actual:?}, but {why} is [{rows}, {columns}]")))
    }

    /// Requires one of these types.
    pub fn dtype(self, allowed: &[DType]) -> Result<Self> {
        let actual = self.tensor.dtype();
        if allowed.contains(&actual) {
            return Ok(self);
        }
        let allowed: Vec<String> = allowed.iter().map(DType::to_string).collect();
        Err(self.refuse(format!("its dtype is {actual}, but must be {}", allowed.join(" or "))))
    }

    /// The address of a row-major tensor.
    pub fn address(self) -> Result<Address> {
        self.tensor.check_row_major(self.name)?;
        self.strided_address()
    }

    /// A matrix of scales with any strides.
    pub fn scales(self) -> Result<abi::Scales> {
        let data = self.dtype(&[DType::F32, DType::I32])?.strided_address()?;
        let strides = self.tensor.strides();
        match strides.map(u32::try_from) {
            [Ok(row_stride), Ok(column_stride)] => {
                Ok(abi::Scales { data, row_stride, column_stride, ..abi::zeroed() })
            }
            _ => Err(self.refuse(format!("its strides are {strides:?}, but must be below 2^32"))),
        }
    }

    fn strided_address(self) -> Result<Address> {
        self.tensor.check_device(self.name, self.device)?;
        self.tensor.keep(&mut self.device.queue());
        Ok((self.tensor.as_ptr() as Address).max(NOTHING))
    }

    fn refuse(self, problem: String) -> Error {
        Error::invalid(self.name, problem)
    }
}

/// Whether a call has one of the options that a kernel's lean build lacks.
fn needs_full_build(kernel: &Kernel) -> bool {
    match kernel {
        Kernel::LowLatencyDispatch(args) => {
            args.cast.format >= abi::FORMAT_MXFP8
                || args.output_scales.is_tiled != 0
                || args.payload.words != 0
                || args.arrived != 0
        }
        Kernel::LowLatencyCombine(args) => args.packs != 0 || args.ready.counters != 0,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn tables_that_leave_no_room_for_a_buffer_are_refused() {
        let budget = Budget {
            sms: 1,
            shared_bytes: 101_376,
            cache_bytes: 0,
            resident_sms: 1,
            is_eager: true,
        };
        expect_that!(budget.some_buffers(7168, 1024, 20_000), ok(eq(&2)));
        for other in [30_000, 40_000] {
            let cause = contains_substring("bytes of shared memory, and the device has 101376");
            expect_that!(budget.some_buffers(7168, 1024, other), err(displays_as(cause)));
        }
    }
}
