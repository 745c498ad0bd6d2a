//! The flags with which `ferry bench` imitates a real node on one GPU. The library takes them as
//! variables, and a variable that is set already counts as its flag.

use std::env;

use clap::Args;
use ferry::interop::emulation::{FAR_DATA, OWN_GPU, is_on};
use serde::Serialize;

use crate::preflight::Term;

#[derive(Clone, Copy, Debug, Args, Serialize)]
pub struct Emulation {
    /// Size each rank's rings and rounds as if it had its GPU's cache to itself
    #[arg(long)]
    own_gpu: bool,

    /// Keep staging and lent tensors in pinned host memory, and only the signals on the GPU
    #[arg(long)]
    far_data: bool,
}

impl Emulation {
    /// Sets the variables of the flags that were given.
    ///
    /// # Safety
    ///
    /// No other thread may have started.
    pub unsafe fn export(self) {
        for (is_given, variable) in [(self.own_gpu, OWN_GPU), (self.far_data, FAR_DATA)] {
            if is_given {
                // SAFETY: the caller's promise.
                unsafe { env::set_var(variable, "1") };
            }
        }
    }

    pub fn from_env() -> Self {
        Self { own_gpu: is_on(OWN_GPU), far_data: is_on(FAR_DATA) }
    }

    pub fn has_far_data(self) -> bool {
        self.far_data
    }

    /// What must be the same on all ranks.
    pub fn terms(self) -> [Term; 2] {
        [Term::switch("--own-gpu", self.own_gpu), Term::switch("--far-data", self.far_data)]
    }

    /// A phrase for each switch that is on.
    pub fn facts(self) -> impl Iterator<Item = String> {
        let own_gpu = self.own_gpu.then_some("budgets of a GPU for each rank");
        own_gpu.into_iter().chain(self.far_data.then_some("data in host memory")).map(str::to_owned)
    }
}
