//! What a bug report says of the machine and the settings.

use std::collections::BTreeMap;
use std::{env, fs};

use serde::Serialize;

/// The variables that bear on Ferry begin so.
const PREFIXES: [&str; 5] = ["FERRY_", "NCCL_", "NVSHMEM_", "FI_", "CUDA_"];
/// A variable whose name has one of these is listed without its value.
const SECRET_WORDS: [&str; 7] =
    ["SECRET", "TOKEN", "_KEY", "APIKEY", "PASSW", "AUTH", "CREDENTIAL"];

#[derive(Serialize)]
pub struct System {
    version: &'static str,
    architecture: &'static str,
    kernel: String,
    /// `None` without NVIDIA's driver.
    driver: Option<String>,
    variables: BTreeMap<String, String>,
}

impl System {
    pub fn here() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let shown = |(name, value): (String, String)| {
            let is_secret = SECRET_WORDS.iter().any(|word| name.to_uppercase().contains(word));
            (name, if is_secret { "(hidden)".to_owned() } else { value })
        };
        let variables = env::vars_os()
            .map(|(name, value)| (text(name), text(value)))
            .filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        Self {
            version: env!("CARGO_PKG_VERSION"),
            architecture: env::consts::ARCH,
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            driver: fs::read_to_string("/proc/driver/nvidia/version").ok(),
            variables: variables.map(shown).collect(),
        }
    }
}
