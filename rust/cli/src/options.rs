//! The command line's grammar.

use std::path::{Path, PathBuf};
use std::{env, fmt};

use clap::builder::{PossibleValuesParser, RangedI64ValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use ferry::interop::emulation::LinkModel;
use ferry::{Link, ReturnPath, RowFormat};
use serde::Serialize;

use crate::emulation::Emulation;
use crate::limits::{
    MAX_EXPERTS, MAX_HIDDEN, MAX_RANKS, MAX_SMS, MAX_SPARE_SLOTS, MAX_TOKENS, MAX_TOPK,
};
use crate::modelled::ModelFlags;
use crate::models::{MODELS, Model};
use crate::recording::PartFlags;
use crate::selection::Selection;
use crate::sweep::Sweep;
use crate::variant::VariantFlags;

/// The number of ranks without a launcher or `--ranks`. `bench` on the CPU takes fewer.
pub const DEFAULT_RANKS: usize = 8;

/// Dispatch and combine for Mixture-of-Experts layers, checked and timed.
#[derive(Debug, Parser)]
#[command(name = "ferry", version)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Dispatch, apply stand-in experts, combine, and check every element
    Run(Options),
    /// Time each call, and compare it with the memory's copy bandwidth
    Bench {
        #[command(flatten)]
        options: Options,

        #[command(flatten)]
        selection: Selection,

        #[command(flatten)]
        emulation: Emulation,

        /// Repeat for each value of tokens, ranks, sms, model, layout, fused, weights, scales or
        /// round-once; several sweeps multiply
        #[arg(long, value_name = "AXIS[=VALUE,...]")]
        sweep: Vec<Sweep>,

        /// Also draw the results as an SVG chart
        #[arg(long, value_name = "FILE")]
        chart: Option<PathBuf>,
    },
    /// Place experts and spare copies so that recorded load is even, and show each rank's load
    Balance(BalanceOptions),
    /// Show what each rank would use and why, and try every pair of nodes
    Doctor {
        #[command(flatten)]
        common: CommonFlags,

        /// Also verify and time both modes, and write one file to attach to a bug report
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
}

#[derive(Clone, Debug, Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// Recorded routing: safetensors or .npz (topk_idx, optional topk_weights), or .npy
    #[arg(long, value_name = "FILE")]
    pub routing: Option<PathBuf>,

    #[command(flatten)]
    pub part: PartFlags,

    /// Take --hidden, --experts and --topk from a well-known model
    #[arg(long, value_name = "NAME", value_parser = model(), ignore_case = true)]
    pub model: Option<Model>,

    /// Tokens per rank; with --routing, the most that a rank takes of its share
    #[arg(long, value_name = "N", value_parser = count(0, MAX_TOKENS))]
    pub tokens: Option<usize>,

    /// Elements in a token's row
    #[arg(long, value_name = "N", value_parser = count(1, MAX_HIDDEN))]
    pub hidden: Option<usize>,

    /// Experts of all ranks together
    #[arg(long, value_name = "N", value_parser = count(1, MAX_EXPERTS))]
    pub experts: Option<usize>,

    /// Experts per token
    #[arg(long, value_name = "N", value_parser = count(1, MAX_TOPK))]
    pub topk: Option<usize>,

    /// How dispatched rows travel
    #[arg(long, value_enum, default_value_t = Precision::Bf16)]
    pub dtype: Precision,

    /// Return rows as MXFP8 in combine, instead of BF16
    #[arg(long)]
    pub fp8_combine: bool,

    /// Even out the load with this many spare expert slots on each rank
    #[arg(long, value_name = "N", value_parser = count(1, MAX_SPARE_SLOTS))]
    pub balance: Option<usize>,

    /// Normal for training and prefill, low-latency for decoding
    #[arg(long, value_enum, default_value_t = Mode::Normal)]
    pub mode: Mode,

    /// SMs per rank on a GPU
    #[arg(long, value_name = "N", value_parser = count(1, MAX_SMS))]
    pub sms: Option<usize>,

    #[command(flatten)]
    pub variant: VariantFlags,

    /// How a low-latency combine's rows cross between nodes: direct, rail or node-sums; by default
    /// FERRY_RETURN_PATH, or direct
    #[arg(long, value_name = "PATH")]
    pub return_path: Option<ReturnPath>,

    #[command(flatten)]
    pub common: CommonFlags,

    #[command(flatten)]
    pub link_model: ModelFlags,
}

