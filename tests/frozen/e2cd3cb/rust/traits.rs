//! The traits of every public type.
#![allow(dead_code)]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use ferry::{
    Cast, ClusterBytes, CombineOptions, DType, Device, DeviceKind, DispatchOptions, Element, Error,
    Graph, Group, GroupOptions, InFlight, Layout, Link, LowLatencyCombine, LowLatencyDispatch,
    LowLatencyOptions, LowLatencyPlan, Padding, Pending, Plan, PlanOptions, Rendezvous, Tensor,
    Traffic,
};

/// What `catch_unwind` asks of a value that its closure takes or borrows.
trait PanicSafe: UnwindSafe + RefUnwindSafe {}
impl<T: UnwindSafe + RefUnwindSafe> PanicSafe for T {}

/// Every type is also `Send`, `Sync` and `Unpin`.
macro_rules! implements {
    ($($name:ty: [$($bounds:tt)*];)*) => {$(
        const _: () = {
            const fn check<T: Send + Sync + Unpin + $($bounds)*>() {}
            check::<$name>();
        };
    )*};
}

implements! {
    Cast: [Clone + Copy + Debug + PartialEq + Eq + PanicSafe];
    ClusterBytes: [Clone + Copy + Debug + PartialEq + Eq + PanicSafe];
    CombineOptions<'_>: [Clone + Debug + Default];
    DType: [Clone + Copy + Debug + Display + PartialEq + Eq + Hash + PanicSafe];
    Device: [Clone + Debug + PanicSafe];
    DeviceKind: [Clone + Copy + Debug + Display + PartialEq + Eq + Hash + PanicSafe];
    DispatchOptions<'_>: [Debug + Default];
    Error: [Clone + Debug + Display + PartialEq + std::error::Error + PanicSafe];
    Graph: [Debug];
    Group: [Debug];
    GroupOptions: [Clone + Debug + Default + PanicSafe];
    InFlight<'_, ()>: [Debug];
    InFlight<'_, LowLatencyPlan>: [Debug];
    Layout: [Debug];
    Link: [Clone + Copy + Debug + Default + Display + PartialEq + Eq + FromStr<Err = Error> + PanicSafe];
    LowLatencyCombine<'_, '_>: [Debug];
    LowLatencyDispatch<'_, '_>: [Debug];
    LowLatencyOptions: [Clone + Copy + Debug + PartialEq + Eq + PanicSafe];
    LowLatencyPlan: [Debug];
    Padding: [Clone + Copy + Debug + Default + PartialEq + Eq + PanicSafe];
    Pending<()>: [Debug + PanicSafe];
    Plan: [Debug];
    PlanOptions<'_>: [Clone + Copy + Debug + Default];
    Rendezvous: [Debug + PanicSafe];
    Tensor: [Debug];
    Traffic: [Clone + Debug + PartialEq + Eq + PanicSafe];
}

fn elements_are_plain_values<E: Element>(element: E) -> impl Copy + 'static {
    element
}
