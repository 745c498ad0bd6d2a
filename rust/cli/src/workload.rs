//! From the options to a shape and each rank's routing.

use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ferry::{DType, Device, GroupOptions, LowLatencyOptions, Tensor};
use ferry_reference::{Routing, SCALE_BLOCK, Token, even_split};
use serde::Serialize;

use crate::limits::{MAX_EXPERTS, MAX_HIDDEN, MAX_TOKENS, MAX_TOPK};
use crate::models::{DEEPSEEK_V3, GRANITE_1B, Model};
use crate::options::{Mode, Options, Precision};
use crate::recording::Recording;
use crate::variant::Variant;

/// The tokens of one rank in one low-latency call, unless `--tokens` says otherwise.
pub const DECODE_TOKENS: usize = 128;

/// A command's values for the options that are not given.
pub struct Defaults {
    pub ranks: usize,
    /// The tokens of each rank, unless the routing comes from a file.
    pub tokens: usize,
    /// Whether routing is the built-in recording, unless the options give a shape of their own.
    pub built_in: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Shape {
    pub mode: Mode,
    pub dtype: Precision,
    pub routing: String,
    pub ranks: usize,
    /// The tokens of the rank that has the most.
    pub tokens: usize,
    pub hidden: usize,
    pub experts: usize,
    pub topk: usize,
    /// `None` in low-latency mode.
    #[serde(flatten)]
    pub variant: Option<Variant>,
}

impl Shape {
    /// The type of a dispatched row, and how many scales travel with it.
    pub fn dispatched(&self) -> (DType, usize) {
        match self.dtype {
            Precision::Bf16 => (DType::BF16, 0),
            Precision::Fp8 => (DType::F8E4M3, self.hidden.div_ceil(SCALE_BLOCK)),
        }
    }

    /// The bytes of a dispatched row with its scales.
    pub fn dispatched_bytes(&self) -> usize {
        let (dtype, scale_columns) = self.dispatched();
        self.hidden * dtype.size() + 4 * scale_columns
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, dtype, routing, ranks, tokens, hidden, experts, topk, variant } = self;
        writeln!(
            f,
            "shape     {ranks} ranks x {tokens} tokens, hidden {hidden}, top-{topk} of {experts}, {dtype}, {mode} mode"
        )?;
        writeln!(f, "routing   {routing}")?;
        variant.unwrap_or_default().fmt(f)
    }
}

pub struct Workload {
    pub shape: Shape,
    pub routing: Routing,
    /// By rank: `[tokens, topk]`.
    weights: Vec<Vec<f32>>,
}

impl Workload {
    pub fn new(options: &Options, defaults: &Defaults) -> Result<Self> {
        let variant = options
            .variant
            .resolve(options.mode == Mode::LowLatency, options.dtype == Precision::Fp8)?;
        let workload = Self::route(options, defaults)?;
        Ok(Self { shape: Shape { variant, ..workload.shape }, ..workload })
    }

    fn route(options: &Options, defaults: &Defaults) -> Result<Self> {
        let ranks = options.placement.ranks.unwrap_or(defaults.ranks);
        let tokens = options.tokens.unwrap_or(defaults.tokens);
        let asked = |value: Option<usize>, of_model: fn(Model) -> usize| {
            value.or(options.model.map(of_model))
        };
        let (experts, topk) = (
            asked(options.experts, |model| model.experts),
            asked(options.topk, |model| model.topk),
        );
        let hidden = asked(options.hidden, |model| model.hidden);

        if let Some(path) = &options.routing {
            let name = path.display().to_string();
            let load = || {
                let recording = Recording::open(path)?.checked(experts, topk, hidden)?;
                let all = recording.ids.len() / recording.topk;
                let tokens_of =
                    |rank| even_split(all, ranks, rank).take(options.tokens.unwrap_or(all));
                let most = tokens_of(0).len();
                ensure!(
                    most <= MAX_TOKENS,
                    "a rank's share is {most} tokens, but must be at most {MAX_TOKENS}"
                );
                Ok(Self::split(options, &name, &recording, ranks, tokens_of))
            };
            return load().with_context(|| name.clone());
        }
        let tokens_of = |rank| rank * tokens..(rank + 1) * tokens;
        if defaults.built_in && experts.is_none() && topk.is_none() {
            let recording = Recording::built_in()?.checked(None, None, hidden)?;
            return Ok(Self::split(
                options,
                "built-in, from granite-3.1-1b-a400m",
                &recording,
                ranks,
                tokens_of,
            ));
        }
        let experts = experts.unwrap_or(DEEPSEEK_V3.experts);
        let topk = topk.unwrap_or(DEEPSEEK_V3.topk.min(experts));
        ensure!(
            topk <= experts,
            "top-{topk} needs at least {topk} experts, and there are {experts}"
        );
        let recording =
            Recording::uniform(ranks * tokens, experts, topk, hidden.unwrap_or(DEEPSEEK_V3.hidden));
        Ok(Self::split(options, "uniform", &recording, ranks, tokens_of))
    }

