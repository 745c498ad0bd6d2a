//! This process's part in an NVSHMEM job, which lasts until the process ends.
//!
//! Finalising NVSHMEM and freeing its memory are barriers without a deadline, and closing a group
//! must not wait for a peer. So Ferry never finalises it, and a closed group's memory is freed by
//! the next group's set-up, where all ranks are together.

use std::ffi::c_char;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::abi::Address;
use ferry_core::{Error, Result};
use ferry_executor::{Gpu, NvshmemKernels};
use parking_lot::{Mutex, MutexGuard};

use super::admission::JobPlace;
use super::library::{Library, keep_bootstrap_loaded, sys};
use super::watch::watch;

const ALIGNMENT: usize = 4096;
const SEE_ITS_OUTPUT: &str = "its own messages say why, and more with NVSHMEM_DEBUG=WARN";

/// A block of the symmetric heap. It is not freed while any rank holds a reference to its own.
pub struct Block {
    pub address: Address,
}

/// A running NVSHMEM, with Ferry's kernels registered. Only [`Job::join`] makes one.
#[derive(Clone)]
pub struct Runtime {
    library: Library,
    gpu: Gpu,
    pub kernels: Arc<NvshmemKernels>,
}

impl Runtime {
    pub fn begin_flush(&self) -> Result<(), String> {
        // SAFETY: a `Runtime` exists only once NVSHMEM runs and the kernels are registered with it.
        unsafe { self.kernels.flush() }.map_err(|error| error.to_string())
    }
}

struct Allocation {
    /// The name of the bootstrap that allocated it, which is the same on all ranks.
    name: String,
    address: Address,
    user: Weak<Block>,
}

pub struct Job {
    /// The name of the bootstrap that started NVSHMEM, unless the host program did.
    name: Option<String>,
    /// Set once Ferry has joined.
    gpu: Option<Gpu>,
    /// In the order in which they were made.
    allocations: Vec<Allocation>,
    failure: Option<String>,
}

impl Job {
    /// Takes the process's job for one group's set-up. It returns `None` instead of waiting for
    /// another group, because ranks might set up the two groups in different orders, and deadlock.
    pub fn lock() -> Option<MutexGuard<'static, Self>> {
        static JOB: Mutex<Job> =
            Mutex::new(Job { name: None, gpu: None, allocations: Vec::new(), failure: None });
        JOB.try_lock()
    }

    /// Records a failed set-up. Later groups are refused, because a thread may still be inside
    /// NVSHMEM and the ranks' heaps may now differ.
    pub fn fail(&mut self, error: &Error) {
        keep_bootstrap_loaded();
        self.failure = Some(error.to_string().split(';').next().unwrap_or_default().to_owned());
    }

    /// This process's place in the job if NVSHMEM has been started, by Ferry or by the host
    /// program. It is an error if no group on `gpu` can use NVSHMEM in this process.
    pub fn place(&self, library: &Library, gpu: Gpu) -> Result<Option<JobPlace>, String> {
        if let Some(cause) = &self.failure {
            return Err(format!(
                "NVSHMEM cannot start again in a process in which it has failed ({cause})"
            ));
        }
        if self.gpu.is_some_and(|used| used != gpu) {
            return Err(
                "NVSHMEM serves one GPU of a process, and an earlier group has another".to_owned()
            );
        }
        // SAFETY: these only read the library's state, and the last two are valid once it has
        // begun.
        Ok(unsafe {
            has_begun(library).then(|| JobPlace {
                pe: (library.my_pe)(),
                pes: (library.pes)(),
                job: self.name.clone(),
            })
        })
    }

    /// Starts NVSHMEM unless it is running, and registers Ferry's kernels with it.
    pub fn join(
        &mut self,
        bootstrap: &mut Bootstrap,
        library: Library,
        gpu: Gpu,
        timeout: Duration,
    ) -> Result<Runtime> {
        let (rank, ranks, is_new) =
            (bootstrap.rank(), bootstrap.places().len(), !has_begun(&library));
        let prepare = move || {
            let kernels =
                NvshmemKernels::load(gpu, library.kernels()).map_err(|error| error.to_string())?;
            Ok((Arc::new(kernels), (is_new && rank == 0).then(|| new_id(&library)).transpose()?))
        };
        let (kernels, id) = watch(bootstrap, "prepare to start", timeout, prepare)?;
        let id = bootstrap.all_gather(&id)?.swap_remove(0);

        let (has_joined, module) = (self.gpu.is_some(), kernels.clone());
        let join = move || {
            // If NVSHMEM is running, this only raises its reference count, so that it keeps running
            // when the host program finalises it.
            start(&library, id.as_deref(), rank, ranks)?;
            // SAFETY: the module is linked with this version, and is never unloaded.
            check("take Ferry's kernels", unsafe { (library.module_init)(module.module().cast()) })
        };
        watch(bootstrap, "start", timeout, move || {
            if has_joined { Ok(()) } else { in_context(gpu, join) }
        })?;
        self.gpu = Some(gpu);
        if is_new {
            self.name = Some(bootstrap.name().to_owned());
        }
        Ok(Runtime { library, gpu, kernels })
    }

    /// Frees the blocks that no rank uses any more, and allocates one. Its contents are
    /// unspecified.
    pub fn allocate(
        &mut self,
        bootstrap: &mut Bootstrap,
        runtime: &Runtime,
        bytes: usize,
        timeout: Duration,
    ) -> Result<Arc<Block>> {
        let used = self.allocations.iter().filter(|block| block.user.strong_count() > 0);
        let used: Vec<String> = used.map(|block| block.name.clone()).collect();
        let used = bootstrap.all_gather(&used)?.concat();
        let unused = self.allocations.extract_if(.., |block| !used.contains(&block.name));
        let unused: Vec<Address> = unused.map(|block| block.address).collect();

        let (library, gpu, runtime) = (runtime.library, runtime.gpu, runtime.clone());
        let allocate = move || {
            // No put of a closed group may land in the new block.
            runtime.begin_flush()?;
            runtime.kernels.synchronize().map_err(|error| error.to_string())?;
            // SAFETY: all PEs make the same calls, and no kernel uses the old blocks any more.
            let address = unsafe {
                unused.iter().for_each(|&address| (library.free)(address as *mut _));
                (library.align)(ALIGNMENT, bytes) as Address
            };
            match address {
                0 => Err(format!("NVSHMEM could not allocate {bytes} bytes; {SEE_ITS_OUTPUT}")),
                _ if gpu.lacks(address) => {
                    Err("NVSHMEM runs on another GPU of its process".to_owned())
                }
                _ => Ok(address),
            }
        };
        let task = format!("allocate {bytes} bytes");
        let address = watch(bootstrap, &task, timeout, move || in_context(gpu, allocate))?;
        let block = Arc::new(Block { address });
        let (name, user) = (bootstrap.name().to_owned(), Arc::downgrade(&block));
        self.allocations.push(Allocation { name, address, user });
        Ok(block)
    }
}

