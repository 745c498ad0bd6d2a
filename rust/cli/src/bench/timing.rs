//! How calls and copies are timed. docs/performance.md describes the method.

use std::num::NonZero;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fastrand::Rng;
use ferry::{DType, Device, DeviceKind, Graph, Group, Tensor};

use super::played;
use crate::emulation::Emulation;
use crate::machine::{Hardware, Machine, Rank, in_parallel};
use crate::selection::Memory;

const SAMPLES: usize = 7;

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Calls that are queued back to back.
pub struct Batch {
    graph: Graph,
    calls: usize,
}

impl Batch {
    /// Captures repetitions of `call` in a graph. All ranks call it together. `bytes` is about what
    /// all ranks move in one call, and sets the number of repetitions.
    pub fn capture(
        rank: &mut Rank,
        bytes: usize,
        call: impl FnMut(&mut Group) -> ferry::Result<()>,
    ) -> Result<Self> {
        rank.group.synchronize()?;
        rank.barrier()?;
        let batch = Self::capture_alone(&mut rank.group, bytes, call)?;
        rank.barrier()?;
        Ok(batch)
    }

    /// The same while no other rank makes calls.
    pub fn capture_alone(
        group: &mut Group,
        bytes: usize,
        mut call: impl FnMut(&mut Group) -> ferry::Result<()>,
    ) -> Result<Self> {
        let device = group.device().clone();
        let per_batch: usize = match (device.kind(), group.link()) {
            _ if Emulation::from_env().has_far_data() => 256 << 20,
            (DeviceKind::Cuda, None) => 30 << 30,
            (DeviceKind::Cuda, Some(_)) => 3 << 30,
            _ => 256 << 20,
        };
        let calls = (per_batch / bytes.max(1)).clamp(1, 100);
        let (graph, ()) = device.capture(|| (0..calls).try_for_each(|_| call(group)))?;
        Ok(Self { graph, calls })
    }

    /// Microseconds per call, for each sample.
    pub fn time(&self, group: &Group) -> Result<Vec<f64>> {
        let sample = |_| {
            // An untimed replay brings the ranks into step, and lets the host queue the timed one
            // early.
            self.graph.replay()?;
            let time = group.device().time(|| self.graph.replay())?;
            group.synchronize()?;
            Ok(time.as_secs_f64() * 1e6 / self.calls as f64)
        };
        (0..SAMPLES).map(sample).collect()
    }
}

/// Captures and times a batch on all ranks at once.
pub fn sample(
    rank: &mut Rank,
    bytes: usize,
    call: impl FnMut(&mut Group) -> ferry::Result<()>,
) -> Result<Vec<f64>> {
    if rank.plays_peers {
        return played::sample(rank, bytes, call);
    }
    Batch::capture(rank, bytes, call)?.time(&rank.group)
}

/// Times single calls, which all ranks begin at the same wall-clock time. The first samples come
/// soon after another call. The second come after a pause, in which a GPU's proxy has stopped
/// spinning.
pub fn sample_alone(
    rank: &mut Rank,
    call: impl FnMut(&mut Group) -> ferry::Result<()>,
) -> Result<[Vec<f64>; 2]> {
    let batch = Batch::capture(rank, usize::MAX, call)?;
    let mut sample = |pause: u64| {
        let start =
            rank.bootstrap.all_gather(&(SystemTime::now() + Duration::from_millis(pause)))?[0];
        let left = || start.duration_since(SystemTime::now()).unwrap_or_default();
        thread::sleep(
            left().saturating_sub(Duration::from_millis(2)).min(Duration::from_millis(pause)),
        );
        while (1..4_000_000).contains(&left().as_nanos()) {}
        let time = rank.group.device().time(|| batch.graph.replay())?;
        rank.group.synchronize()?;
        Ok(time.as_secs_f64() * 1e6)
    };
    let soon = (0..SAMPLES).map(|_| sample(10)).collect::<Result<_>>()?;
    Ok([soon, (0..3).map(|_| sample(1100)).collect::<Result<_>>()?])
}

