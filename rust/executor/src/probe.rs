//! Tests whether a device can use the memory of another. The driver has no query for that if the other
//! GPU is not visible to this process, and with PCIe ACS or an IOMMU a mapping may succeed and carry
//! nothing. So kernels write and read through it.
//!
//! A probe has a word for each rank, to which that rank writes its stamp. One more word receives what
//! the probe's owner reads from a peer.

use std::os::fd::BorrowedFd;

use ferry_core::abi::{Address, MAX_RANKS};
use ferry_core::{Error, Result};

use crate::backend::{Location, PAGE_BYTES, Pages, Region, Work};
use crate::device::Device;
use crate::fabric::Shareable;
use crate::reservation::Reservation;

const READ_BACK: usize = MAX_RANKS as usize;
type Words = [u32; READ_BACK + 1];

/// It is never all zeros or all ones, which is what a failed read over PCIe gives.
fn stamp(rank: usize) -> u32 {
    0x5a5a_0000 + rank as u32
}

fn word(probe: &Reservation, index: usize) -> Address {
    probe.address() + (index * size_of::<u32>()) as u64
}

/// A small allocation that peers try to map.
pub struct Probe {
    device: Device,
    rank: usize,
    own: Reservation,
    pages: Box<dyn Pages>,
}

impl Probe {
    /// Allocates the probe of `rank` on `device`, for the peers of its host or of its whole domain.
    pub fn new(device: &Device, rank: usize, is_on_fabric: bool) -> Result<Self> {
        let location = if is_on_fabric { Location::Fabric } else { Location::Device };
        let pages = device.virtual_memory().allocate(PAGE_BYTES, location)?;
        let own = Reservation::holding(device.virtual_memory(), &*pages)?;
        let mut words: Words = [0; _];
        words[rank] = stamp(rank);
        // SAFETY: both ranges hold the words.
        unsafe {
            device.queue().backend.transfer(
                own.address(),
                words.as_ptr() as Address,
                size_of::<Words>(),
            )?
        };
        Ok(Self { device: device.clone(), rank, own, pages })
    }

    /// What peers pass to [`Probe::reach`].
    pub fn export(&self) -> Result<Shareable> {
        self.pages.export()
    }

    /// Maps the probe of `peer`, reads its stamp, and writes this rank's.
    pub fn reach(&self, peer: usize, from: Shareable<BorrowedFd<'_>>) -> Result<()> {
        let memory = self.device.virtual_memory();
        let theirs = Reservation::holding(memory.clone(), &*memory.import(from, PAGE_BYTES)?)?;
        let copies = [
            (word(&theirs, self.rank), word(&self.own, self.rank)),
            (word(&self.own, READ_BACK), word(&theirs, peer)),
        ];
        // SAFETY: the words are mapped until `read` has waited for the device.
        let copy = |(to, from)| unsafe {
            self.device.queue().submit(&Work::copy(to, from, size_of::<u32>()))
        };
        let copied = copies.into_iter().try_for_each(copy);
        if copied.and(self.read())?[READ_BACK] != stamp(peer) {
            let cause = "it maps, but a read through it gives other bytes".to_owned();
            return Err(Error::Device { call: "trying a peer's memory".to_owned(), cause });
        }
        Ok(())
    }

    /// The peers whose stamps have arrived. Those must have returned from [`Probe::reach`].
    pub fn reached_by(&self) -> Result<Vec<usize>> {
        let words = self.read()?;
        Ok((0..READ_BACK).filter(|&peer| peer != self.rank && words[peer] == stamp(peer)).collect())
    }

    fn read(&self) -> Result<Words> {
        let mut words: Words = [0; _];
        // SAFETY: both ranges hold the words.
        unsafe {
            self.device.queue().backend.transfer(
                words.as_mut_ptr() as Address,
                self.own.address(),
                size_of::<Words>(),
            )?
        };
        Ok(words)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_mapping_counts_only_if_bytes_cross_it() -> googletest::Result<()> {
        let probes = [0, 1, 2].map(|rank| Probe::new(&Device::cpu(), rank, false).unwrap());
        probes[0].reach(1, probes[1].export()?.borrow())?;
        expect_eq!(probes[1].reached_by()?, [0]);
        // Memory that is not the peer's stands for a mapping that leads nowhere.
        let nowhere =
            Device::cpu().virtual_memory().allocate(PAGE_BYTES, Location::Device)?.export()?;
        let error = probes[0].reach(2, nowhere.borrow()).map_err(|error| error.to_string());
        expect_that!(error, err(contains_substring("a read through it gives other bytes")));
        expect_that!(probes[2].reached_by()?, is_empty());
        Ok(())
    }
}