    /// Gives each rank the recording's tokens that `tokens_of` names. Past its end, it repeats.
    fn split<I: ExactSizeIterator<Item = usize>>(
        options: &Options,
        name: &str,
        recording: &Recording,
        ranks: usize,
        tokens_of: impl Fn(usize) -> I,
    ) -> Self {
        let (topk, experts) = (recording.topk, recording.experts.unwrap_or(1));
        let slots = |rank| {
            tokens_of(rank)
                .flat_map(|token| token * topk..(token + 1) * topk)
                .map(|slot| slot % recording.ids.len())
        };
        let weight = |slot: usize| {
            recording.weights.as_ref().map_or(1.0 / topk as f32, |weights| weights[slot])
        };
        Self {
            shape: Shape {
                mode: options.mode,
                dtype: options.dtype,
                routing: name.to_owned(),
                ranks,
                tokens: tokens_of(0).len(),
                hidden: recording.hidden.unwrap_or(GRANITE_1B.hidden),
                experts,
                topk,
                variant: None,
            },
            routing: Routing::new(
                experts,
                topk,
                (0..ranks)
                    .map(|rank| slots(rank).map(|slot| recording.ids[slot]).collect())
                    .collect(),
            ),
            weights: (0..ranks).map(|rank| slots(rank).map(weight).collect()).collect(),
        }
    }

