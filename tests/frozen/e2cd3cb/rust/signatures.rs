//! Every public function, assigned to a pointer of its released type.
#![allow(dead_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::time::Duration;

use ferry::{
    Cast, ClusterBytes, CombineOptions, DType, Device, DeviceKind, DispatchOptions, Element, Error,
    Graph, Group, GroupOptions, InFlight, Layout, Link, LowLatencyCombine, LowLatencyDispatch,
    LowLatencyOptions, LowLatencyPlan, Padding, Pending, Plan, PlanOptions, Rendezvous, Result,
    Tensor, Traffic,
};

fn result(outcome: std::result::Result<u8, Error>, other: Result<u8, String>) -> Result<u8> {
    let _: std::result::Result<u8, String> = other;
    outcome
}

fn rendezvous() {
    let _: fn(usize) -> Vec<Rendezvous> = Rendezvous::threads;
    let _: fn(&str, &str, usize, usize) -> Rendezvous = Rendezvous::processes;
    let _: fn(&str, &str, usize, usize) -> Rendezvous = Rendezvous::hosts;
    let _: fn() -> Result<Option<Rendezvous>> = Rendezvous::from_env;
    let _: fn(Rendezvous, &str) -> Rendezvous = Rendezvous::on_node;
    let _: [fn(&Rendezvous) -> usize; 3] =
        [Rendezvous::rank, Rendezvous::ranks, Rendezvous::local_rank];
}

fn device<E: Element, T, Work: FnOnce() -> Result<T>, Timed: FnOnce() -> Result<()>>() {
    let _: fn() -> Device = Device::cpu;
    let _: [fn(usize) -> Result<Device>; 2] = [Device::cuda, Device::from_env];
    let _: unsafe fn(usize, *mut c_void) -> Result<Device> = Device::cuda_on_stream;
    let _: fn() -> Result<usize> = Device::cuda_count;
    let _: fn(&Device) -> DeviceKind = Device::kind;
    let _: fn(&Device) -> &str = Device::name;
    let _: fn(&Device) -> *mut c_void = Device::stream;
    let _: fn(&Device) -> Result<()> = Device::synchronize;
    let _: fn(&Device, Timed) -> Result<Duration> = Device::time;
    let _: fn(&Device, usize, usize, DType) -> Result<Tensor> = Device::empty;
    let _: fn(&Device, &[E], usize, usize) -> Result<Tensor> = Device::upload::<E>;
    let _: unsafe fn(&Device, *mut c_void, [usize; 2], [usize; 2], DType) -> Result<Tensor> =
        Device::wrap;
    let _: fn(&Device, Work) -> Result<(Graph, T)> = Device::capture::<T>;
    let _: fn(&Device, Work) -> Result<Pending<T>> = Device::overlap::<T>;
    let _: fn(&Graph) -> Result<()> = Graph::replay;
    let _: fn(Pending<T>) -> Result<T> = Pending::wait;
}

fn tensor<E: Element>() {
    let _: DType = E::DTYPE;
    let _: [fn(&Tensor) -> usize; 2] = [Tensor::rows, Tensor::columns];
    let _: fn(&Tensor) -> DType = Tensor::dtype;
    let _: fn(&Tensor) -> [usize; 2] = Tensor::strides;
    let _: fn(&Tensor) -> *mut c_void = Tensor::as_ptr;
    let _: fn(Tensor) -> Tensor = Tensor::transposed;
    let _: fn(&Tensor) -> Result<Vec<E>> = Tensor::read::<E>;
    let _: fn(&Tensor, Range<usize>) -> Result<Vec<E>> = Tensor::read_rows::<E>;
    let _: fn(&mut Tensor, &[E]) -> Result<()> = Tensor::write::<E>;
    let _: fn(&mut Tensor, Range<usize>, &[E]) -> Result<()> = Tensor::write_rows::<E>;
    let _: fn(&mut Tensor, u8) -> Result<()> = Tensor::fill;
    let _: fn(&mut Tensor, &Tensor) -> Result<()> = Tensor::copy_from;
}