/// Runs `work` in the GPU's context, because NVSHMEM uses the GPU of the calling thread's context.
fn in_context<T>(gpu: Gpu, work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    gpu.within(work).map_err(|error| error.to_string())?
}

fn check(task: &str, status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(format!("NVSHMEM could not {task} (status {status}); {SEE_ITS_OUTPUT}")),
    }
}

fn status(library: &Library) -> sys::nvshmemx_init_status_t {
    // SAFETY: it only reads the library's state.
    unsafe { (library.status)() as _ }
}

fn has_begun(library: &Library) -> bool {
    status(library) != sys::NVSHMEM_STATUS_NOT_INITIALIZED
}

fn empty_id() -> sys::nvshmemx_uniqueid_t {
    sys::nvshmemx_uniqueid_t { version: sys::VERSION_OF_ID, ..Default::default() }
}

/// Makes this process listen for the others of a new job, and returns the unique id that they need.
fn new_id(library: &Library) -> Result<Vec<u8>, String> {
    let mut id = empty_id();
    // SAFETY: the call writes through its pointer.
    check("listen for its peers", unsafe { (library.new_id)(&mut id) })?;
    Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]).into())
}

/// Initialises NVSHMEM. `id` is `None` if its bootstrap has been done already.
fn start(library: &Library, id: Option<&[u8]>, rank: usize, ranks: usize) -> Result<(), String> {
    let (mut whole, mut attributes) = (empty_id(), sys::nvshmemx_init_attr_t::default());
    attributes.version = sys::VERSION_OF_ATTRIBUTES;
    attributes.args.version = sys::VERSION_OF_ARGUMENTS;
    attributes.args.uid_args.version = sys::VERSION_OF_ID_ARGUMENTS;
    // SAFETY: both structs outlive the calls, and say which layout they have.
    let outcome = unsafe {
        match id {
            Some(id) => {
                whole
                    .internal
                    .iter_mut()
                    .zip(id)
                    .for_each(|(to, from)| *to = c_char::from_ne_bytes([*from]));
                check(
                    "take its id",
                    (library.set_id)(rank as _, ranks as _, &whole, &mut attributes),
                )?;
                (library.init)(sys::NVSHMEMX_INIT_WITH_UNIQUEID as _, &mut attributes)
            }
            None => (library.init)(0, ptr::null_mut()),
        }
    };
    // Version 3.4.5 reports success even if everything after its bootstrap has failed, and its next
    // call would end the process. So its status decides.
    match status(library) {
        sys::NVSHMEM_STATUS_NOT_INITIALIZED => {
            Err(format!("NVSHMEM could not meet its peers; {SEE_ITS_OUTPUT}"))
        }
        sys::NVSHMEM_STATUS_IS_BOOTSTRAPPED => Err(format!(
            "NVSHMEM could not set up its transports or its heap; {SEE_ITS_OUTPUT}, and `ferry doctor` \
             says what IBGDA lacks"
        )),
        _ => check("start", outcome),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, thread};

    use ferry_bootstrap::Settings;
    use googletest::prelude::{contains_substring, expect_that, expect_true, gtest};

    use super::*;
    use crate::nvshmem::library::pinned;

    /// Starts a job of one PE that cannot find the CUDA driver. Each version reports that
    /// differently.
    #[gtest]
    fn a_start_that_fails_after_the_bootstrap_is_noticed_in_each_version() -> anyhow::Result<()> {
        if env::var_os("NVSHMEM_CUDA_PATH").is_some_and(|path| path == "/nowhere") {
            let library = Library::find(&Settings::from_env()).unwrap();
            let outcome = start(&library, Some(&new_id(&library).unwrap()), 0, 1);
            println!("{}: {outcome:?}", library.version);
            expect_true!(keep_bootstrap_loaded());
            return Ok(());
        }
        for (version, home) in pinned()? {
            let output = Command::new(env::current_exe()?)
                .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
                .envs([
                    ("NVSHMEM_CUDA_PATH", "/nowhere"),
                    ("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo"),
                ])
                .env("NVSHMEM_HOME", home)
                .output()?;
            expect_true!(output.status.success(), "{output:?}");
            let expected = format!("{version}: Err(\"NVSHMEM could not set up its transports");
            expect_that!(String::from_utf8(output.stdout)?, contains_substring(expected));
        }
        Ok(())
    }
}
