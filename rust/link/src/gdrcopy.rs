//! GDRCopy, which lets the host store to GPU memory. It is opened at run time, and declared here
//! from its documented API.

use std::ffi::{c_int, c_ulong, c_void};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::{io, ptr};

use ferry_core::abi::Address;

use crate::loader::loader_cause;

pub const NAME: &str = "libgdrapi.so.2";
/// Every release with this major version has the calls in [`Library`].
const MAJOR_VERSION: c_int = 2;
/// The GPU's page size. A mapping must begin on a page, and GDRCopy pins whole pages.
const PAGE_BYTES: usize = 64 << 10;

type Session = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
struct Pin(c_ulong);

/// GDRCopy's functions, each under its name without `gdr_`. The library is never closed.
#[derive(Clone, Copy)]
pub struct Library {
    open: unsafe extern "C" fn() -> Session,
    close: unsafe extern "C" fn(Session) -> c_int,
    pin_buffer: unsafe extern "C" fn(Session, c_ulong, usize, u64, u32, *mut Pin) -> c_int,
    unpin_buffer: unsafe extern "C" fn(Session, Pin) -> c_int,
    map: unsafe extern "C" fn(Session, Pin, *mut *mut c_void, usize) -> c_int,
    unmap: unsafe extern "C" fn(Session, Pin, *mut c_void, usize) -> c_int,
    copy_to_mapping: unsafe extern "C" fn(Pin, *mut c_void, *const c_void, usize) -> c_int,
}

impl Library {
    /// Loads the library. Returns `None` if it is not installed, and an error if it is the wrong
    /// one.
    pub fn open(name: &str) -> Result<Option<Self>, String> {
        let lacking = |error| format!("{name} is not GDRCopy's library ({})", loader_cause(&error));
        // SAFETY: the library's initialisers are its own, and the types are those of `gdrapi.h` in
        // the version that is checked first.
        unsafe {
            let Ok(code) = libloading::Library::new(name).map(ManuallyDrop::new) else {
                return Ok(None);
            };
            let (mut major, mut minor) = (0, 0);
            let version =
                code.get::<unsafe extern "C" fn(*mut c_int, *mut c_int)>("gdr_runtime_get_version");
            version.map_err(lacking)?(&mut major, &mut minor);
            if major != MAJOR_VERSION {
                return Err(format!(
                    "{name} is version {major}.{minor}, and Ferry knows {MAJOR_VERSION}.x"
                ));
            }
            Ok(Some(Self {
                open: *code.get("gdr_open").map_err(lacking)?,
                close: *code.get("gdr_close").map_err(lacking)?,
                pin_buffer: *code.get("gdr_pin_buffer").map_err(lacking)?,
                unpin_buffer: *code.get("gdr_unpin_buffer").map_err(lacking)?,
                map: *code.get("gdr_map").map_err(lacking)?,
                unmap: *code.get("gdr_unmap").map_err(lacking)?,
                copy_to_mapping: *code.get("gdr_copy_to_mapping").map_err(lacking)?,
            }))
        }
    }

    /// Opens `/dev/gdrdrv`. Returns `None` if the driver is missing, is closed to this user, or has
    /// a version that the library refuses.
    pub fn connect(self) -> Option<Mapping> {
        // SAFETY: the call takes nothing.
        let session = unsafe { (self.open)() };
        (!session.is_null()).then(|| Mapping {
            library: self,
            session,
            pin: None,
            host: ptr::null_mut(),
            pages: 0..0,
        })
    }
}

/// A connection to the driver, and once `map` has succeeded, GPU memory that the host can store to.
pub struct Mapping {
    library: Library,
    session: Session,
    pin: Option<Pin>,
    host: *mut c_void,
    pages: Range<Address>,
}

// SAFETY: only `store` takes a shared reference, and GDRCopy's copy changes no state of its own.
unsafe impl Send for Mapping {}
// SAFETY: for the same reason as `Send`.
unsafe impl Sync for Mapping {}

fn check(call: &str, status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(format!("{call} failed: {}", io::Error::from_raw_os_error(status))),
    }
}

impl Mapping {
    /// The size of an allocation that has whole pages for `bytes`, wherever it begins.
    pub fn room_for(bytes: usize) -> usize {
        bytes.next_multiple_of(PAGE_BYTES) + PAGE_BYTES
    }

    /// Maps `bytes`, from the first page that begins in the allocation at `start`.
    ///
    /// # Safety
    ///
    /// The allocation must have the size that `room_for` gives, and must outlive the result.
    pub unsafe fn map(mut self, start: Address, bytes: usize) -> Result<Self, String> {
        let (start, bytes) =
            (start.next_multiple_of(PAGE_BYTES as u64), bytes.next_multiple_of(PAGE_BYTES));
        let (mut pin, mut host) = (Pin(0), ptr::null_mut());
        self.pages = start..start + bytes as u64;
        // SAFETY: the pages are the caller's, and each call writes through its pointer.
        unsafe {
            check(
                "gdr_pin_buffer",
                (self.library.pin_buffer)(self.session, start, bytes, 0, 0, &mut pin),
            )?;
            self.pin = Some(pin);
            check("gdr_map", (self.library.map)(self.session, pin, &mut host, bytes))?;
        }
        self.host = host;
        Ok(self)
    }

