//! The process's resource limits, which `ulimit` sets. Linux reports them as a lack of memory, or
//! with a signal, so the executors name them here.

use std::fs;

use ferry_core::{Error, Result};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

fn limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).current
}

fn refusal(bytes: usize, cause: String) -> Error {
    Error::Device { call: format!("allocating {bytes} bytes"), cause }
}

/// Refuses shared memory that is larger than a file may be. This must come before the memfd is
/// given its size, because Linux would end the process with SIGXFSZ.
pub fn check_shared_file(bytes: usize) -> Result<()> {
    let Some(most) = limit(Resource::Fsize).filter(|&most| bytes as u64 > most) else {
        return Ok(());
    };
    let cause = format!(
        "shared memory counts as a file, and `ulimit -f` limits this process's files to {most} bytes"
    );
    Err(refusal(bytes, cause))
}

/// The error for a mapping that has failed with `ENOMEM`, if a limit applies to it. Of two limits,
/// the one with less room left is named. Linux counts a private mapping as data if it is writable.
pub fn refused_mapping(bytes: usize, is_data: bool) -> Option<Error> {
    let limits = [address_space(), data().filter(|_| is_data)];
    let (_, cause) = limits.into_iter().flatten().min()?;
    Some(refusal(bytes, cause))
}

/// Words to append to the error of a system call, if a limit may have caused it.
pub fn hint(cause: Errno) -> String {
    match cause {
        Errno::NOMEM => address_space_hint(),
        Errno::MFILE => limit(Resource::Nofile).map_or_else(String::new, |most| {
            format!("; `ulimit -n` limits this process to {most} open files")
        }),
        _ => String::new(),
    }
}

/// Words to append to an error of being out of memory, if the address space is limited. CUDA
/// reserves many gigabytes of it, and reports a refusal as if the GPU were full.
pub fn address_space_hint() -> String {
    address_space().map_or_else(String::new, |(_, words)| format!("; {words}"))
}

fn address_space() -> Option<(u64, String)> {
    room(Resource::As, "VmSize:", "`ulimit -v` limits this process's address space")
}

fn data() -> Option<(u64, String)> {
    room(Resource::Data, "VmData:", "`ulimit -d` limits this process's private memory")
}

/// The bytes that are left under a limit, and words for it. `field` is the line of
/// `/proc/self/status` that has the kibibytes in use.
fn room(resource: Resource, field: &str, what: &str) -> Option<(u64, String)> {
    let most = limit(resource)?;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field));
    let used = kibibytes.and_then(|text| text.split_whitespace().next()?.parse::<u64>().ok());
    Some(match used.map(|kibibytes| kibibytes << 10) {
        Some(used) => (
            most.saturating_sub(used),
            format!("{what} to {most} bytes, of which {used} are in use"),
        ),
        None => (most, format!("{what} to {most} bytes")),
    })
}
