//! Small calls on two ranks, with their results.
//!
//! There are four experts, two on each rank. Both ranks route their three tokens by `IDS`. A row
//! has one element: 1, 2 and 3 on rank 0, and 11, 12 and 13 on rank 1.

use std::thread;
use std::time::Duration;

use ferry::{
    Cast, CombineOptions, DType, Device, DispatchOptions, Error, Group, GroupOptions, Link,
    LowLatencyCombine, LowLatencyDispatch, LowLatencyOptions, Padding, PlanOptions, Rendezvous,
    Result, Tensor, bf16,
};

const EXPERTS: usize = 4;
const IDS: [i64; 6] = [0, 3, 1, 2, 3, -1];
const WEIGHTS: [f32; 6] = [0.5, 0.25, 0.75, 0.5, 2.0, 0.0];

struct Batch {
    device: Device,
    rank: usize,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
}

impl Batch {
    /// This rank's tokens, each times its factor.
    fn times(&self, factors: [f32; 3]) -> [f32; 3] {
        [0, 1, 2].map(|token| (10 * self.rank + token + 1) as f32 * factors[token])
    }

    fn column(&self, rows: usize) -> Result<Tensor> {
        self.device.upload(&vec![-1.0_f32; rows], rows, 1)
    }
}

fn options() -> GroupOptions {
    let low_latency = LowLatencyOptions::new(3, 1, EXPERTS, 2).element_bytes(4).calls_in_flight(2);
    let options = GroupOptions::default().arena_bytes(1 << 20).staging_bytes(1 << 20);
    options.timeout(Duration::from_secs(30)).link(Link::Tcp).low_latency(low_latency)
}

/// Runs `work` with both ranks on one node, and then with a node for each.
fn on_two_ranks(options: GroupOptions, work: fn(Group, Batch) -> Result<()>) {
    for nodes in [[0, 0], [0, 1]] {
        let run = |rendezvous: Rendezvous| {
            let (device, rank) = (Device::cpu(), rendezvous.rank());
            let group =
                Group::join(&device, rendezvous.on_node(&nodes[rank].to_string()), &options)?;
            assert_eq!((group.rank(), group.ranks(), group.nodes()), (rank, 2, nodes.to_vec()));
            assert_eq!(group.link(), (nodes[1] == 1).then_some(Link::Tcp));
            assert_eq!(group.local_experts(EXPERTS), 2 * rank..2 * rank + 2);
            let x = device.upload(&[1.0, 2.0, 3.0].map(|x| x + 10.0 * rank as f32), 3, 1)?;
            let (ids, weights) = (device.upload(&IDS, 3, 2)?, device.upload(&WEIGHTS, 3, 2)?);
            work(group, Batch { device, rank, x, ids, weights })
        };
        thread::scope(|scope| {
            for rendezvous in Rendezvous::threads(2) {
                scope.spawn(|| run(rendezvous).unwrap());
            }
        });
    }
}

