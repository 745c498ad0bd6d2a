//! Recorded routing: safetensors, `.npy` or `.npz` files, and the one that is built in.
//!
//! A reader (`npy`, `npz` or `tensors`) lists a file's arrays, and picks those that hold routing.
//! `layers` then takes one layer of each. `foreign` explains a file that has no reader.

mod array;
mod counts;
mod foreign;
mod layers;
mod named;
mod npy;
mod npz;
mod tensors;

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use clap::Args;
use fastrand::Rng;
use safetensors::SafeTensors;
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::array::Array;
pub use self::counts::counts;
use self::layers::Layer;
use crate::limits::{MAX_EXPERTS, MAX_HIDDEN, MAX_TOPK};
use crate::memory;
use crate::options::from_shell;

// The flags that say which part of a file to read. A doc comment here would show in `--help`.
#[derive(Clone, Debug, Default, Args)]
pub struct PartFlags {
    /// The array of the routing file that has the ids, by name; those of an .npy are 0, 1 and so on
    #[arg(long, value_name = "NAME", requires = "routing")]
    array: Option<String>,

    /// The layer to take, counted from 0, if the file has several
    #[arg(long, value_name = "N", requires = "routing")]
    layer: Option<usize>,

    /// 0 for [layers, tokens, topk], or 1 for [tokens, layers, topk], as vLLM returns it
    #[arg(long, value_name = "AXIS", requires = "routing")]
    #[arg(value_parser = clap::value_parser!(u8).range(0..=1))]
    layer_axis: Option<u8>,
}

/// The part of a file that was read, for the report. It is empty if there was nothing to choose.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Part {
    /// The name of the ids, unless it is the usual one.
    #[serde(skip_serializing_if = "Option::is_none")]
    array: Option<String>,
    /// The number of arrays whose tokens were joined, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    arrays: Option<usize>,
    #[serde(flatten)]
    layer: Option<Layer>,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.array.iter().try_for_each(|name| write!(f, ", array {name}"))?;
        self.arrays.iter().try_for_each(|count| write!(f, ", {count} arrays joined"))?;
        self.layer.iter().try_for_each(|layer| write!(f, ", {layer}"))
    }
}

#[derive(Default)]
pub struct Recording {
    pub topk: usize,
    /// `[tokens, topk]`.
    pub ids: Vec<i64>,
    pub weights: Option<Vec<f32>>,
    pub experts: Option<usize>,
    pub hidden: Option<usize>,
    pub part: Part,
    /// What the user must be told: a guess that was made, or a part of the file that was left out.
    pub warnings: Vec<String>,
}

/// What a reader has picked from a file.
#[derive(Default)]
struct Contents<'a> {
    /// The ids of consecutive runs of tokens. There is at least one array.
    ids: Vec<Array<'a>>,
    /// None, or an array of the same shape for each array of ids.
    weights: Vec<Array<'a>>,
    /// See [`Part::array`].
    name: Option<String>,
    experts: Option<usize>,
    hidden: Option<usize>,
    warnings: Vec<String>,
}

impl Recording {
    pub fn built_in() -> Result<Self> {
        Self::parse(
            include_bytes!("../../data/granite.safetensors"),
            Path::new(""),
            &PartFlags::default(),
        )
    }

    pub fn open(path: &Path, flags: &PartFlags) -> Result<Self> {
        let file = from_shell(path);
        memory::check_host("reading it", fs::metadata(&file)?.len() as f64)?;
        Self::parse(&fs::read(file)?, path, flags)
    }

    /// Each token chooses `topk` different experts at random. Every call gives the same ids.
    pub fn uniform(tokens: usize, experts: usize, topk: usize) -> Self {
        let (mut random, mut deck) = (Rng::with_seed(1), (0..experts as i64).collect::<Vec<_>>());
        let draw = |index: usize| {
            deck.swap(index % topk, random.usize(index % topk..experts));
            deck[index % topk]
        };
        let ids = (0..tokens * topk).map(draw).collect();
        let weights = (0..tokens * topk).map(|_| 2.0 * random.f32() / topk as f32).collect();
        Self { topk, ids, weights: Some(weights), ..Self::default() }
    }

    /// Overrides the recording's metadata with the options, and checks its ids and sizes.
    pub fn checked(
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

    /// The format is told by the contents, not by the name.
    fn parse(bytes: &[u8], path: &Path, flags: &PartFlags) -> Result<Self> {
        let name = flags.array.as_deref();
        let contents = if bytes.starts_with(npy::MAGIC) {
            npy::read(bytes, name)?
        } else {
            match SafeTensors::deserialize(bytes) {
                Ok(file) => tensors::read(bytes, &file, name)?,
                Err(_) if bytes.starts_with(npz::MAGIC) => npz::read(bytes, path, name)?,
                Err(error) => return Err(foreign::explain(bytes, path, &error)),
            }
        };
        Self::join(contents, flags)
    }

    /// Takes the chosen layer of each array, and puts their tokens one after the other.
    fn join(contents: Contents, flags: &PartFlags) -> Result<Self> {
        let Contents {
            ids: id_arrays,
            weights: weight_arrays,
            name,
            experts,
            hidden,
            mut warnings,
        } = contents;
        let layer = layers::choose(&id_arrays, flags, &mut warnings)?;
        let slots: f64 = id_arrays.iter().map(|array| array.slots(layer)).sum();
        memory::check_host(
            "reading it",
            slots * if weight_arrays.is_empty() { 8.0 } else { 12.0 },
        )?;
        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        id_arrays.iter().try_for_each(|array| array.append_integers(layer, &mut ids))?;
        weight_arrays.iter().try_for_each(|array| array.append_floats(layer, &mut weights))?;
        let topk = *id_arrays[0].shape.last().expect("it has two or three axes");
        if let Some(layer) = layer {
            warnings.extend(layers::warn_if_dense(layer, &ids, topk));
        }
        let arrays = Some(id_arrays.len()).filter(|&count| count > 1);
        Ok(Self {
            topk,
            ids,
            weights: (!weight_arrays.is_empty()).then_some(weights),
            experts,
            hidden,
            part: Part { array: name, arrays, layer },
            warnings,
        })
    }

    /// A short hash of the ids and the weights, which does not depend on the file's format.
    pub fn digest(&self) -> String {
        let weights = self.weights.as_deref().unwrap_or_default();
        let hash = Sha256::new()
            .chain_update(cast_slice::<_, u8>(&self.ids))
            .chain_update(cast_slice::<_, u8>(weights));
        hash.finalize()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
