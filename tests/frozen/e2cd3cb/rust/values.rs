//! The variants of the public enums, with their fields and names.

use std::collections::HashSet;
use std::time::Duration;

use ferry::{DType, DeviceKind, Element, Error, Link, Padding, bf16, f16};

/// `Error` promises that a variant's fields stay as they are, so each is written out in full.
#[test]
fn errors_have_their_fields_and_distinct_messages() {
    let (rank, peer, call, operation) = (0_usize, 1_usize, 2_u64, "dispatch");
    let (what, small, large, text) = ("a size", 3_u64, 4_u64, || String::from("text"));
    let errors = [
        Error::InvalidArgument { name: text(), problem: text() },
        Error::Limit { what, value: large, min: small, max: small },
        Error::StagingTooSmall { what, needed: large, available: small },
        Error::TooManyInFlight { limit: 2_usize },
        Error::OutOfMemory { needed: large, free: small },
        Error::Device { call: text(), cause: text() },
        Error::Setup { rank, cause: text() },
        Error::ExpertOutOfRange {
            rank,
            token: 0_usize,
            slot: 0_usize,
            value: 9_i64,
            experts: 4_usize,
        },
        Error::Mismatch { operation, call, what: text(), rank, ours: text(), peer, theirs: text() },
        Error::Overflow { rank, call, rows: large, capacity: small },
        Error::Timeout {
            rank,
            peer,
            host: text(),
            operation,
            call,
            timeout: Duration::from_secs(1),
            cause: text(),
        },
        Error::PeerRefused { peer, host: text(), operation, call },
        Error::PeerLeft { peer, host: text(), operation, call, cause: text() },
        Error::Masked { rank },
        Error::Link { rank, cause: text() },
        Error::Aborted { rank, operation, call },
        Error::Stalled { rank, operation, call },
    ];
    assert_eq!(errors.iter().map(Error::to_string).collect::<HashSet<_>>().len(), errors.len());
}

#[test]
fn dtypes_have_their_names_and_sizes() {
    use DType::*;
    let dtypes = [BF16, F16, F32, F64, F8E4M3, F8E5M2, U8, I8, I16, I32, I64];
    let names = dtypes.map(|dtype| dtype.to_string()).join(" ");
    assert_eq!(names, "bf16 f16 f32 f64 f8e4m3 f8e5m2 u8 i8 i16 i32 i64");
    assert_eq!(dtypes.map(DType::size), [2, 2, 4, 8, 1, 1, 1, 1, 2, 4, 8_usize]);
    assert_eq!(const { BF16.size() }, size_of::<bf16>());
    assert_eq!([bf16::DTYPE, f16::DTYPE, f32::DTYPE, f64::DTYPE], [BF16, F16, F32, F64]);
    assert_eq!([u8::DTYPE, i8::DTYPE, i16::DTYPE, i32::DTYPE, i64::DTYPE], [U8, I8, I16, I32, I64]);
}

#[test]
fn links_and_devices_have_their_names() {
    let links = [
        (Link::Auto, "auto"),
        (Link::Verbs, "verbs"),
        (Link::Tcp, "tcp"),
        (Link::Nvshmem, "nvshmem"),
    ];
    for (link, name) in links {
        assert_eq!(link.to_string(), name);
        assert_eq!(name.parse::<Link>(), Ok::<_, Error>(link));
    }
    assert_eq!([DeviceKind::Cpu, DeviceKind::Cuda].map(|kind| kind.to_string()), ["cpu", "cuda"]);
}

#[test]
fn enums_have_their_defaults() {
    assert_eq!((Link::default(), Padding::default()), (Link::Auto, Padding::Untouched));
}