#[derive(Debug, Args)]
#[command(allow_negative_numbers = true)]
pub struct BalanceOptions {
    /// Recorded routing, as --routing of run takes it
    #[arg(value_name = "FILE")]
    pub routing: PathBuf,

    /// The file is an .npy with each expert's rows, as [experts] or [layers, experts]
    #[arg(long, conflicts_with_all = ["array", "layer_axis"])]
    pub counts: bool,

    #[command(flatten)]
    pub part: PartFlags,

    /// Experts of all ranks together; by default the file's
    #[arg(long, value_name = "N", value_parser = count(1, MAX_EXPERTS))]
    pub experts: Option<usize>,

    /// The size of the group
    #[arg(long, value_name = "N", value_parser = count(1, MAX_RANKS), default_value_t = DEFAULT_RANKS)]
    pub ranks: usize,

    /// Nodes, to which the ranks go evenly and in order; by default one for every 8 ranks
    #[arg(long, value_name = "N", value_parser = count(1, MAX_RANKS))]
    pub nodes: Option<usize>,

    /// Slots that each rank has for further copies
    #[arg(long, value_name = "N", value_parser = count(0, 64), default_value_t = 1)]
    pub spare: usize,

    /// Show this placement file instead of making one
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ranks", "spare", "experts"])]
    pub placement: Option<PathBuf>,

    /// Write the placement to this file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// Also draw the loads as an SVG chart
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,

    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

// The flags that run, bench and doctor take. A doc comment here would show in `--help`.
#[derive(Clone, Debug, Args)]
#[command(allow_negative_numbers = true)]
pub struct CommonFlags {
    /// Ranks, each a thread; under torchrun, srun or mpirun, each process is one
    #[arg(long, value_name = "N", value_parser = count(1, MAX_RANKS))]
    pub ranks: Option<usize>,

    /// Emulate this many nodes on one machine
    #[arg(long, value_name = "N", value_parser = count(1, MAX_RANKS))]
    pub nodes: Option<usize>,

    /// What carries tokens between nodes; by default FERRY_LINK, or auto
    #[arg(long, value_parser = link())]
    pub link: Option<Link>,

    /// The executor; auto takes a GPU if there is one
    #[arg(long, value_enum, env = "FERRY_DEVICE", default_value_t = DeviceChoice::Auto)]
    pub device: DeviceChoice,

    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Bf16,
    Fp8,
    Mxfp8,
    Nvfp4,
    Mxfp4,
}

impl Precision {
    pub fn format(self) -> Option<RowFormat> {
        match self {
            Self::Bf16 => None,
            Self::Fp8 => Some(RowFormat::Fp8),
            Self::Mxfp8 => Some(RowFormat::Mxfp8),
            Self::Nvfp4 => Some(RowFormat::Nvfp4),
            Self::Mxfp4 => Some(RowFormat::Mxfp4),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Normal,
    LowLatency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Cuda,
    Cpu,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Normal => "normal",
            Self::LowLatency => "low-latency",
        })
    }
}

/// Resolves `path` against the user's working folder, which is not the command's under `bazel run`.
pub fn from_shell(path: &Path) -> PathBuf {
    PathBuf::from(env::var_os("BUILD_WORKING_DIRECTORY").unwrap_or_default()).join(path)
}

fn count(least: usize, most: usize) -> RangedI64ValueParser<usize> {
    RangedI64ValueParser::new().range(least as i64..=most as i64)
}

fn model() -> impl TypedValueParser<Value = Model> {
    PossibleValuesParser::new(MODELS.map(|model| model.name))
        .try_map(|name| Model::named(&name).ok_or("no such model"))
}

fn link() -> impl TypedValueParser<Value = Link> {
    let names = ferry_link::link_names().into_iter().chain(["model"]);
    PossibleValuesParser::new(names).try_map(|name| match &*name {
        "model" => Ok(Link::Model(LinkModel::DEFAULT)),
        name => name.parse(),
    })
}
