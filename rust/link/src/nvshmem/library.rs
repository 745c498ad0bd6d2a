//! NVSHMEM's host library, opened at run time, and the kernels that are linked for its version.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use ferry_bootstrap::Settings;
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::loader::loader_cause;

#[allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(env!("FERRY_NVSHMEM_BINDINGS"));
}

const NAME: &str = "libnvshmem_host.so.3";
/// glibc's flag for a library that must be loaded already.
const RTLD_NOLOAD: i32 = 4;

/// Aligns a fatbin, because the CUDA driver reads its header in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

/// Each version in `third_party/wheels/nvshmem.bzl`, with the fatbin that is linked for it.
static KERNELS: &[(&str, &Aligned<[u8]>)] = include!(env!("FERRY_NVSHMEM_KERNELS"));

/// bindgen wraps a function pointer in an `Option`.
type Present<T> = <T as IntoIterator>::Item;

macro_rules! calls {
    ($($field:ident: $type:ident = $symbol:literal,)*) => {
        /// The functions of NVSHMEM's host library, which is never closed.
        #[derive(Clone, Copy, Debug)]
        pub struct Library {
            pub version: &'static str,
            $(pub $field: Present<sys::$type>,)*
        }

        impl Library {
            fn with(code: &unix::Library, version: &'static str) -> Result<Self, libloading::Error> {
                // SAFETY: `host.h` takes each type from the declaration of its symbol.
                Ok(unsafe { Self { version, $($field: *code.get($symbol)?,)* } })
            }
        }
    };
}

calls! {
    align: AlignCall = "nvshmem_align",
    free: FreeCall = "nvshmem_free",
    my_pe: MyPeCall = "nvshmem_my_pe",
    pes: PesCall = "nvshmem_n_pes",
    module_init: ModuleInitCall = "nvshmemx_cumodule_init",
    new_id: NewIdCall = "nvshmemx_get_uniqueid",
    // Unlike `nvshmemx_init_attr`, it returns its errors rather than exit.
    init: InitCall = "nvshmemx_hostlib_init_attr",
    status: StatusCall = "nvshmemx_init_status",
    set_id: SetIdCall = "nvshmemx_set_attr_uniqueid_args",
}

fn supported() -> String {
    KERNELS.iter().map(|(version, _)| *version).collect::<Vec<_>>().join(", ")
}

impl Library {
    /// Takes the library that the process has already loaded, because two cannot live in one
    /// process. If there is none, it loads the one in `NVSHMEM_HOME`, or else the one on the
    /// loader's path.
    pub fn find(settings: &Settings) -> Result<Self, String> {
        if let Ok(code) = load(Path::new(NAME), RTLD_NOLOAD) {
            return Self::choose(&code, &format!("the {NAME} that this process has loaded"));
        }
        let home = settings.get("NVSHMEM_HOME").map(|home| Path::new(&home.value).join("lib"));
        Self::open(&home.map_or(PathBuf::from(NAME), |folder| folder.join(NAME)))
    }

    /// The fatbin that is linked with the same version's device library.
    pub fn kernels(&self) -> &'static [u8] {
        let found = KERNELS.iter().find(|(version, _)| *version == self.version);
        &found.expect("its version is one of those").1.0
    }

    fn open(path: &Path) -> Result<Self, String> {
        let code = load(path, 0).map_err(|error| {
            format!(
                "NVSHMEM's host library cannot be loaded ({}); install nvidia-nvshmem-cu13 in one of \
                 the versions {}, and set NVSHMEM_HOME to its folder nvidia/nvshmem",
                loader_cause(&error),
                supported()
            )
        })?;
        Self::choose(&code, &path.display().to_string())
    }

    /// The device library shares private structures with the host's, so only equal versions will
    /// do.
    fn choose(code: &unix::Library, name: &str) -> Result<Self, String> {
        let lacking =
            |error| format!("{name} is not NVSHMEM's host library ({})", loader_cause(&error));
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the type is the symbol's, and the call only writes through its pointers.
        unsafe {
            let call = code.get::<Present<sys::VersionCall>>("nvshmemx_vendor_get_version_info");
            call.map_err(lacking)?(&mut major, &mut minor, &mut patch);
        }
        let found = format!("{major}.{minor}.{patch}");
        match KERNELS.iter().find(|(version, _)| *version == found) {
            Some((version, _)) => Self::with(code, version).map_err(lacking),
            None => Err(format!(
                "{name} is NVSHMEM {found}, and this Ferry has kernels only for {}",
                supported()
            )),
        }
    }
}

/// Keeps NVSHMEM's bootstrap plugin loaded, and returns whether it was in use. NVSHMEM unloads it
/// at exit, and a thread that is still waiting for its peers in that code would crash the process.
pub fn keep_bootstrap_loaded() -> bool {
    load(Path::new("nvshmem_bootstrap_uid.so.3"), RTLD_NOLOAD).is_ok()
}

fn load(path: &Path, flags: i32) -> Result<ManuallyDrop<unix::Library>, libloading::Error> {
    // SAFETY: the library's initialisers are its own, and its finalisers run only at exit.
    unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) }.map(ManuallyDrop::new)
}

/// Each pinned version with its `NVSHMEM_HOME`. Bazel names the STAMP beside which a wheel is
/// unpacked.
#[cfg(test)]
pub fn pinned() -> anyhow::Result<Vec<(String, PathBuf)>> {
    let pin = |pin: &str| {
        let (version, stamp) = pin.split_once('=').unwrap();
        Ok((version.to_owned(), std::fs::canonicalize(stamp)?.with_file_name("nvidia/nvshmem")))
    };
    std::env::var("FERRY_TEST_NVSHMEM")?.split(' ').map(pin).collect()
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn each_pinned_host_library_gets_the_kernels_of_its_version() -> anyhow::Result<()> {
        let mut kernels = Vec::new();
        for (version, home) in pinned()? {
            let path = home.join("lib").join(NAME);
            let library = Library::open(&path).map_err(anyhow::Error::msg)?;
            expect_eq!(library.version, version);
            // SAFETY: it may be called at any time.
            expect_eq!(unsafe { (library.status)() }, sys::NVSHMEM_STATUS_NOT_INITIALIZED as i32);
            expect_false!(kernels.contains(&library.kernels()));
            kernels.push(library.kernels());
        }
        expect_eq!(kernels.len(), KERNELS.len());

        // As in a process in which torch has loaded its own.
        let settings = Settings::new([("NVSHMEM_HOME", "/nowhere")]);
        expect_eq!(Library::find(&settings).map(|library| library.version), Ok(KERNELS[0].0));
        Ok(())
    }

    #[gtest]
    fn a_library_that_is_missing_or_is_another_is_named() {
        expect_that!(
            Library::open(Path::new("/nowhere/lib.so")),
            err(all!(contains_substring("/nowhere/lib.so"), contains_substring(supported())))
        );
        expect_that!(
            Library::open(Path::new("libc.so.6")),
            err(starts_with("libc.so.6 is not NVSHMEM's host library"))
        );
    }
}
