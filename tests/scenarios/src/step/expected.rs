//! A step's random inputs, and what the reference says of its outputs.

use ferry::ScaleLayout;
use ferry_reference::{
    PackedExpert, Real, Routing, Token, combine_fp8, low_latency_combine, low_latency_node_sums,
    node_sums, tiled_index,
};
use ferry_test_support::{
    Slab, id_bytes, random_bytes, random_reals, random_weights, rng, with_real,
};

use super::{CombineIds, Form, READY, Step};
use crate::casts::{cast_row, global_scale, real_row};

impl Step {
    /// Gives `slab` the inputs and the expected outputs for `seed`. Returns whether this rank has
    /// ids out of range.
    pub fn describe(&self, slab: &mut Slab, seed: usize) -> bool {
        let s = self.scenario;
        let routing = s.routing(seed).without(&self.masked);
        let packed = routing.packed(self.rank);
        self.describe_dispatch(slab, seed, &routing, &packed);
        with_real!(s.combined, T => self.describe_combine::<T>(slab, seed, &routing, &packed));
        !routing.out_of_range(self.rank).is_empty()
    }

    fn input_row(&self, seed: usize, token: Token) -> Vec<u8> {
        let s = self.scenario;
        match s.form {
            Form::Cast(_) => real_row(s.input, s.hidden, seed, token),
            _ => random_bytes((seed, token), s.hidden * s.input.size()),
        }
    }

    /// A token's row and scale words as they arrive.
    fn arrival(&self, seed: usize, token: Token) -> (Vec<u8>, Vec<u32>) {
        let s = self.scenario;
        let format = match s.form {
            Form::AsIs => return (self.input_row(seed, token), Vec::new()),
            Form::Scaled(columns) => {
                let mut random = rng(("scales", seed, token));
                return (
                    self.input_row(seed, token),
                    (0..columns).map(|_| random.u32(..)).collect(),
                );
            }
            Form::Cast(format) => format,
        };
        let cast = cast_row(format, s.input, s.hidden, seed, token);
        (cast.values, cast.scale_words)
    }

    fn describe_dispatch(
        &self,
        slab: &mut Slab,
        seed: usize,
        routing: &Routing,
        packed: &[PackedExpert],
    ) {
        let (s, tensors, [rows_per_expert, source_token, source_range]) =
            (self.scenario, &self.dispatch, &self.tables);
        let capacity = s.ranks * s.max_tokens;
        slab.ignore(&tensors.wait_ns, 0..if s.timed { s.ranks } else { 0 });
        slab.give(&tensors.ids, 0, &id_bytes(s.routing(seed).ids(self.rank), s.id_type));
        slab.give(&tensors.global_scale, 0, &[global_scale(self.rank)]);
        let payload = |token: Token| random_bytes(("payload", seed, token), 4 * s.payload_words);
        for token in routing.tokens(self.rank) {
            slab.give(&tensors.payload[0], token.index, &payload(token));
            slab.give(&tensors.input, token.index, &self.input_row(seed, token));
            if let Form::Scaled(_) = s.form {
                slab.give(&tensors.input_scales, token.index, &self.arrival(seed, token).1);
            }
        }
        for (local, expert) in packed.iter().enumerate() {
            let (first, count) = (local * capacity, expert.rows.len());
            let (rows, scales): (Vec<_>, Vec<_>) =
                expert.rows.iter().map(|&token| self.arrival(seed, token)).unzip();
            slab.expect(&tensors.output, first, &rows.concat());
            let columns = tensors.input_scales.columns();
            for (row, words) in scales.iter().enumerate() {
                slab.expect(&tensors.payload[1], first + row, &payload(expert.rows[row]));
                for (column, &word) in words.iter().enumerate() {
                    let index = match s.scale_layout {
                        ScaleLayout::Columns => (local * columns + column) * capacity + row,
                        ScaleLayout::Rows => (first + row) * columns + column,
                        _ => tiled_index(
                            local * capacity.next_multiple_of(128) + row,
                            column,
                            columns,
                        ),
                    };
                    slab.expect_word(&tensors.scales, index, word);
                }
            }
            if s.counts_arrivals {
                slab.start_with(&tensors.arrived, local, &[0]);
                slab.expect(&tensors.arrived, local, &[capacity as i32 + 1]);
            }
            slab.start_with(&tensors.expert_load, local, &[1000 * local as i32]);
            slab.expect(&tensors.expert_load, local, &[(1000 * local + count) as i32]);
            slab.expect(rows_per_expert, local, &[count as i32]);
            slab.expect(
                source_token,
                local,
                &expert.rows.iter().map(|token| token.index as i32).collect::<Vec<_>>(),
            );
            slab.ignore(source_token, first + count..first + capacity);
            slab.expect(source_range, local, &expert.source_range);
        }
    }

