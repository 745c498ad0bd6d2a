//! From the options to a shape, and to where each rank's routing is to come from.
//!
//! An [`Outline`] is quick to make however large the job is. The command checks it against the
//! limits, the memory and the other ranks before it builds the [`Workload`].

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use ferry::interop::diagnostics::default_return_path;
use ferry_reference::{Routing, even_split};

use crate::limits::{MAX_ROWS, MAX_TOKENS};
use crate::models::{DEEPSEEK_V3, GRANITE_1B, Model};
use crate::options::{Mode, Options, Precision};
use crate::preflight::Term;
use crate::recording::{Part, Recording};
use crate::variant::Variant;
use crate::workload::{Shape, Workload};

/// The rows of a larger job are estimated from this many of its tokens.
const SAMPLE_TOKENS: usize = 1 << 14;

/// A command's values for the options that are not given.
pub struct Defaults {
    pub ranks: usize,
    /// The tokens of each rank, unless the routing comes from a file.
    pub tokens: usize,
    /// Whether routing is the built-in recording, unless the options give a shape of their own.
    pub built_in: bool,
}

pub struct Outline {
    pub shape: Shape,
    /// `None` for uniform routing.
    recording: Option<Recording>,
    /// By rank: its tokens of the recording, which repeats past its end.
    shares: Vec<Range<usize>>,
}

/// What one rank has to do.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Its own tokens.
    pub tokens: f64,
    /// The rows that it receives. In low-latency mode a token has a row for each of its experts.
    pub rows: f64,
}

impl Outline {
    pub fn new(options: &Options, defaults: &Defaults) -> Result<Self> {
        let variant = options
            .variant
            .resolve(options.mode == Mode::LowLatency, options.dtype != Precision::Bf16)?;
        let return_path = match options.return_path {
            Some(_) if variant.is_some() => bail!("--return-path is for low-latency mode"),
            None if variant.is_none() => default_return_path()?,
            path => path.unwrap_or_default(),
        };
        let ranks = options.common.ranks.unwrap_or(defaults.ranks);
        let tokens = options.tokens.unwrap_or(defaults.tokens);
        let asked = |value: Option<usize>, of_model: fn(Model) -> usize| {
            value.or(options.model.map(of_model))
        };
        let (experts, topk) = (
            asked(options.experts, |model| model.experts),
            asked(options.topk, |model| model.topk),
        );
        let hidden = asked(options.hidden, |model| model.hidden);
        let shape = |routing: &str, tokens, [hidden, experts, topk]: [usize; 3], part| Shape {
            mode: options.mode,
            dtype: options.dtype,
            routing: routing.to_owned(),
            part,
            ranks,
            tokens,
            hidden,
            experts,
            topk,
            variant,
            return_path,
            fp8_combine: options.fp8_combine,
            balance: options.balance,
        };
        let recorded = |name: &str, recording: Recording, shares: Vec<Range<usize>>| {
            let hidden = recording.hidden.unwrap_or(GRANITE_1B.hidden);
            let sizes = [hidden, recording.experts.unwrap_or(1), recording.topk];
            let shape = shape(name, shares[0].len(), sizes, recording.part.clone());
            Self { shape, recording: Some(recording), shares }
        };

        if let Some(path) = &options.routing {
            let name = path.display().to_string();
            let load = || {
                let recording =
                    Recording::open(path, &options.part)?.checked(experts, topk, hidden)?;
                let all = recording.ids.len() / recording.topk;
                let share =
                    |rank| first(even_split(all, ranks, rank), options.tokens.unwrap_or(all));
                let most = share(0).len();
                ensure!(
                    most <= MAX_TOKENS,
                    "a rank's share is {most} tokens, but must be at most {MAX_TOKENS}"
                );
                Ok(recorded(&name, recording, (0..ranks).map(share).collect()))
            };
            return load().with_context(|| name.clone());
        }
        let shares = (0..ranks).map(|rank| rank * tokens..(rank + 1) * tokens).collect();
        if defaults.built_in && experts.is_none() && topk.is_none() {
            let recording = Recording::built_in()?.checked(None, None, hidden)?;
            return Ok(recorded("built-in, from granite-3.1-1b-a400m", recording, shares));
        }
        let experts = experts.unwrap_or(DEEPSEEK_V3.experts);
        let topk = topk.unwrap_or(DEEPSEEK_V3.topk.min(experts));
        ensure!(
            topk <= experts,
            "top-{topk} needs at least {topk} experts, and there are {experts}"
        );
        let sizes = [hidden.unwrap_or(DEEPSEEK_V3.hidden), experts, topk];
        Ok(Self {
            shape: shape("uniform", tokens, sizes, Part::default()),
            recording: None,
            shares,
        })
    }

    /// The outline with at most this many tokens on each rank.
    pub fn cut_to(self, tokens: usize) -> Self {
        let shares: Vec<_> = self.shares.into_iter().map(|share| first(share, tokens)).collect();
        Self { shape: Shape { tokens: shares[0].len(), ..self.shape }, shares, ..self }
    }

