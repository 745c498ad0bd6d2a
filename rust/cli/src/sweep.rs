//! The grammar of `ferry bench --sweep`.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::limits::{MAX_RANKS, MAX_SMS, MAX_TOKENS};
use crate::models::Model;
use crate::variant::{Layout, Scales};

const AXES: [&str; 9] =
    ["tokens", "ranks", "sms", "model", "layout", "fused", "weights", "scales", "round-once"];

/// The value of an axis whose flag takes no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    Off,
    On,
}

fn word(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().expect("none is hidden").get_name().to_owned()
}

fn choice<T: ValueEnum>(value: &str) -> Result<T> {
    let words: Vec<_> = T::value_variants().iter().map(word).collect();
    T::from_str(value, false)
        .ok()
        .with_context(|| format!("{value:?} is not {}", words.join(" or ")))
}

/// One value on one axis.
#[derive(Clone, Copy, Debug)]
pub enum Setting {
    Tokens(usize),
    Ranks(usize),
    Sms(usize),
    Model(Model),
    Layout(Layout),
    Fused(Switch),
    Weights(Switch),
    Scales(Scales),
    RoundOnce(Switch),
}

impl Setting {
    fn parse(axis: &str, value: &str) -> Result<Self> {
        let count = |least: usize, most: usize| {
            let number = value.parse().ok().filter(|number| (least..=most).contains(number));
            number.with_context(|| format!("{value:?} is not a number from {least} to {most}"))
        };
        Ok(match axis {
            "tokens" => Self::Tokens(count(0, MAX_TOKENS)?),
            "ranks" => Self::Ranks(count(1, MAX_RANKS)?),
            "sms" => Self::Sms(count(1, MAX_SMS)?),
            "layout" => Self::Layout(choice(value)?),
            "fused" => Self::Fused(choice(value)?),
            "weights" => Self::Weights(choice(value)?),
            "scales" => Self::Scales(choice(value)?),
            "round-once" => Self::RoundOnce(choice(value)?),
            _ => {
                Self::Model(Model::named(value).with_context(|| format!("{value:?} is no model"))?)
            }
        })
    }

    /// Its axis and its value.
    pub fn words(self) -> (&'static str, String) {
        match self {
            Self::Tokens(count) => ("tokens", count.to_string()),
            Self::Ranks(count) => ("ranks", count.to_string()),
            Self::Sms(count) => ("sms", count.to_string()),
            Self::Model(model) => ("model", model.name.to_owned()),
            Self::Layout(layout) => ("layout", word(&layout)),
            Self::Fused(switch) => ("fused", word(&switch)),
            Self::Weights(switch) => ("weights", word(&switch)),
            Self::Scales(scales) => ("scales", word(&scales)),
            Self::RoundOnce(switch) => ("round-once", word(&switch)),
        }
    }
}

/// One `--sweep`: an axis, and its values unless it takes the default ones.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub axis: String,
    pub values: Option<Vec<Setting>>,
}

impl FromStr for Sweep {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (axis, values) =
            text.split_once('=').map_or((text, None), |(axis, values)| (axis, Some(values)));
        ensure!(AXES.contains(&axis), "{axis:?} is not one of {}", AXES.join(", "));
        let parse = |values: &str| {
            values.split(',').map(|value| Setting::parse(axis, value.trim())).collect()
        };
        Ok(Self { axis: axis.to_owned(), values: values.map(parse).transpose()? })
    }
}

impl Sweep {
    pub fn is_of_ranks(&self) -> bool {
        self.axis == "ranks"
    }
}