    /// What this rank's combine is given, or goes by if it is given no ids. Ids on masked ranks and
    /// out of range are still there.
    fn combine_ids(&self, seed: usize) -> Vec<i64> {
        let (s, weights) = (self.scenario, &self.combine.weights);
        let mut random = rng(("combine's ids", seed, self.rank));
        let mut ids = Vec::new();
        for (token, own) in
            s.routing(seed).ids(self.rank).chunks(s.topk).take(weights.rows()).enumerate()
        {
            ids.extend((0..weights.columns()).map(|slot| match s.combine_ids {
                CombineIds::Thinned if random.bool() => -1,
                CombineIds::Redrawn { .. } if token % 3 < 2 => own[random.usize(..s.topk)],
                _ => own.get(slot).copied().unwrap_or(-1),
            }));
        }
        ids
    }

    fn describe_combine<T: Real>(
        &self,
        slab: &mut Slab,
        seed: usize,
        routing: &Routing,
        packed: &[PackedExpert],
    ) {
        let (s, tensors) = (self.scenario, &self.combine);
        let row = |token: Token, expert: usize| random_reals::<T>((seed, token, expert), s.hidden);
        for (local, expert) in routing.local_experts(self.rank).enumerate() {
            let rows: Vec<T> =
                packed[local].rows.iter().flat_map(|&token| row(token, expert)).collect();
            slab.give(&tensors.input, local * s.ranks * s.max_tokens, &rows);
            let Some(block_rows) = s.ready_rows else { continue };
            let blocks = (s.ranks * s.max_tokens).div_ceil(block_rows);
            let counter = |block| READY - u32::from(block * block_rows >= packed[local].rows.len());
            slab.give(
                &tensors.counters,
                local * blocks,
                &(0..blocks).map(counter).collect::<Vec<_>>(),
            );
        }
        let (mut ids, terms) = (vec![Vec::new(); s.ranks], tensors.weights.columns());
        ids[self.rank] = self.combine_ids(seed);
        if let Some(given) = &tensors.ids {
            slab.give(given, 0, &id_bytes(&ids[self.rank], s.id_type));
        }
        let remaining = Routing::new(s.experts, terms, ids).without(&self.masked);
        for token in remaining.tokens(self.rank) {
            let weights = random_weights((seed, token), terms);
            slab.give(&tensors.weights, token.index, &weights);
            let row_of = |expert| row(token, expert);
            let result: Vec<T> = match &self.summing_nodes {
                Some(nodes) if s.returns_fp8 => {
                    let sums = node_sums(&remaining, nodes, token, s.hidden, &weights, row_of);
                    combine_fp8(s.hidden, &[], sums.into_iter().map(|sum| (1.0, sum)))
                }
                None if s.returns_fp8 => {
                    let slots = remaining.routed_slots(token);
                    combine_fp8(
                        s.hidden,
                        &[],
                        slots.map(|(slot, expert)| (weights[slot], row_of(expert))),
                    )
                }
                Some(nodes) => {
                    low_latency_node_sums(&remaining, nodes, token, s.hidden, &weights, row_of)
                }
                None => low_latency_combine(&remaining, token, s.hidden, &weights, row_of),
            };
            slab.expect(&tensors.output, token.index, &result);
        }
    }
}
