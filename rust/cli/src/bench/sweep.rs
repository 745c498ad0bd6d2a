//! `ferry bench --sweep`: the same measurement at many points.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::report::Report;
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

    /// Its axis and its value.
    fn words(self) -> (&'static str, String) {
        match self {
            Self::Tokens(count) => ("tokens", count.to_string()),
            Self::Ranks(count) => ("ranks", count.to_string()),
            Self::Sms(count) => ("sms", count.to_string()),
            Self::Model(model) => ("model", model.name.to_owned()),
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
    pub fn is_of_ranks(&self) -> bool {
        self.axis == "ranks"
    }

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

/// One measurement of a sweep.
#[derive(Clone)]
pub struct Point {
    pub options: Options,
    settings: Vec<Setting>,
}

/// Every combination. The last sweep changes fastest.
pub fn points(options: &Options, sweeps: &[Sweep]) -> Result<Vec<Point>> {
    let mut points = vec![Point { options: options.clone(), settings: Vec::new() }];
    for sweep in sweeps {
        let vary = |(point, setting): (&Point, Setting)| {
            let mut point = point.clone();
            ensure!(
                !setting.apply(&mut point.options),
                "--sweep {} is for an option that is set already",
                sweep.axis
            );
            point.settings.push(setting);
            Ok(point)
        };
        let settings = sweep.settings(options.mode);
        let pairs =
            points.iter().flat_map(|point| settings.iter().map(move |&setting| (point, setting)));
        points = pairs.map(vary).collect::<Result<_>>()?;
    }
    Ok(points)
}

impl Point {
    /// Each axis, after `prefix`, with its value.
    pub fn name(&self, prefix: &str) -> String {
        let words = self.settings.iter().map(|setting| setting.words());
        words.map(|(axis, value)| format!("{prefix}{axis} {value}")).collect::<Vec<_>>().join(" ")
    }

    /// Its row of the table, under the heading if it is the first.
    pub fn table(&self, report: &Report, is_first: bool) -> String {
        let settings = self.settings.iter().map(|setting| setting.words());
        let calls = report
            .transfers()
            .map(|line| (line.name(), format!("{:.1} µs {:3.0}%", line.us, line.roofline)));
        let (heading, row): (String, String) = (settings
            .map(|(axis, value)| (axis.to_owned(), value)))
        .chain(calls)
        .map(|(name, value)| (format!("{name:>WIDTH$}"), format!("{value:>WIDTH$}")))
        .unzip();
        if is_first { format!("{heading}\n{row}\n") } else { format!("{row}\n") }
    }
}
