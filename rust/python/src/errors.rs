//! Ferry's errors as the classes of `ferry_ep.errors`.

use ferry::Error;
use pyo3::prelude::*;

pub fn raise(error: Error) -> PyErr {
    let (class, peer) = match error {
        Error::InvalidArgument { .. }
        | Error::Limit { .. }
        | Error::StagingTooSmall { .. }
        | Error::TooManyInFlight { .. } => ("ArgumentError", None),
        Error::OutOfMemory { .. } | Error::Device { .. } => ("DeviceError", None),
        Error::Setup { .. } => ("SetupError", None),
        Error::PeerLeft { operation: "set-up", peer, .. }
        | Error::Timeout { operation: "set-up", peer, .. } => ("SetupError", Some(peer)),
        Error::Masked { .. } => ("MaskedError", None),
        Error::Overflow { .. } => ("CapacityError", None),
        Error::Link { .. } => ("LinkError", None),
        Error::Mismatch { peer, .. } => ("MismatchError", Some(peer)),
        Error::Timeout { peer, .. } => ("PeerTimeoutError", Some(peer)),
        Error::PeerLeft { peer, .. } | Error::PeerRefused { peer, .. } => ("PeerError", Some(peer)),
        _ => ("FerryError", None),
    };
    Python::attach(|py| {
        let make = || {
            let exception =
                py.import("ferry_ep.errors")?.call_method1(class, (error.to_string(),))?;
            peer.map_or(Ok(()), |peer| exception.setattr("peer", peer)).map(|()| exception)
        };
        make().map_or_else(|error| error, PyErr::from_value)
    })
}

pub fn invalid(name: &str, problem: impl Into<String>) -> PyErr {
    raise(Error::invalid(name, problem))
}
