//! Naming the resource limit behind a failure, where Linux gives only a signal or a vague error.
//! The library names those that refuse its own memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// A limit, the flag of `ulimit` that sets it, and its unit.
type Limit = (Resource, char, &'static str);

const ADDRESS_SPACE: Limit = (Resource::As, 'v', "bytes of address space");
const DATA: Limit = (Resource::Data, 'd', "bytes of private memory");
const FILE_SIZE: Limit = (Resource::Fsize, 'f', "bytes in a file");
const OPEN_FILES: Limit = (Resource::Nofile, 'n', "open files");
const THREADS: Limit = (Resource::Nproc, 'u', "threads for the user");

/// The limits that can cause each error. A thread fails to start with `EAGAIN` even if it is its
/// stack that was refused. Descriptors that are being passed to a peer count as open files.
const CAUSES: [(Errno, &[Limit]); 5] = [
    (Errno::AGAIN, &[ADDRESS_SPACE, DATA, THREADS]),
    (Errno::NOMEM, &[ADDRESS_SPACE, DATA]),
    (Errno::FBIG, &[FILE_SIZE]),
    (Errno::MFILE, &[OPEN_FILES]),
    (Errno::TOOMANYREFS, &[OPEN_FILES]),
];

/// Makes a write past `ulimit -f`, as of a chart or a redirected report, an ordinary error.
pub fn ignore_file_size_signal() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Appends the limits that may have caused an error, unless its `message` names one. An error that
/// has passed between ranks is only text, so the system's error is found by its words.
pub fn explain(message: String) -> String {
    let cause = CAUSES.iter().find(|(errno, _)| message.contains(&errno.to_string()));
    let mut words = message.clone().into_bytes();
    if let Some((_, limits)) = cause.filter(|_| !message.contains("`ulimit -")) {
        write_limits(&mut words, limits);
    }
    String::from_utf8_lossy(&words).into_owned()
}

/// Writes those of `limits` that are set, without allocating.
fn write_limits(to: &mut impl Write, limits: &[Limit]) {
    for &(resource, flag, unit) in limits {
        if let Some(most) = getrlimit(resource).current {
            let _ = write!(to, "; `ulimit -{flag}` allows {most} {unit}");
        }
    }
}

/// The system's allocator, except that a request that a limit refuses ends the command with an
/// error that names the limit. Rust would abort with the size alone.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    let limits = [ADDRESS_SPACE, DATA];
    if memory.is_null() && limits.iter().any(|limit| getrlimit(limit.0).current.is_some()) {
        // The line goes out in one write, because Rust's runtime may be aborting on another thread, and
        // takes no lock for its own message.
        let mut line = io::Cursor::new([0; 256]);
        let _ = write!(line, "error: allocating {bytes} bytes failed");
        write_limits(&mut line, &limits);
        let _ = writeln!(line);
        // The lock is never released, so only one thread reports.
        let mut stderr = io::stderr().lock();
        let _ = stderr.write_all(&line.get_ref()[..line.position() as usize]);
        // SAFETY: it ends the process at once, so no destructor runs under another thread.
        unsafe { libc::_exit(1) }
    }
    memory
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}