#[test]
fn normal_mode_gives_a_row_per_rank() {
    on_two_ranks(options(), |mut group, batch| {
        let rank = batch.rank;
        let layout = group.layout(&batch.ids, EXPERTS)?;
        assert_eq!(layout.tokens_per_rank().read::<i32>()?, [2, 3]);
        assert_eq!(layout.tokens_per_expert().read::<i32>()?, [1, 1, 1, 2]);
        assert_eq!(layout.token_in_rank().read::<u8>()?, [1, 1, 1, 1, 0, 1]);
        let per_node: &[i32] = if group.link().is_some() { &[2, 3] } else { &[3] };
        assert_eq!(layout.tokens_per_node().read::<i32>()?, per_node);

        let plan = group.plan(&layout, &PlanOptions::default().weights(&batch.weights))?;
        assert_eq!(plan.counts(), Some(&[[2, 2], [2, 4]][rank][..]));
        assert_eq!(plan.source_end().read::<i32>()?, [[2, 4], [3, 6]][rank]);
        assert_eq!(plan.source_token().read::<i32>()?, [&[0, 1][..], &[0, 1, 2]][rank].repeat(2));
        let ids = [&[0, -1, 1, -1][..], &[-1, 1, -1, 0, 1, -1]][rank].repeat(2);
        assert_eq!(plan.topk_idx().read::<i64>()?, ids);
        let weights =
            [&[0.5, 0.0, 0.75, 0.0][..], &[0.0, 0.25, 0.0, 0.5, 2.0, 0.0]][rank].repeat(2);
        assert_eq!(plan.weights().unwrap().read::<f32>()?, weights);
        let sent = group.dispatch_weights(&plan, &batch.weights)?;
        assert_eq!(sent.read::<f32>()?, weights);
        assert_eq!(group.combine_weights(&plan, &sent)?.read::<f32>()?, WEIGHTS);

        let (mut rows, mut scales) =
            (group.lend(plan.rows(), 1, DType::F32)?, batch.column(plan.rows())?);
        assert!(group.is_lent(&rows) && !group.is_lent(&scales));
        let with_scales = DispatchOptions::default().scales(&batch.x, &mut scales);
        group.dispatch(&plan, &batch.x, &mut rows, with_scales)?;
        let arrived = [&[1.0, 2.0, 11.0, 12.0][..], &[1.0, 2.0, 3.0, 11.0, 12.0, 13.0]][rank];
        assert_eq!([rows.read::<f32>()?, scales.read()?], [arrived; 2]);

        let mut sums = batch.column(3)?;
        group.combine(&plan, &rows, &mut sums, CombineOptions::default().bias(&batch.x))?;
        group.barrier()?;
        group.synchronize()?;
        assert_eq!(sums.read::<f32>()?, batch.times([3.0, 3.0, 2.0]));
        let wire_rows = if group.link().is_some() { [3, 2][rank] } else { 0 };
        assert_eq!(group.traffic()?.wire_rows, wire_rows);
        Ok(())
    });
}

#[test]
fn a_graph_replays_a_layer_with_a_row_per_expert() {
    on_two_ranks(options(), |mut group, batch| {
        let (mut rows, mut sums) = (batch.column(9)?, batch.column(3)?);
        let (graph, plan) = batch.device.capture(|| {
            let layout = group.layout(&batch.ids, EXPERTS)?;
            let options = PlanOptions::default().per_expert(4).max_rows(9).weights(&batch.weights);
            let plan = group.plan(&layout, &options)?;
            let zeroed = DispatchOptions::default().padding(Padding::ZeroGaps);
            group.dispatch(&plan, &batch.x, &mut rows, zeroed)?;
            let weighted = CombineOptions::default().weights(plan.weights().unwrap());
            group.combine(&plan, &rows, &mut sums, weighted).map(|()| plan)
        })?;
        assert_eq!(sums.read::<f32>()?, [-1.0; 3]);
        graph.replay()?;
        assert_eq!((plan.rows(), plan.counts()), (9, None));
        assert_eq!(plan.expert_begin().read::<i32>()?, [0, 4, 8]);
        assert_eq!(plan.rows_per_expert().read::<i32>()?, [[2, 2], [2, 4]][batch.rank]);
        let arrived = [
            [1.0, 11.0, 0.0, 0.0, 2.0, 12.0, 0.0, 0.0, -1.0],
            [2.0, 12.0, 0.0, 0.0, 1.0, 3.0, 11.0, 13.0, -1.0],
        ];
        assert_eq!(rows.read::<f32>()?, arrived[batch.rank]);
        assert_eq!(sums.read::<f32>()?, batch.times([0.75, 1.25, 2.0]));

        let zeroed = DispatchOptions::default().padding(Padding::ZeroAll);
        batch.device.overlap(|| group.dispatch(&plan, &batch.x, &mut rows, zeroed))?.wait()?;
        assert_eq!(rows.read_rows::<f32>(8..9)?, [0.0]);
        group.synchronize()
    });
}

