//! Access to the addresses in a kernel's arguments. Every dereference in the crate is here.

use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, RawFd};
use std::slice;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;
use ferry_core::abi::Address;

/// Proof that the caller of [`crate::run`] has promised that the kernel's addresses are valid.
///
/// Code that has one may access what the kernel's arguments describe, but only while the protocol
/// lets this rank: after the signal that publishes or frees that memory, and before the one that
/// hands it on. It must not use a slice any longer than that.
#[derive(Clone, Copy)]
pub struct Memory(());

impl Memory {
    /// # Safety
    ///
    /// The value must be used only as the type describes.
    pub unsafe fn trust() -> Self {
        Self(())
    }

    pub fn read<'a, T: Pod>(self, address: Address, count: usize) -> &'a [T] {
        if count == 0 {
            return &[];
        }
        // SAFETY: see the type. Nobody writes memory while the protocol lets this rank read it.
        unsafe { slice::from_raw_parts(address as *const T, count) }
    }

    pub fn write<'a, T: Pod>(self, address: Address, count: usize) -> &'a mut [T] {
        if count == 0 {
            return &mut [];
        }
        // SAFETY: see the type. Nobody else touches memory while the protocol lets this rank write.
        unsafe { slice::from_raw_parts_mut(address as *mut T, count) }
    }

    /// Entry `index` of a table that no one is writing.
    pub fn entry<T: Pod>(self, table: Address, index: usize) -> T {
        self.place(table + (index * size_of::<T>()) as Address).get()
    }

    /// Adds one to an eventfd.
    pub fn ring(self, doorbell: RawFd) {
        // SAFETY: see the type. A file descriptor in the arguments stays open, like their memory.
        let doorbell = unsafe { BorrowedFd::borrow_raw(doorbell) };
        // This fails only if the counter is full, and then it is readable anyway.
        let _ = rustix::io::write(doorbell, &1_u64.to_ne_bytes());
    }

    pub fn place<T: Pod>(self, address: Address) -> Place<T> {
        Place { memory: self, address, kind: PhantomData }
    }
}

/// The typed address of a value in a window or the status block. It is not a reference, since other
/// ranks may be writing parts of the value.
#[derive(Clone, Copy)]
pub struct Place<T> {
    memory: Memory,
    address: Address,
    kind: PhantomData<T>,
}

impl<T: Pod> Place<T> {
    pub fn get(self) -> T {
        self.memory.read(self.address, 1)[0]
    }

    pub fn set(self, value: T) {
        self.memory.write(self.address, 1)[0] = value;
    }

    /// For [`field`]. `_select` only names the field's type.
    pub fn field_at<F: Pod>(self, offset: usize, _select: fn(&T) -> &F) -> Place<F> {
        self.memory.place(self.address + offset as Address)
    }
}

impl<T: Pod, const N: usize> Place<[T; N]> {
    pub fn at(self, index: usize) -> Place<T> {
        assert!(index < N);
        self.memory.place(self.address + (index * size_of::<T>()) as Address)
    }

    pub fn first<'a>(self, count: usize) -> &'a [T] {
        self.memory.read(self.address, count.min(N))
    }

    pub fn first_mut<'a>(self, count: usize) -> &'a mut [T] {
        self.memory.write(self.address, count.min(N))
    }
}

impl Place<u32> {
    pub fn atomic<'a>(self) -> &'a AtomicU32 {
        // SAFETY: see `Memory`. The word is aligned, and concurrent accesses to it are atomic.
        unsafe { AtomicU32::from_ptr(self.address as *mut u32) }
    }
}

impl Place<u64> {
    /// For a count that only this rank touches. Returns the new value.
    pub fn add(self, amount: usize) -> u64 {
        self.set(self.get().wrapping_add(amount as u64));
        self.get()
    }

    pub fn atomic<'a>(self) -> &'a AtomicU64 {
        // SAFETY: as above.
        unsafe { AtomicU64::from_ptr(self.address as *mut u64) }
    }
}

/// `field!(place, Struct.a.b)` is the place of a field.
macro_rules! field {
    ($place:expr, $kind:ident . $($name:ident).+) => {
        $place.field_at(
            std::mem::offset_of!(ferry_core::abi::$kind, $($name).+),
            |value: &ferry_core::abi::$kind| &value.$($name).+,
        )
    };
}
pub(crate) use field;

/// A dense matrix.
#[derive(Clone, Copy)]
pub struct Rows {
    pub memory: Memory,
    pub address: Address,
    pub row_bytes: usize,
}

impl Rows {
    pub fn new(memory: Memory, address: Address, row_bytes: u32) -> Self {
        Self { memory, address, row_bytes: row_bytes as usize }
    }

    pub fn address_of(self, row: usize) -> Address {
        self.address + (row * self.row_bytes) as Address
    }

    pub fn row<'a>(self, row: usize) -> &'a [u8] {
        self.memory.read(self.address_of(row), self.row_bytes)
    }

    pub fn row_mut<'a>(self, row: usize) -> &'a mut [u8] {
        self.memory.write(self.address_of(row), self.row_bytes)
    }
}
