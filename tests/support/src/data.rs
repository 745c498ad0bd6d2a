//! Seeded random inputs. They depend only on a key, so any rank can regenerate another's.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use ferry::DType;
use ferry_reference::{Real, Routing, even_split};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

/// A generator whose values depend only on `key`.
pub fn rng(key: impl Hash) -> Rng {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}

pub fn random_bytes(key: impl Hash, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    rng(key).fill(&mut bytes);
    bytes
}

/// Values of both signs over several binades, so that a sum depends on its order. One row in four
/// also has zeros, infinities, NaNs, subnormals and the largest values, and one row in eight is tiny.
pub fn random_reals<T: Real>(key: impl Hash, count: usize) -> Vec<T> {
    const SPECIAL: [f32; 11] = [
        0.0,
        -0.0,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
        -f32::NAN,
        1e-40,
        6e-8,
        65504.0,
        3.38e38,
        -3.38e38,
    ];
    let mut random = rng(key);
    let kind = random.u8(..8);
    let lowest_exponent = if kind == 2 { 127 - 24 } else { 127 - 4 };
    let value = |_| {
        let bits = random.u64(..);
        let ordinary = f32::from_bits((bits as u32 & 0x83ff_ffff) + (lowest_exponent << 23));
        T::nearest(if kind < 2 && bits >> 60 == 0 {
            SPECIAL[(bits >> 32) as usize % SPECIAL.len()]
        } else {
            ordinary
        })
    };
    (0..count).map(value).collect()
}

pub fn random_weights(key: impl Hash, count: usize) -> Vec<f32> {
    let mut random = rng(key);
    (0..count).map(|_| random.f32() * 2.0 - 0.5).collect()
}

/// The bytes of `ids` in a tensor of `dtype`.
pub fn id_bytes(ids: &[i64], dtype: DType) -> Vec<u8> {
    ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(dtype.size())).collect()
}

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Distinct experts, as far as there are enough.
    Uniform,
    /// With repeated experts, unused slots and unused tokens.
    Messy,
    /// Only experts of one rank.
    OneRank,
    /// Every slot names the same expert.
    OneExpert,
    /// Except on rank 0, the second half of the tokens is all -1. On the last rank all are.
    Padded,
    /// Messy, with ids that name no expert.
    OutOfRange,
}

impl Pattern {
    pub const VALID: [Self; 5] =
        [Self::Uniform, Self::Messy, Self::OneRank, Self::OneExpert, Self::Padded];

    /// A random routing of the whole group. `tokens` has each rank's number of tokens.
    pub fn routing(self, key: impl Hash, tokens: &[usize], experts: usize, topk: usize) -> Routing {
        let (mut random, ranks) = (rng(key), tokens.len());
        let hot = random.usize(..experts);
        let choices = match self {
            Self::OneRank => even_split(experts, ranks, hot % ranks.min(experts)),
            Self::OneExpert => hot..hot + 1,
            _ => 0..experts,
        };
        let mut table = |(rank, &count): (usize, &usize)| {
            let mut ids: Vec<i64> = Vec::with_capacity(count * topk);
            for token in 0..count {
                let is_messy = matches!(self, Self::Messy | Self::OutOfRange);
                let is_padding =
                    self == Self::Padded && rank > 0 && (2 * token >= count || rank == ranks - 1);
                let is_unused = is_padding || is_messy && random.u8(..8) == 0;
                for slot in 0..topk {
                    let earlier = &ids[token * topk..];
                    let mut id = random.usize(choices.clone()) as i64;
                    while slot < choices.len() && earlier.contains(&id) {
                        id = random.usize(choices.clone()) as i64;
                    }
                    ids.push(match random.u8(..8) {
                        _ if is_unused => -1,
                        0 if is_messy => -1,
                        1 if is_messy && slot > 0 => earlier[random.usize(..slot)],
                        2 if self == Self::OutOfRange => {
                            [experts as i64, -2, 1 << 16, i32::MIN.into()][random.usize(..4)]
                        }
                        _ => id,
                    });
                }
            }
            ids
        };
        Routing::new(experts, topk, tokens.iter().enumerate().map(&mut table).collect())
    }
}

/// Runs `check` on `cases` values of `strategy`. The seed is fixed, so every run has the same
/// values.
pub fn check_property<T: Debug>(
    cases: u32,
    strategy: impl Strategy<Value = T>,
    check: impl Fn(T) -> Result<()>,
) -> Result<()> {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 5000,
        ..Config::default()
    };
    TestRunner::new(config)
        .run(&strategy, |value| {
            check(value).map_err(|error| TestCaseError::fail(format!("{error:#}")))
        })
        .map_err(|error| anyhow!("{error}"))
}