fn group_options(bytes: ClusterBytes) {
    type Setter<T> = fn(GroupOptions, T) -> GroupOptions;
    let _: [Setter<usize>; 3] =
        [GroupOptions::sms, GroupOptions::arena_bytes, GroupOptions::staging_bytes];
    let _: Setter<f64> = GroupOptions::link_gbps;
    let _: Setter<Duration> = GroupOptions::timeout;
    let _: Setter<LowLatencyOptions> = GroupOptions::low_latency;
    let _: Setter<Link> = GroupOptions::link;
    let _: Setter<bool> = GroupOptions::masking;
    let _: fn(&GroupOptions, usize) -> Result<usize> = GroupOptions::window_bytes;
    let _: fn(&GroupOptions, &[usize]) -> Result<ClusterBytes> = GroupOptions::cluster_bytes;
    let _: [usize; 2] = [bytes.window, bytes.wire];

    let _: fn(usize, usize, usize, usize) -> LowLatencyOptions = LowLatencyOptions::new;
    let _: [fn(LowLatencyOptions, usize) -> LowLatencyOptions; 2] =
        [LowLatencyOptions::calls_in_flight, LowLatencyOptions::element_bytes];
    let _: [fn(&LowLatencyOptions, usize) -> Result<usize>; 2] =
        [LowLatencyOptions::staging_bytes, LowLatencyOptions::lent_bytes];
}

fn group(traffic: Traffic) {
    let _: fn(&Device, Rendezvous, &GroupOptions) -> Result<Group> = Group::join;
    let _: [fn(&Group) -> usize; 3] = [Group::rank, Group::ranks, Group::sms];
    let _: [fn(&Group) -> Vec<usize>; 2] = [Group::nodes, Group::masked];
    let _: fn(&Group) -> Option<Link> = Group::link;
    let _: fn(&Group) -> &Device = Group::device;
    let _: fn(&Group, usize) -> Range<usize> = Group::local_experts;
    let _: fn(&mut Group, usize) -> Result<()> = Group::set_sms;
    let _: fn(&Group, usize, usize, DType) -> Result<Tensor> = Group::lend;
    let _: fn(&Group, &Tensor) -> bool = Group::is_lent;
    let _: fn(&mut Group) -> Result<()> = Group::barrier;
    let _: [fn(&Group) -> Result<()>; 2] = [Group::synchronize, Group::check];
    let _: fn(&mut Group, u64) -> Result<u64> = Group::recover;
    let _: fn(&Group) -> Result<Traffic> = Group::traffic;
    let _: (Vec<u64>, Vec<u64>, u64) = (traffic.written, traffic.read, traffic.wire_rows);
}

