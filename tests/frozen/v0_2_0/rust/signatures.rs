//! The new types' traits, and every new function, assigned to a pointer of its released type.
#![allow(dead_code)]

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::Duration;

use ferry::{
    Cast, CombineOptions, DType, DispatchOptions, Error, ExpertMap, Group, GroupOptions, HeldBytes,
    LowLatencyCombine, LowLatencyDispatch, LowLatencyOptions, Placement, Plan, PlanOptions, Ready,
    Rendezvous, Result, ReturnPath, RowFormat, ScaleLayout, Straggler, Tensor,
};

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
    ExpertMap: [Clone + Debug + PartialEq + Eq];
    HeldBytes: [Clone + Copy + Debug + PartialEq + Eq];
    Placement: [Debug];
    Ready<'_>: [Clone + Copy + Debug];
    ReturnPath: [Clone + Copy + Debug + Default + Display + PartialEq + Eq + FromStr<Err = Error>];
    RowFormat: [Clone + Copy + Debug + Display + PartialEq + Eq];
    ScaleLayout: [Clone + Copy + Debug + Default + PartialEq + Eq];
    Straggler: [Clone + Copy + Debug + PartialEq + Eq];
}

fn group(held: HeldBytes, straggler: Straggler) {
    let _: fn(&str) -> Result<Rendezvous> = Rendezvous::invited;
    let _: fn(Rendezvous, usize, usize) -> Rendezvous = Rendezvous::without;
    let _: [fn(GroupOptions, bool) -> GroupOptions; 2] =
        [GroupOptions::invariant, GroupOptions::needs_majority];
    let _: fn(&Group, usize) -> Result<String> = Group::invite;
    let _: fn(&mut Group, u64) -> Result<Vec<usize>> = Group::admit;
    let _: fn(&Group) -> u64 = Group::first_step;
    let _: fn(&mut Group, &[usize]) -> Result<()> = Group::remove;
    let _: fn(&Group) -> Result<Vec<Duration>> = Group::waits;
    let _: fn(&mut Group) -> Result<Option<Straggler>> = Group::straggler;
    let _: (usize, Duration) = (straggler.rank, straggler.delay);

    let _: [fn(&mut Group) -> Result<()>; 2] = [Group::suspend, Group::resume];
    let _: fn(&Group) -> bool = Group::is_suspended;
    let _: fn(&Group) -> HeldBytes = Group::memory;
    let _: fn(&HeldBytes) -> usize = HeldBytes::on_device;
    let HeldBytes { signals, staging, eager, low_latency, arena, wire, heap, pinned, .. } = held;
    let _: [usize; 8] = [signals, staging, eager, low_latency, arena, wire, heap, pinned];
}

fn formats(cast: Cast) -> RowFormat {
    let _: [fn(RowFormat) -> DType; 2] = [RowFormat::dtype, RowFormat::scale_dtype];
    let _: [fn(RowFormat, usize) -> usize; 2] = [RowFormat::columns, RowFormat::scale_columns];
    let _ = [ScaleLayout::Columns, ScaleLayout::Rows, ScaleLayout::Tiles];
    cast
}

fn normal_mode<'a>() {
    type Dispatch<'a> = DispatchOptions<'a>;

    let _: fn(
        &mut Group,
        &Tensor,
        usize,
        &PlanOptions,
        &Tensor,
        &mut Tensor,
        Dispatch,
    ) -> Result<Plan> = Group::plan_and_dispatch;
    let _: fn(&Plan) -> Option<&Tensor> = Plan::dropped_rows;
    let _: fn(PlanOptions<'a>, usize) -> PlanOptions<'a> = PlanOptions::max_tokens;
    let _: fn(PlanOptions<'a>) -> PlanOptions<'a> = PlanOptions::drop_overflow;
    let _: fn(Dispatch<'a>, RowFormat, &'a mut Tensor) -> Dispatch<'a> = Dispatch::cast;
    let _: fn(Dispatch<'a>, &'a Tensor) -> Dispatch<'a> = Dispatch::global_scale;
    let _: fn(Dispatch<'a>) -> Dispatch<'a> = Dispatch::tiled_scales;
    let _: fn(Dispatch<'a>, &'a Tensor, &'a mut Tensor) -> Dispatch<'a> = Dispatch::payload;
    let _: [fn(CombineOptions<'a>) -> CombineOptions<'a>; 2] =
        [CombineOptions::round_once, CombineOptions::fp8];
}

fn low_latency_mode<'i, 'o>(long: Ready<'static>) -> Ready<'i> {
    type Dispatch<'i, 'o> = LowLatencyDispatch<'i, 'o>;
    type Combine<'i, 'o> = LowLatencyCombine<'i, 'o>;

    let _: fn(LowLatencyOptions, ReturnPath) -> LowLatencyOptions = LowLatencyOptions::return_path;
    let _: fn(Dispatch<'i, 'o>, ScaleLayout) -> Dispatch<'i, 'o> = Dispatch::scale_layout;
    let _: fn(Dispatch<'i, 'o>, &'i Tensor) -> Dispatch<'i, 'o> = Dispatch::global_scale;
    let _: fn(Dispatch<'i, 'o>, &'i Tensor, &'o mut Tensor) -> Dispatch<'i, 'o> = Dispatch::payload;
    let _: fn(Dispatch<'i, 'o>, &'o mut Tensor) -> Dispatch<'i, 'o> = Dispatch::arrived;
    let _: fn(Combine<'i, 'o>) -> Combine<'i, 'o> = Combine::fp8;
    let _: fn(Combine<'i, 'o>, Ready<'i>) -> Combine<'i, 'o> = Combine::when_ready;
    let _: fn(&'i Tensor, u32) -> Ready<'i> = Ready::new;
    let _: [fn(Ready<'i>, usize) -> Ready<'i>; 2] = [Ready::block_rows, Ready::sms];
    long
}

fn balance() {
    let _: fn(usize, Vec<Vec<usize>>) -> Result<ExpertMap> = ExpertMap::new;
    let _: fn(usize, usize) -> Result<ExpertMap> = ExpertMap::in_order;
    let _: fn(&[f64], &[usize], usize) -> Result<ExpertMap> = ExpertMap::balanced;
    let _: fn(&str) -> Result<ExpertMap> = ExpertMap::from_json;
    let _: fn(&ExpertMap) -> String = ExpertMap::to_json;
    let _: [fn(&ExpertMap) -> usize; 2] = [ExpertMap::experts, ExpertMap::slots_per_rank];
    let _: fn(&ExpertMap) -> &[Vec<usize>] = ExpertMap::slots;
    let _: fn(&ExpertMap, &[f64], &[usize]) -> Result<Vec<f64>> = ExpertMap::load_per_rank;
    let _: fn(&Placement) -> &ExpertMap = Placement::map;
    let _: fn(&Placement) -> usize = Placement::expert_slots;
    let _: fn(&mut Placement, &ExpertMap) -> Result<()> = Placement::set;

    let _: fn(&Group, &ExpertMap) -> Result<Placement> = Group::placement;
    let _: fn(&mut Group, &Placement, &Tensor, &mut Tensor) -> Result<()> = Group::place;
    let _: fn(&mut Group, &ExpertMap, &ExpertMap, &Tensor, &mut Tensor) -> Result<()> =
        Group::move_experts;
    let _: fn(&mut Group, &Tensor, usize, &mut Tensor, &mut Tensor, &mut Tensor) -> Result<()> =
        Group::balance;
    let _: [fn(&mut Group, &Tensor, usize, &Tensor, &mut Tensor) -> Result<()>; 2] =
        [Group::fetch_weights, Group::reduce_gradients];
}
