//! The kernels that an executor runs. The list comes from the table in `cuda/kernels.bzl`.

use std::ffi::CStr;

use crate::abi;

macro_rules! kernels {
    ($($name:ident($args:ident) {
        entry: $entry:literal, overlaps: $overlaps:literal, posts_puts: $posts_puts:literal
    })*) => {
        /// A kernel and its arguments.
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "cuda/common/abi.h describes each kernel with its arguments")]
        #[allow(clippy::large_enum_variant, reason = "a launch should not allocate")]
        pub enum Kernel {
            $($name(abi::$args),)*
        }

        /// A kernel without its arguments.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[allow(missing_docs, reason = "as for `Kernel`")]
        pub enum KernelKind {
            $($name,)*
        }

        impl Kernel {
            /// Which kernel this is.
            pub fn kind(&self) -> KernelKind {
                match self {
                    $(Self::$name(_) => KernelKind::$name,)*
                }
            }

            /// The one struct that the kernel takes, as bytes.
            pub fn arguments(&self) -> &[u8] {
                match self {
                    $(Self::$name(args) => bytemuck::bytes_of(args),)*
                }
            }
        }

        impl KernelKind {
            /// Every kernel.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The name of the kernel's `extern "C"` function.
            pub fn entry(self) -> &'static CStr {
                match self {
                    $(Self::$name => $entry,)*
                }
            }

            /// Whether the kernel may be launched while the one before it is still ending, because it
            /// waits for that one itself.
            pub fn overlaps(self) -> bool {
                match self {
                    $(Self::$name => $overlaps,)*
                }
            }

            /// Whether the kernel talks to other nodes, and so has a build that is linked with
            /// NVSHMEM.
            pub fn posts_puts(self) -> bool {
                match self {
                    $(Self::$name => $posts_puts,)*
                }
            }
        }
    };
}

include!(env!("FERRY_KERNEL_TABLE"));