fn normal_mode<'a>() {
    let _: fn(&mut Group, &Tensor, usize) -> Result<Layout> = Group::layout;
    let _: fn(&mut Group, &Layout, &PlanOptions) -> Result<Plan> = Group::plan;
    let _: fn(&mut Group, &Plan, &Tensor, &mut Tensor, DispatchOptions) -> Result<()> =
        Group::dispatch;
    let _: fn(&mut Group, &Plan, &Tensor, &mut Tensor, CombineOptions) -> Result<()> =
        Group::combine;
    let _: [fn(&mut Group, &Plan, &Tensor) -> Result<Tensor>; 2] =
        [Group::dispatch_weights, Group::combine_weights];

    let _: [fn(&Layout) -> &Tensor; 4] = [
        Layout::tokens_per_rank,
        Layout::tokens_per_node,
        Layout::tokens_per_expert,
        Layout::token_in_rank,
    ];
    let _: [fn(&Plan) -> &Tensor; 5] = [
        Plan::source_end,
        Plan::source_token,
        Plan::topk_idx,
        Plan::rows_per_expert,
        Plan::expert_begin,
    ];
    let _: fn(&Plan) -> usize = Plan::rows;
    let _: fn(&Plan) -> Option<&Tensor> = Plan::weights;
    let _: fn(&Plan) -> Option<&[u32]> = Plan::counts;

    let _: fn(PlanOptions<'a>, &'a Tensor) -> PlanOptions<'a> = PlanOptions::weights;
    let _: [fn(PlanOptions<'a>, usize) -> PlanOptions<'a>; 2] =
        [PlanOptions::per_expert, PlanOptions::max_rows];
    let _: fn(DispatchOptions<'a>, &'a Tensor, &'a mut Tensor) -> DispatchOptions<'a> =
        DispatchOptions::scales;
    let _: fn(DispatchOptions<'a>, Padding) -> DispatchOptions<'a> = DispatchOptions::padding;
    let _: [fn(CombineOptions<'a>, &'a Tensor) -> CombineOptions<'a>; 2] =
        [CombineOptions::weights, CombineOptions::bias];
}

fn low_latency_mode<'i, 'o, T>() {
    type Dispatch<'i, 'o> = LowLatencyDispatch<'i, 'o>;
    type Combine<'i, 'o> = LowLatencyCombine<'i, 'o>;

    let _: fn(&'i Tensor, &'i Tensor, usize, &'o mut Tensor) -> Dispatch<'i, 'o> = Dispatch::new;
    let _: fn(Dispatch<'i, 'o>, usize) -> Dispatch<'i, 'o> = Dispatch::max_tokens;
    let _: fn(Dispatch<'i, 'o>, Cast, &'o mut Tensor) -> Dispatch<'i, 'o> = Dispatch::cast;
    let _: fn(Dispatch<'i, 'o>, &'i Tensor, &'o mut Tensor) -> Dispatch<'i, 'o> = Dispatch::scales;
    let _: [fn(Dispatch<'i, 'o>, &'o mut Tensor) -> Dispatch<'i, 'o>; 2] =
        [Dispatch::expert_load, Dispatch::wait_ns];

    let _: fn(&'o LowLatencyPlan, &'i Tensor, &'o Tensor, &'o mut Tensor) -> Combine<'i, 'o> =
        Combine::new;
    let _: fn(Combine<'i, 'o>, &'o Tensor) -> Combine<'i, 'o> = Combine::topk_idx;
    let _: fn(Combine<'i, 'o>, &'o mut Tensor) -> Combine<'i, 'o> = Combine::wait_ns;

    let _: [fn(&LowLatencyPlan) -> &Tensor; 3] = [
        LowLatencyPlan::rows_per_expert,
        LowLatencyPlan::source_token,
        LowLatencyPlan::source_range,
    ];

    let _: fn(&mut Group, Dispatch) -> Result<LowLatencyPlan> = Group::low_latency_dispatch;
    let _: fn(&mut Group, Combine) -> Result<()> = Group::low_latency_combine;
    // A call in flight borrows its outputs, but neither the group nor its inputs.
    let _: fn(&mut Group, Dispatch<'_, 'o>) -> Result<InFlight<'o, LowLatencyPlan>> =
        Group::send_dispatch;
    let _: fn(&mut Group, Combine<'_, 'o>) -> Result<InFlight<'o, ()>> = Group::send_combine;
    let _: fn(InFlight<'o, T>) -> Result<T> = InFlight::receive;
}

/// Each of these types may stand in for the same with a shorter lifetime.
fn covariance<'a>(
    long: (
        PlanOptions<'static>,
        DispatchOptions<'static>,
        CombineOptions<'static>,
        LowLatencyDispatch<'static, 'static>,
        LowLatencyCombine<'static, 'static>,
        InFlight<'static, ()>,
    ),
) -> (
    PlanOptions<'a>,
    DispatchOptions<'a>,
    CombineOptions<'a>,
    LowLatencyDispatch<'a, 'a>,
    LowLatencyCombine<'a, 'a>,
    InFlight<'a, ()>,
) {
    long
}
