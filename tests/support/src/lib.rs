//! What the test suites share: running ranks as threads or processes, random inputs, and tensors
//! with guard bytes around them.

mod data;
mod outcomes;
mod processes;
mod ranks;
mod simulator;
mod slab;

pub use data::{
    Pattern, check_property, id_bytes, random_bytes, random_reals, random_weights, rng,
};
pub use outcomes::{failed_in, failure, finish_calls, host};
pub use processes::{Job, Process, free_address, in_parallel};
pub use ranks::{Executor, ExecutorKind, capture, options};
pub use simulator::{Hosts, for_each_seed, simulation, simulation_options};
pub use slab::{Memory, POISON, Slab};

/// Calls `$body` with `$real` as the Rust type of a floating-point dtype.
#[macro_export]
macro_rules! with_real {
    ($dtype:expr, $real:ident => $body:expr) => {
        match $dtype {
            ferry::DType::BF16 => {
                type $real = ferry::bf16;
                $body
            }
            ferry::DType::F16 => {
                type $real = ferry::f16;
                $body
            }
            _ => {
                type $real = f32;
                $body
            }
        }
    };
}

/// Makes each `name => body` a pair of tests, `name::cpu` and `name::cuda`. A body is a function of
/// an [`Executor`] that returns `anyhow::Result<()>`.
///
/// Every case that needs a GPU is marked `#[ignore]`, and no other. The `_gpu` targets run them by
/// passing `--ignored`. `//tests:kernels` has the feature `simulator`, and gets only `name::body`.
#[macro_export]
macro_rules! on_both_executors {
    ($($name:ident $(=> $body:expr)?),* $(,)?) => {$($crate::cases!($name [$($body)?]);)*};
}

/// [`on_both_executors`], and again with the ranks spread over three nodes: `name::cpu_nodes` on the simulated
/// link, and `name::cuda_nodes` over TCP.
#[macro_export]
macro_rules! on_every_topology {
    ($($name:ident $(=> $body:expr)?),* $(,)?) => {$($crate::cases!($name [$($body)?]
        #[cfg(not(feature = "simulator"))]
        #[googletest::gtest]
        fn cpu_nodes() -> anyhow::Result<()> {
            let seed = $crate::rng(module_path!()).u64(..);
            body($crate::Executor::CPU.across(3, ferry::Link::Simulated(seed)))
        }

        #[cfg(not(feature = "simulator"))]
        #[googletest::gtest]
        #[ignore = "needs a GPU"]
        fn cuda_nodes() -> anyhow::Result<()> {
            $crate::Executor::CUDA.across(3, ferry::Link::Tcp).with_gpu(body)
        }
    );)*};
}

/// [`on_every_topology`] without the GPU, for more ranks than one GPU can run as threads.
#[macro_export]
macro_rules! without_a_gpu {
    ($($name:ident => $body:expr),* $(,)?) => {$(
        pub mod $name {
            use super::*;

            pub fn body(executor: $crate::Executor) -> anyhow::Result<()> {
                let body: fn($crate::Executor) -> anyhow::Result<()> = $body;
                body(executor)
            }

            #[cfg(not(feature = "simulator"))]
            #[googletest::gtest]
            fn cpu() -> anyhow::Result<()> {
                body($crate::Executor::CPU)?;
                body($crate::Executor::CPU.across(3, ferry::Link::Simulated(1)))
            }
        }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! cases {
    ($name:ident [] $($more:item)*) => {
        $crate::cases!($name [super::$name] $($more)*);
    };
    ($name:ident [$body:expr] $($more:item)*) => {
        pub mod $name {
            #[allow(unused_imports)]
            use super::*;

            pub fn body(executor: $crate::Executor) -> anyhow::Result<()> {
                let body: fn($crate::Executor) -> anyhow::Result<()> = $body;
                body(executor)
            }

            #[cfg(not(feature = "simulator"))]
            #[googletest::gtest]
            fn cpu() -> anyhow::Result<()> {
                body($crate::Executor::CPU)
            }

            #[cfg(not(feature = "simulator"))]
            #[googletest::gtest]
            #[ignore = "needs a GPU"]
            fn cuda() -> anyhow::Result<()> {
                $crate::Executor::CUDA.with_gpu(body)
            }

            $($more)*
        }
    };
}
