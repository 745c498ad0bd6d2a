//! `ferry bench --sweep`: the same measurement at many points.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::bench;
use crate::machine::Machine;
use crate::models::{MODELS, Model};
use crate::options::{MAX_RANKS, MAX_SMS, MAX_TOKENS, Mode, Options};

const WIDTH: usize = 18;

#[derive(Clone, Copy, Debug)]
enum Setting {
    Tokens(usize),
    Ranks(usize),
    Sms(usize),
    Model(Model),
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
            _ => {
                Self::Model(Model::named(value).with_context(|| format!("{value:?} is no model"))?)
            }
        })
    }

    /// Returns whether the option had a value already.
    fn apply(self, options: &mut Options) -> bool {
        match self {
            Self::Tokens(tokens) => options.tokens.replace(tokens).is_some(),
            Self::Ranks(ranks) => options.placement.ranks.replace(ranks).is_some(),
            Self::Sms(sms) => options.sms.replace(sms).is_some(),
            Self::Model(model) => options.model.replace(model).is_some(),
        }
    }

    fn value(self) -> String {
        match self {
            Self::Tokens(count) | Self::Ranks(count) | Self::Sms(count) => count.to_string(),
            Self::Model(model) => model.name.to_owned(),
        }
    }
}

/// An axis, and its values unless it has the usual ones.
#[derive(Clone, Debug)]
pub struct Sweep {
    axis: String,
    values: Option<Vec<Setting>>,
}

impl FromStr for Sweep {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (axis, values) =
            text.split_once('=').map_or((text, None), |(axis, values)| (axis, Some(values)));
        if !["tokens", "ranks", "sms", "model"].contains(&axis) {
            bail!("{axis:?} is not tokens, ranks, sms or model");
        }
        let parse = |values: &str| {
            values.split(',').map(|value| Setting::parse(axis, value.trim())).collect()
        };
        Ok(Self { axis: axis.to_owned(), values: values.map(parse).transpose()? })
    }
}

impl Sweep {
    fn settings(&self, mode: Mode) -> Vec<Setting> {
        self.values.clone().unwrap_or_else(|| match (self.axis.as_str(), mode) {
            ("tokens", Mode::Normal) => {
                [1, 8, 64, 256, 1024, 4096, 16384, 32768].map(Setting::Tokens).into()
            }
            ("tokens", Mode::LowLatency) => [1, 8, 32, 128].map(Setting::Tokens).into(),
            ("ranks", _) => [2, 4, 8, 16].map(Setting::Ranks).into(),
            ("sms", _) => [2, 4, 8, 16].map(Setting::Sms).into(),
            _ => MODELS.map(Setting::Model).into(),
        })
    }
}

/// Every combination, with its values. The last sweep changes fastest.
fn points(options: &Options, sweeps: &[Sweep]) -> Result<Vec<(Options, Vec<String>)>> {
    let mut points = vec![(options.clone(), Vec::new())];
    for sweep in sweeps {
        let vary = |((options, values), setting): (&(Options, Vec<String>), Setting)| {
            let mut options = options.clone();
            ensure!(
                !setting.apply(&mut options),
                "--sweep {} is for an option that is set already",
                sweep.axis
            );
            Ok((options, [&values[..], &[setting.value()]].concat()))
        };
        let settings = sweep.settings(options.mode);
        let pairs =
            points.iter().flat_map(|point| settings.iter().map(move |&setting| (point, setting)));
        points = pairs.map(vary).collect::<Result<_>>()?;
    }
    Ok(points)
}

fn row(cells: impl Iterator<Item = String>) -> String {
    cells.map(|cell| format!("{cell:>WIDTH$}")).chain(["\n".to_owned()]).collect()
}

/// Writes each point as soon as it is measured, so that a later one's failure loses nothing.
pub fn sweep(
    options: &Options,
    sweeps: &[Sweep],
    write: impl Fn(&str) -> Result<()>,
) -> Result<()> {
    let axes = || sweeps.iter().map(|sweep| sweep.axis.clone());
    for (index, (point, values)) in points(options, sweeps)?.into_iter().enumerate() {
        let place = || {
            let settings: Vec<_> =
                axes().zip(&values).map(|(axis, value)| format!("--{axis} {value}")).collect();
            format!("at {}", settings.join(" "))
        };
        let report = Machine::new(&point).and_then(|machine| bench(&machine, &point));
        let Some(report) = report.with_context(place)? else { continue };
        if options.placement.json {
            write(&(serde_json::to_string(&report)? + "\n"))?;
            continue;
        }
        if index == 0 {
            write(&row(axes().chain(report.cells().map(|cell| cell.0))))?;
        }
        write(&row(values.into_iter().chain(report.cells().map(|cell| cell.1))))?;
    }
    Ok(())
}