#[test]
fn low_latency_calls_pack_rows_whole_or_in_halves() {
    on_two_ranks(options(), |mut group, batch| {
        for is_split in [false, true] {
            let (mut rows, mut sums) = (batch.column(12)?, batch.column(3)?);
            let mut load = batch.device.upload(&[10_i32; 2], 2, 1)?;
            let dispatch = LowLatencyDispatch::new(&batch.x, &batch.ids, EXPERTS, &mut rows);
            let dispatch = dispatch.max_tokens(3).expert_load(&mut load);
            let plan = match is_split {
                true => group.send_dispatch(dispatch)?.receive()?,
                false => group.low_latency_dispatch(dispatch)?,
            };
            assert_eq!(plan.rows_per_expert().read::<i32>()?, [[2, 2], [2, 4]][batch.rank]);
            assert_eq!(load.read::<i32>()?, [[12, 12], [12, 14]][batch.rank]);
            assert_eq!(plan.source_token().read::<i32>()?[..2], [batch.rank as i32; 2]);
            assert_eq!(plan.source_range().read_rows::<i64>(0..1)?, [1, 1 << 32 | 1]);
            let second_expert = [[2.0, 12.0, -1.0, -1.0], [1.0, 3.0, 11.0, 13.0]];
            assert_eq!(rows.read_rows::<f32>(6..10)?, second_expert[batch.rank]);

            let combine = LowLatencyCombine::new(&plan, &rows, &batch.weights, &mut sums);
            match is_split {
                true => group.send_combine(combine.topk_idx(&batch.ids))?.receive()?,
                false => group.low_latency_combine(combine)?,
            }
            assert_eq!(sums.read::<f32>()?, batch.times([0.75, 1.25, 2.0]));
        }
        group.synchronize()
    });
}

#[test]
fn low_latency_dispatch_casts_to_fp8() {
    on_two_ranks(options(), |mut group, batch| {
        let x = batch.device.upload(&[bf16::from_f32(336.0); 3], 3, 1)?;
        for (cast, scale_type, byte, scale) in [
            (Cast::Fp8, DType::F32, 0x7e, (336.0 * (1.0 / 448.0_f32)).to_bits()),
            (Cast::Fp8PowerOfTwo, DType::F32, 0x7a, 1.0_f32.to_bits()),
            (Cast::Fp8Ue8m0, DType::I32, 0x7a, 127),
        ] {
            let mut rows = batch.device.empty(12, 1, DType::F8E4M3)?;
            let mut scales = batch.device.empty(2, 6, scale_type)?;
            let dispatch = LowLatencyDispatch::new(&x, &batch.ids, EXPERTS, &mut rows);
            group.low_latency_dispatch(dispatch.cast(cast, &mut scales))?;
            assert_eq!(rows.read_rows::<u8>(0..2)?, [byte; 2]);
            assert_eq!(scales.read::<u8>()?[..4], scale.to_le_bytes());
        }
        group.synchronize()
    });
}

#[test]
fn a_group_goes_on_after_a_refused_call_and_an_id_out_of_range() {
    on_two_ranks(options(), |mut group, batch| {
        let refused = group.layout(&batch.weights, EXPERTS);
        assert!(matches!(refused, Err(Error::InvalidArgument { .. })), "{refused:?}");
        group.layout(&batch.device.upload(&[0, 7], 1, 2)?, EXPERTS)?;
        let reported =
            Error::ExpertOutOfRange { rank: batch.rank, token: 0, slot: 1, value: 7, experts: 4 };
        assert_eq!(group.synchronize(), Err(reported));
        group.barrier()?;
        group.synchronize()
    });
}

#[test]
fn a_masking_group_goes_on_without_a_rank_that_left() {
    on_two_ranks(options().masking(true), |mut group, batch| {
        if batch.rank == 0 {
            let failed = group.barrier().and_then(|()| group.synchronize());
            assert!(matches!(failed, Err(Error::PeerLeft { peer: 1, .. })), "{failed:?}");
            assert_eq!((group.recover(5)?, group.masked()), (5, vec![1]));
            let layout = group.layout(&batch.ids, EXPERTS)?;
            assert_eq!(group.plan(&layout, &PlanOptions::default())?.rows(), 2);
        }
        Ok(())
    });
}

#[test]
fn tensors_are_written_copied_and_wrapped() -> Result<()> {
    let (device, mut own) = (Device::cpu(), [0_i16; 6]);
    let mut tensor = device.empty(3, 2, DType::I16)?;
    tensor.fill(0xff)?;
    tensor.write_rows(1..2, &[5_i16, 6])?;
    // SAFETY: the array outlives the tensor, and is read only after the copy has ended.
    let mut wrapped = unsafe { device.wrap(own.as_mut_ptr().cast(), [3, 2], [2, 1], DType::I16)? };
    device.time(|| wrapped.copy_from(&tensor))?;
    assert_eq!(own, [-1, -1, 5, 6, -1, -1]);
    let transposed = tensor.transposed();
    assert_eq!((transposed.rows(), transposed.columns(), transposed.strides()), (2, 3, [1, 2]));
    Ok(())
}
