//! What the tests of the modes share: running ranks, random inputs, and memory that is checked to
//! the last byte.

mod data;
mod outcomes;
mod processes;
mod ranks;
mod slab;

pub use data::{
    Pattern, check_property, id_bytes, random_bytes, random_reals, random_weights, rng,
};
pub use outcomes::{failure, finish_calls};
pub use processes::{Process, run_processes};
pub use ranks::{Executor, capture, options};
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
#[macro_export]
macro_rules! on_both_executors {
    ($($name:ident $(=> $body:expr)?),* $(,)?) => {$(
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            fn body(executor: $crate::Executor) -> anyhow::Result<()> {
                let body: fn($crate::Executor) -> anyhow::Result<()> =
                    $crate::on_both_executors!(@body $name $($body)?);
                body(executor)
            }

            #[googletest::gtest]
            fn cpu() -> anyhow::Result<()> {
                body($crate::Executor::Cpu)
            }

            #[googletest::gtest]
            fn cuda() -> anyhow::Result<()> {
                $crate::Executor::with_gpu(module_path!(), body)
            }
        }
    )*};
    (@body $name:ident) => { super::$name };
    (@body $name:ident $body:expr) => { $body };
}