    /// The workload with only this range of each rank's tokens, cut short where a rank has fewer.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let Shape { ranks, experts, topk, .. } = self.shape;
        let slots = |rank| {
            let count = self.routing.token_count(rank);
            tokens.start.min(count) * topk..tokens.end.min(count) * topk
        };
        Self {
            shape: Shape { tokens: slots(0).len() / topk, ..self.shape.clone() },
            routing: Routing::new(
                experts,
                topk,
                (0..ranks).map(|rank| self.routing.ids(rank)[slots(rank)].to_vec()).collect(),
            ),
            weights: (0..ranks).map(|rank| self.weights[rank][slots(rank)].to_vec()).collect(),
        }
    }

    pub fn weights(&self, token: Token) -> &[f32] {
        &self.weights[token.rank][token.index * self.shape.topk..][..self.shape.topk]
    }

    /// The ids and the weights of `rank`.
    pub fn upload(&self, device: &Device, rank: usize) -> Result<(Tensor, Tensor)> {
        let (tokens, topk) = (self.routing.token_count(rank), self.shape.topk);
        Ok((
            device.upload(self.routing.ids(rank), tokens, topk)?,
            device.upload(&self.weights[rank], tokens, topk)?,
        ))
    }

    /// The group's options for normal mode, and the size of an arena for a few lent (zero-copy)
    /// tensors that have `lent_bytes` in all.
    pub fn normal_options(&self, lent_bytes: usize) -> (GroupOptions, usize) {
        // This much staging is enough however the ranks form nodes. It is set only where rows are
        // so large that the default might be less.
        let least = 20 * self.shape.ranks * self.shape.hidden;
        let staging = (least > (self.shape.ranks * (384 << 10)).max(32 << 20)).then_some(least);
        (
            staging.into_iter().fold(GroupOptions::default(), GroupOptions::staging_bytes),
            lent_bytes.saturating_add(4096),
        )
    }

    /// The group's options for low-latency mode, and the size of an arena for one packed tensor.
    pub fn low_latency_options(&self, max_tokens: usize) -> Result<(GroupOptions, usize)> {
        let Shape { ranks, hidden, experts, topk, .. } = self.shape;
        let room = LowLatencyOptions::new(max_tokens, hidden, experts, topk);
        Ok((GroupOptions::default().low_latency(room), room.lent_bytes(ranks)?))
    }

    /// The bytes of all ranks' tokens in BF16.
    pub fn token_bytes(&self) -> usize {
        self.routing.all_tokens().count() * 2 * self.shape.hidden
    }

    /// The rank of each row that `token` gets in normal mode.
    pub fn rank_of_each_row(&self, token: Token) -> Vec<usize> {
        let routing = &self.routing;
        if !self.shape.variant.is_some_and(Variant::is_per_expert) {
            return routing.expert_ranks(token);
        }
        routing.experts_of(token).into_iter().map(|expert| routing.rank_of(expert)).collect()
    }

    /// The rows that each rank receives in normal mode.
    pub fn received_rows(&self) -> Vec<usize> {
        let mut rows = vec![0; self.shape.ranks];
        self.routing
            .all_tokens()
            .flat_map(|token| self.rank_of_each_row(token))
            .for_each(|rank| rows[rank] += 1);
        rows
    }

    /// The most rows that a rank could receive with any routing of this shape.
    pub fn worst_case_rows(&self) -> usize {
        let Shape { ranks, tokens, experts, topk, variant, .. } = self.shape;
        let is_per_expert = variant.is_some_and(Variant::is_per_expert);
        ranks * tokens * if is_per_expert { topk.min(experts.div_ceil(ranks)) } else { 1 }
    }
}

impl Recording {
    fn uniform(tokens: usize, experts: usize, topk: usize, hidden: usize) -> Self {
        let (mut random, mut deck) = (Rng::with_seed(1), (0..experts as i64).collect::<Vec<_>>());
        let draw = |index: usize| {
            deck.swap(index % topk, random.usize(index % topk..experts));
            deck[index % topk]
        };
        let ids = (0..tokens * topk).map(draw).collect();
        let weights = (0..tokens * topk).map(|_| 2.0 * random.f32() / topk as f32).collect();
        Self { topk, ids, weights: Some(weights), experts: Some(experts), hidden: Some(hidden) }
    }

    /// Overrides the recording's metadata with the options, and checks its ids and sizes.
    fn checked(
        self,
        experts: Option<usize>,
        topk: Option<usize>,
        hidden: Option<usize>,
    ) -> Result<Self> {
        let within = |what: &str, value: usize, most: usize| {
            ensure!((1..=most).contains(&value), "{what} is {value}, but must be from 1 to {most}");
            Ok(value)
        };
        within("its top-k", self.topk, MAX_TOPK)?;
        let asked = topk.unwrap_or(self.topk);
        ensure!(asked == self.topk, "its top-k is {}, and the options ask for {asked}", self.topk);
        let named =
            self.ids.iter().max().map_or(1, |&id| id.clamp(0, MAX_EXPERTS as i64 - 1) as usize + 1);
        let experts = within(
            "its number of experts",
            experts.or(self.experts).unwrap_or(named),
            MAX_EXPERTS,
        )?;
        for (index, id) in self.ids.iter().enumerate() {
            let (token, slot) = (index / self.topk, index % self.topk);
            ensure!(
                (-1..experts as i64).contains(id),
                "token {token}, slot {slot} names expert {id}, but there are {experts}"
            );
        }
        let hidden = hidden
            .or(self.hidden)
            .map(|hidden| within("its hidden size", hidden, MAX_HIDDEN))
            .transpose()?;
        Ok(Self { experts: Some(experts), hidden, ..self })
    }
}