    /// The mapping's address on the GPU.
    pub fn address(&self) -> Address {
        self.pages.start
    }

    /// Stores words from `index` on, after all earlier stores of this thread. One word is not torn.
    pub fn store(&self, index: usize, words: &[u64]) -> Result<(), String> {
        assert!(self.pages.start + 8 * (index + words.len()) as u64 <= self.pages.end);
        let pin = self.pin.expect("it has pages, so it is mapped");
        // SAFETY: the range is in the mapping. Every such processor has its fence, without which a
        // store to write-combined memory could overtake the bytes that it announces.
        let status = unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_sfence();
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("dsb st", options(nostack, preserves_flags));
            let to = self.host.byte_add(8 * index);
            (self.library.copy_to_mapping)(pin, to, words.as_ptr().cast(), size_of_val(words))
        };
        check("gdr_copy_to_mapping", status)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this undoes what has succeeded, in the reverse order.
        unsafe {
            if let Some(pin) = self.pin {
                if !self.host.is_null() {
                    let bytes = (self.pages.end - self.pages.start) as usize;
                    (self.library.unmap)(self.session, pin, self.host, bytes);
                }
                (self.library.unpin_buffer)(self.session, pin);
            }
            (self.library.close)(self.session);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::ffi::{CStr, CString, c_char};

    use googletest::prelude::*;

    use super::*;

    /// Runs `work` on the double, in which `failing` fails, and returns the calls that it made.
    fn calls(failing: &str, work: impl FnOnce(&str)) -> anyhow::Result<String> {
        let path = env::var("FERRY_TEST_GDRCOPY")?;
        // SAFETY: the types are those in `doubles/gdrapi.rs`.
        unsafe {
            let double = libloading::Library::new(&path)?;
            let begin = double.get::<unsafe extern "C" fn(*const c_char)>("double_begin")?;
            let calls = double.get::<unsafe extern "C" fn() -> *const c_char>("double_calls")?;
            begin(CString::new(failing)?.as_ptr());
            work(&path);
            Ok(CStr::from_ptr(calls()).to_str()?.to_owned())
        }
    }

    fn map(path: &str, start: Address, bytes: usize) -> std::result::Result<Mapping, String> {
        let session = Library::open(path)?.unwrap().connect().ok_or("no driver")?;
        // SAFETY: the tests store only to memory of their own, which they keep for longer.
        unsafe { session.map(start, bytes) }
    }

    #[gtest]
    fn whole_pages_inside_any_allocation_are_mapped_and_released_in_order() -> anyhow::Result<()> {
        for (offset, bytes, pages) in
            [(0, 16, 1), (8, 65536, 1), (65528, 65544, 2), (256, 200_000, 4)]
        {
            let mut memory = vec![0_u64; (Mapping::room_for(bytes) + 2 * PAGE_BYTES) / 8];
            let base = memory.as_mut_ptr() as Address;
            let (start, mut first) = (base.next_multiple_of(PAGE_BYTES as u64) + offset, 0);
            let made = calls("", |path| {
                let mapping = map(path, start, bytes).unwrap();
                first = mapping.address();
                expect_eq!(first % 65536, 0);
                expect_true!(
                    start <= first && mapping.pages.end <= start + Mapping::room_for(bytes) as u64
                );
                expect_eq!(mapping.store(bytes / 8 - 1, &[77]), Ok(()));
            })?;
            let size = pages * 65536;
            expect_eq!(
                made,
                format!(
                    "runtime_get_version open pin_buffer({size}) map({size}) copy_to_mapping(8) unmap({size}) unpin_buffer close "
                )
            );
            let stored: Vec<_> = memory.iter().enumerate().filter(|word| *word.1 != 0).collect();
            expect_eq!(stored, [(((first - base) as usize + bytes) / 8 - 1, &77)]);
        }
        Ok(())
    }

    #[gtest]
    fn after_a_failure_only_what_succeeded_is_undone() -> anyhow::Result<()> {
        for (failing, cause, expected) in [
            ("runtime_get_version", "is version 3.0, and Ferry knows 2.x", ""),
            ("open", "no driver", "open "),
            (
                "pin_buffer",
                "gdr_pin_buffer failed: Invalid argument",
                "open pin_buffer(65536) close ",
            ),
            ("map", "gdr_map failed", "open pin_buffer(65536) map(65536) unpin_buffer close "),
        ] {
            let made = calls(failing, |path| {
                expect_that!(map(path, 1 << 20, 8).err(), some(contains_substring(cause)));
            })?;
            expect_eq!(made, format!("runtime_get_version {expected}"));
        }
        Ok(())
    }

    #[gtest]
    fn a_missing_library_is_no_error_and_a_wrong_one_is() {
        expect_true!(matches!(Library::open("/nowhere/libgdrapi.so.2"), Ok(None)));
        expect_that!(
            Library::open("libc.so.6").err(),
            some(starts_with("libc.so.6 is not GDRCopy's"))
        );
    }
}