    /// What the user must be told about the routing file.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let warnings = self.recording.iter().flat_map(|recording| &recording.warnings);
        warnings.map(|warning| format!("{}: {warning}", self.shape.routing))
    }

    /// What must be the same on all ranks. A file is compared by its routing, and not by its name.
    pub fn terms(&self) -> Vec<Term> {
        let Shape { mode, dtype, routing, part, tokens, hidden, experts, topk, variant, .. } =
            &self.shape;
        let routing = match &self.recording {
            Some(recording) => {
                let (digest, all) = (recording.digest(), recording.ids.len() / recording.topk);
                let words = format!("{routing}{part} ({all} tokens with the hash {digest})");
                Term::new("the routing", digest).shown_as(words)
            }
            None => Term::new("the routing", routing),
        };
        let mut terms = vec![
            routing,
            Term::new("--mode", mode),
            Term::new("--dtype", dtype),
            Term::new("--tokens", tokens),
            Term::new("--hidden", hidden),
            Term::new("--experts", experts),
            Term::new("--topk", topk),
            Term::new("--return-path", self.shape.return_path),
            Term::switch("--fp8-combine", self.shape.fp8_combine),
            Term::list("--balance", self.shape.balance),
        ];
        terms.extend(variant.unwrap_or_default().terms());
        terms
    }

    /// The load of each rank. It fails if a rank would receive more rows than a call can have.
    pub fn loads(&self) -> Result<Vec<Load>> {
        let Shape { ranks, experts, topk, variant, .. } = self.shape;
        let all: usize = self.shares.iter().map(Range::len).sum();
        let mut tables = vec![Vec::new(); ranks];
        tables[0] = self.sample(all);
        let sample = Routing::new(experts, topk, tables);
        let weight = all as f64 / sample.token_count(0).max(1) as f64;
        let mut loads: Vec<_> = self
            .shares
            .iter()
            .map(|share| Load { tokens: share.len() as f64, rows: 0.0 })
            .collect();
        for token in sample.tokens(0) {
            let mut receivers: Vec<_> =
                sample.experts_of(token).into_iter().map(|expert| sample.rank_of(expert)).collect();
            if !variant.is_none_or(Variant::is_per_expert) {
                receivers.sort_unstable();
                receivers.dedup();
            }
            receivers.into_iter().for_each(|rank| loads[rank].rows += weight);
        }
        let most = loads.iter().map(|load| load.rows).fold(0.0, f64::max);
        ensure!(
            variant.is_none() || most <= MAX_ROWS as f64,
            "a rank would receive about {most:.0} rows, but a call has at most {MAX_ROWS}"
        );
        Ok(loads)
    }

    /// The ids of all of the job's `all` tokens, or of a random sample if they are many.
    fn sample(&self, all: usize) -> Vec<i64> {
        let Shape { experts, topk, .. } = self.shape;
        let Some(recording) = &self.recording else {
            return Recording::uniform(all.min(SAMPLE_TOKENS), experts, topk).ids;
        };
        let (mut random, mut ids) = (Rng::with_seed(3), Vec::new());
        let mut take = |token: usize| {
            ids.extend_from_slice(&recording.ids[token * topk % recording.ids.len()..][..topk])
        };
        if all <= SAMPLE_TOKENS {
            self.shares.iter().flat_map(Range::clone).for_each(take);
        } else {
            // Shares differ by at most one token, so none is empty here.
            for share in self.shares.iter().cycle().take(SAMPLE_TOKENS) {
                take(random.usize(share.clone()));
            }
        }
        ids
    }

    /// The bytes that the workload keeps on the host: an id and a weight for each slot.
    pub fn workload_bytes(&self) -> f64 {
        let tokens: usize = self.shares.iter().map(Range::len).sum();
        12.0 * tokens as f64 * self.shape.topk as f64
    }

    pub fn into_workload(self) -> Workload {
        let Self { shape, recording, shares } = self;
        let (topk, all) = (shape.topk, shares.last().map_or(0, |share| share.end));
        let recording = recording.unwrap_or_else(|| Recording::uniform(all, shape.experts, topk));
        let slots = |share: &Range<usize>| {
            (share.start * topk..share.end * topk).map(|slot| slot % recording.ids.len())
        };
        let weight = |slot: usize| {
            recording.weights.as_ref().map_or(1.0 / topk as f32, |weights| weights[slot])
        };
        let ids = shares.iter().map(|share| slots(share).map(|slot| recording.ids[slot]).collect());
        let weights = shares.iter().map(|share| slots(share).map(weight).collect());
        Workload::new(shape, ids.collect(), weights.collect())
    }
}

/// At most the first `count` of `tokens`.
fn first(tokens: Range<usize>, count: usize) -> Range<usize> {
    tokens.start..tokens.end.min(tokens.start + count)
}
