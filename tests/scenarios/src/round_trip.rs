//! The least that normal mode can do, for tests whose subject is what happens around the calls.

use anyhow::{Result, ensure};
use ferry::{CombineOptions, DType, DispatchOptions, Group, Plan, PlanOptions, Tensor, bf16};
use ferry_reference::{Routing, Token, combine};
use ferry_test_support::{POISON, Pattern, random_reals};

/// Dispatches rows and combines them unchanged, so each token's result is its row times its number
/// of expert ranks.
pub struct RoundTrip {
    routing: Routing,
    ids: Tensor,
    input: Tensor,
    output: Tensor,
    seed: usize,
}

impl RoundTrip {
    pub fn new(group: &Group, seed: usize, tokens: usize, hidden: usize) -> Result<Self> {
        let routing = Pattern::Messy.routing(seed, &vec![tokens; group.ranks()], 12, 3);
        let (device, rank) = (group.device(), group.rank());
        let rows: Vec<bf16> =
            routing.tokens(rank).flat_map(|token| random_reals((seed, token), hidden)).collect();
        let mut output = device.empty(tokens, hidden, DType::BF16)?;
        output.fill(POISON)?;
        Ok(Self {
            ids: device.upload(routing.ids(rank), tokens, 3)?,
            input: device.upload(&rows, tokens, hidden)?,
            output,
            routing,
            seed,
        })
    }

    pub fn plan(&self, group: &mut Group) -> ferry::Result<Plan> {
        let layout = group.layout(&self.ids, self.routing.experts())?;
        group.plan(&layout, &PlanOptions::default().max_rows(group.ranks() * self.ids.rows()))
    }

    /// Queues both calls. The dispatched rows are dropped while the calls are still queued.
    pub fn queue(&mut self, group: &mut Group, plan: &Plan) -> ferry::Result<()> {
        let mut received = group.lend(plan.rows(), self.input.columns(), DType::BF16)?;
        group.dispatch(plan, &self.input, &mut received, DispatchOptions::default())?;
        group.combine(plan, &received, &mut self.output, CombineOptions::default())
    }

    pub fn verify(&mut self, rank: usize) -> Result<()> {
        let hidden = self.input.columns();
        let result = |token: Token| {
            combine(
                hidden,
                self.routing
                    .expert_ranks(token)
                    .iter()
                    .map(|_| random_reals::<bf16>((self.seed, token), hidden)),
            )
        };
        let expected: Vec<bf16> = self.routing.tokens(rank).flat_map(result).collect();
        ensure!(
            self.output.read::<u8>()? == bytemuck::cast_slice::<_, u8>(&expected),
            "round trip {} is wrong",
            self.seed
        );
        Ok(self.output.fill(POISON)?)
    }

    pub fn check(group: &mut Group, seed: usize) -> Result<()> {
        let mut trip = Self::new(group, seed, 20, 64)?;
        let plan = trip.plan(group)?;
        trip.queue(group, &plan)?;
        group.synchronize()?;
        trip.verify(group.rank())
    }
}
