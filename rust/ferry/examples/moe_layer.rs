use ferry::{CombineOptions, DType, Device, DispatchOptions, Group, GroupOptions};
use ferry::{PlanOptions, Rendezvous};

const EXPERTS: usize = 4;
const HIDDEN: usize = 2;

/// One rank's part in one MoE layer: three tokens, each to two experts.
fn layer(rendezvous: Rendezvous) -> ferry::Result<Vec<f32>> {
    let device = Device::from_env(0)?;
    let mut group = Group::join(&device, rendezvous, &GroupOptions::default())?;
    let tokens = device.upload(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], 3, HIDDEN)?;
    let topk_idx = device.upload(&[0_i32, 3, 1, 2, 3, -1], 3, 2)?;
    let topk_weights = device.upload(&[0.5_f32, 0.5, 0.75, 0.25, 1.0, 0.0], 3, 2)?;

    let layout = group.layout(&topk_idx, EXPERTS)?;
    let plan = group.plan(&layout, &PlanOptions::default().per_expert(1).weights(&topk_weights))?;
    let mut rows = device.empty(plan.rows(), HIDDEN, DType::F32)?;
    group.dispatch(&plan, &tokens, &mut rows, DispatchOptions::default())?;

    // A stand-in for the experts: expert e multiplies its rows by e + 1.
    let begin = plan.expert_begin().read::<i32>()?;
    let mut values = rows.read::<f32>()?;
    for (local, expert) in group.local_experts(EXPERTS).enumerate() {
        let own = begin[local] as usize * HIDDEN..begin[local + 1] as usize * HIDDEN;
        values[own].iter_mut().for_each(|value| *value *= expert as f32 + 1.0);
    }
    rows.write(&values)?;

    let mut result = device.empty(3, HIDDEN, DType::F32)?;
    let weighted = CombineOptions::default().weights(plan.weights().expect("they were sent"));
    group.combine(&plan, &rows, &mut result, weighted)?;
    group.synchronize()?;
    result.read()
}

fn main() -> ferry::Result<()> {
    let ranks: Vec<_> = (Rendezvous::threads(2).into_iter())
        .map(|rendezvous| std::thread::spawn(|| layer(rendezvous)))
        .collect();
    for rank in ranks {
        let result = rank.join().expect("the rank does not panic")?;
        assert_eq!(result, [2.5, 5.0, 6.75, 9.0, 20.0, 24.0]);
        println!("{result:?}");
    }
    Ok(())
}
