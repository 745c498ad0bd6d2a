//! `ferry bench --sweep`: the same measurement at many points.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::report::{Line, Report};
use crate::models::MODELS;
use crate::options::{Mode, Options};
use crate::sweep::{Setting, Sweep, Switch};

const WIDTH: usize = 18;

/// Sets the option of `setting`, and returns whether it had a value already.
fn apply(setting: Setting, options: &mut Options) -> bool {
    let flags = &mut options.variant;
    match setting {
        Setting::Tokens(tokens) => options.tokens.replace(tokens).is_some(),
        Setting::Ranks(ranks) => options.common.ranks.replace(ranks).is_some(),
        Setting::Sms(sms) => options.sms.replace(sms).is_some(),
        Setting::Model(model) => options.model.replace(model).is_some(),
        Setting::Layout(layout) => flags.layout.replace(layout).is_some(),
        Setting::Fused(switch) => flags.fused.replace(switch == Switch::On).is_some(),
        Setting::Weights(switch) => flags.weights.replace(switch == Switch::On).is_some(),
        Setting::Scales(scales) => flags.scales.replace(scales).is_some(),
        Setting::RoundOnce(switch) => flags.round_once.replace(switch == Switch::On).is_some(),
    }
}

/// The sweep's values, or else the default ones for its axis and the mode.
fn settings(sweep: &Sweep, mode: Mode) -> Vec<Setting> {
    sweep.values.clone().unwrap_or_else(|| match (sweep.axis.as_str(), mode) {
        ("tokens", Mode::Normal) => {
            [1, 8, 64, 256, 1024, 4096, 16384, 32768].map(Setting::Tokens).into()
        }
        ("tokens", Mode::LowLatency) => [1, 8, 32, 128].map(Setting::Tokens).into(),
        ("ranks", _) => [2, 4, 8, 16].map(Setting::Ranks).into(),
        ("sms", _) => [2, 4, 8, 16].map(Setting::Sms).into(),
        ("layout", _) => every(Setting::Layout),
        ("fused", _) => every(Setting::Fused),
        ("weights", _) => every(Setting::Weights),
        ("scales", _) => every(Setting::Scales),
        ("round-once", _) => every(Setting::RoundOnce),
        _ => MODELS.map(Setting::Model).into(),
    })
}

fn every<T: ValueEnum>(setting: fn(T) -> Setting) -> Vec<Setting> {
    T::value_variants().iter().cloned().map(setting).collect()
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
                !apply(setting, &mut point.options),
                "--sweep {} is for an option that is set already",
                sweep.axis
            );
            point.settings.push(setting);
            Ok(point)
        };
        let settings = settings(sweep, options.mode);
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

    /// Its row of the table, under a heading unless the `previous` row had the same calls.
    pub fn table(&self, report: &Report, previous: Option<&Report>) -> String {
        let settings = self.settings.iter().map(|setting| setting.words());
        let calls = report
            .transfers()
            .map(|line| (line.name(), format!("{:.1} µs {:3.0}%", line.us, line.roofline)));
        let (heading, row): (String, String) = (settings
            .map(|(axis, value)| (axis.to_owned(), value)))
        .chain(calls)
        .map(|(name, value)| (format!("{name:>WIDTH$}"), format!("{value:>WIDTH$}")))
        .unzip();
        let names = |report: &Report| report.transfers().map(Line::name).collect::<Vec<_>>();
        if previous.map(names) != Some(names(report)) {
            let model = report.modelled().map_or(String::new(), |link| format!("Over {link}:\n"));
            format!("{model}{heading}\n{row}\n")
        } else {
            format!("{row}\n")
        }
    }
}
