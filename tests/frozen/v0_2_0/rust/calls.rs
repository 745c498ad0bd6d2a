//! Small calls on two ranks of one node, with their results.
//!
//! There are four experts, two on each rank. Both ranks route their three tokens by `IDS`.

use std::thread;
use std::time::Duration;

use ferry::{
    CombineOptions, DType, Device, DispatchOptions, ExpertMap, Group, GroupOptions, Link,
    PlanOptions, Rendezvous, Result, ReturnPath, RowFormat, ScaleLayout, Tensor,
};

const EXPERTS: usize = 4;
const IDS: [i64; 6] = [0, 3, 1, 2, 3, -1];

/// `work` gets the group, its device, and `IDS` on that device.
fn on_two_ranks(options: GroupOptions, work: fn(Group, &Device, &Tensor) -> Result<()>) {
    let options = options.arena_bytes(1 << 20).timeout(Duration::from_secs(30));
    let run = |rendezvous: Rendezvous| {
        let device = Device::cpu();
        work(Group::join(&device, rendezvous, &options)?, &device, &device.upload(&IDS, 3, 2)?)
    };
    thread::scope(|scope| {
        for rendezvous in Rendezvous::threads(2) {
            scope.spawn(|| run(rendezvous).unwrap());
        }
    });
}

#[test]
fn a_dispatch_casts_its_rows() {
    on_two_ranks(GroupOptions::default(), |mut group, device, ids| {
        let (x, options) = (device.upload(&[3.0_f32; 3 * 128], 3, 128)?, PlanOptions::default());
        for (format, byte, scale) in [
            (RowFormat::Mxfp8, 0x7c, 120),
            (RowFormat::Nvfp4, 0x77, 0x30),
            (RowFormat::Mxfp4, 0x77, 126),
        ] {
            let mut rows = device.empty(6, format.columns(128), format.dtype())?;
            let mut scales = device.empty(6, format.scale_columns(128), format.scale_dtype())?;
            let cast = DispatchOptions::default().cast(format, &mut scales);
            group.plan_and_dispatch(ids, EXPERTS, &options, &x, &mut rows, cast)?;
            assert_eq!(rows.read_rows::<u8>(0..1)?, vec![byte; format.columns(128)]);
            assert_eq!(scales.read::<u8>()?[..4], [scale; 4]);
        }
        group.synchronize()
    });
}

#[test]
fn a_placement_moves_experts_and_maps_ids() {
    on_two_ranks(GroupOptions::default(), |mut group, device, ids| {
        let (rank, old) = (group.rank(), ExpertMap::in_order(EXPERTS, 2)?);
        let new = ExpertMap::from_json(
            r#"{"format":"ferry-placement","version":1,"experts":4,"slots":[[0,1,2],[0,2,3]]}"#,
        )?;
        let own = device.upload(&[[0_i32, 1], [2, 3]][rank], 2, 1)?;
        let mut moved = device.empty(3, 1, DType::I32)?;
        group.move_experts(&old, &new, &own, &mut moved)?;
        assert_eq!(moved.read::<i32>()?, [[0, 1, 2], [0, 2, 3]][rank]);

        let (placement, mut slots) = (group.placement(&new)?, device.empty(3, 2, DType::I64)?);
        group.place(&placement, ids, &mut slots)?;
        assert_eq!(slots.read::<i64>()?, [[0, 5, 1, 4, 5, -1], [3, 5, 1, 2, 5, -1]][rank]);
        group.synchronize()
    });
}

#[test]
fn a_copy_gets_its_experts_weights_and_returns_its_gradients() {
    on_two_ranks(GroupOptions::default(), |mut group, device, ids| {
        let (rank, mut slots) = (group.rank(), device.empty(3, 2, DType::I64)?);
        let mut mapping = device.empty(2, 1, DType::I32)?;
        let mut load = device.empty(2, 1, DType::I32)?;
        group.balance(ids, EXPERTS, &mut slots, &mut mapping, &mut load)?;
        assert_eq!([mapping.read::<i32>()?, load.read()?], [[3, -1], [5, 5]]);

        let mut own = device.upload(&[rank as f32 + 1.0; 8], 2, 4)?;
        let mut copies = device.upload(&[0.0_f32; 4], 1, 4)?;
        group.fetch_weights(&mapping, EXPERTS, &own, &mut copies)?;
        assert_eq!(copies.read::<f32>()?, [[2.0; 4], [0.0; 4]][rank]);
        group.reduce_gradients(&mapping, EXPERTS, &copies, &mut own)?;
        assert_eq!(own.read_rows::<f32>(1..2)?, [[1.0; 4], [4.0; 4]][rank]);
        group.synchronize()
    });
}

#[test]
fn an_invariant_group_adds_in_slot_order() {
    on_two_ranks(GroupOptions::default().invariant(true), |mut group, device, _| {
        // In `f32`, 2^24 + 1 is 2^24. So only a sum in slot order gives 3.
        let weights = device.upload(&[16_777_216.0_f32, 1.0, -16_777_216.0, 3.0], 1, 4)?;
        let (x, ids) = (device.upload(&[1.0_f32], 1, 1)?, device.upload(&[3_i64, 0, 1, 2], 1, 4)?);
        let mut rows = device.empty(4, 1, DType::F32)?;
        let mut sum = device.empty(1, 1, DType::F32)?;
        let options = PlanOptions::default().per_expert(1).weights(&weights);
        let plain = DispatchOptions::default();
        let plan = group.plan_and_dispatch(&ids, EXPERTS, &options, &x, &mut rows, plain)?;
        let weighted = CombineOptions::default().weights(plan.weights().unwrap());
        group.combine(&plan, &rows, &mut sum, weighted)?;
        assert_eq!(sum.read::<f32>()?, [3.0]);
        group.synchronize()
    });
}

#[test]
fn enums_have_their_names_and_defaults() {
    let paths = [ReturnPath::Direct, ReturnPath::Rail, ReturnPath::NodeSums];
    for (path, name) in paths.into_iter().zip(["direct", "rail", "node-sums"]) {
        assert_eq!(path.to_string(), name);
        assert_eq!(name.parse::<ReturnPath>(), Ok(path));
    }
    assert_eq!(Link::Libfabric.to_string(), "libfabric");
    assert_eq!("libfabric".parse::<Link>(), Ok(Link::Libfabric));
    assert_eq!(ReturnPath::default(), ReturnPath::Direct);
    assert_eq!(ScaleLayout::default(), ScaleLayout::Columns);
}