pub fn empty_tensor(
    group: &Group,
    memory: Memory,
    rows: usize,
    columns: usize,
    dtype: DType,
) -> ferry::Result<Tensor> {
    match memory {
        Memory::Lent => group.lend(rows, columns, dtype),
        Memory::Caller => group.device().empty(rows, columns, dtype),
    }
}

/// A tensor of finite random values, whichever floating-point type it has. A played rank's is left as
/// it is, so that it takes no memory on the host.
pub fn random_tensor(
    rank: &Rank,
    memory: Memory,
    rows: usize,
    columns: usize,
    dtype: DType,
) -> Result<Tensor> {
    let mut tensor = empty_tensor(&rank.group, memory, rows, columns, dtype)?;
    randomise(rank.group.device(), &mut tensor, if rank.is_played() { 0 } else { rows })?;
    Ok(tensor)
}

/// Fills the first `rows` of a row-major tensor. The host writes only the first 4 MiB, and the device
/// repeats them, which is far quicker on a GPU.
pub fn randomise(device: &Device, tensor: &mut Tensor, rows: usize) -> Result<()> {
    assert!(rows <= tensor.rows());
    let (columns, dtype) = (tensor.columns(), tensor.dtype());
    let row_bytes = columns * dtype.size();
    let mut filled = (4_usize << 20).div_ceil(row_bytes.max(1)).min(rows);
    let mut bytes = vec![0; filled * row_bytes];
    Rng::with_seed(2).fill(&mut bytes);
    // No Inf or NaN, and no subnormals, which some processors take a hundred cycles over.
    bytes.iter_mut().for_each(|byte| *byte = *byte & 0xbf | 0x20);
    tensor.write_rows(0..filled, &bytes)?;
    while filled < rows {
        let count = filled.min(rows - filled);
        let part = |first: usize| {
            let data = tensor.as_ptr().wrapping_byte_add(first * row_bytes);
            // SAFETY: both parts lie in the tensor and do not overlap. Its memory is not reused
            // before the copy has run, since the device works in order.
            unsafe { device.wrap(data, [count, columns], [columns, 1], dtype) }
        };
        part(filled)?.copy_from(&part(0)?)?;
        filled += count;
    }
    Ok(device.synchronize()?)
}

/// The bytes that each GPU or core copies in [`copy_gbps`].
pub fn copy_bytes(machine: &Machine) -> usize {
    if machine.gpus == 0 { 256 << 20 } else { 1 << 30 }
}

/// The cores that copy on a host with this many ranks.
pub fn copying_cores(ranks: usize) -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(ranks)
}

/// The GB/s, read plus written, when every GPU or core in use copies at once. Under a launcher only
/// this process's GPU or host is measured, and the others are taken to be the same.
pub fn copy_gbps(machine: &Machine, hardware: &Hardware, ranks: usize) -> Result<f64> {
    let bytes = copy_bytes(machine);
    let (units, alike) = match machine.gpus {
        0 => (copying_cores(ranks.div_ceil(hardware.hosts)), hardware.hosts),
        _ if machine.is_launched() => (1, hardware.gpus),
        _ => (hardware.gpus, 1),
    };
    let pairs = in_parallel(0..units, |rank| {
        let device = machine.device(rank)?;
        let (mut from, to) =
            (device.empty(bytes, 1, DType::U8)?, device.empty(bytes, 1, DType::U8)?);
        randomise(&device, &mut from, bytes)?;
        Ok((device, from, to))
    })?;
    let together = Barrier::new(pairs.len());
    let rates = in_parallel(pairs, |(device, from, mut to)| {
        let mut rate = || {
            to.copy_from(&from)?;
            let time = device.time(|| (0..2).try_for_each(|_| to.copy_from(&from)))?;
            Ok(4.0 * bytes as f64 / time.as_secs_f64() / 1e9)
        };
        // A thread takes every sample even after an error, so that it leaves none waiting at the
        // barrier.
        let rates: Vec<Result<f64>> = (0..SAMPLES).map(|_| (together.wait(), rate()).1).collect();
        Ok(median(rates.into_iter().collect::<Result<_>>()?))
    })?;
    Ok(alike as f64 * rates.into_iter().sum::<f64>())
}
