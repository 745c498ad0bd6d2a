//! Whether a measured rate is what the hardware should give. It reads the JSON of `ferry bench` and
//! of `ferry doctor`, whose fields are stable.

use std::fmt;

use ferry::interop::nvlink_gbps;
use serde::Serialize;
use serde_json::Value;

/// One call's rate for each rank, over the path that limits it.
#[derive(Debug, Serialize)]
pub struct Rate {
    op: String,
    /// `link`, `nvlink` or `memory`.
    path: &'static str,
    gbps: f64,
    /// `None` if Ferry does not know what the path can carry.
    limit_gbps: Option<f64>,
    /// Whether it is under a quarter of the limit, or in low-latency mode under a tenth. A sound
    /// machine stays well below the limit in calls as short as these.
    low: Option<bool>,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The median of what the doctor's pairs have sent over `link`.
fn link_gbps(doctor: &Value, link: &Value) -> Option<f64> {
    let pairs = list(&doctor["pairs"]).filter(|pair| pair["link"] == *link);
    let mut rates: Vec<f64> =
        pairs.flat_map(|pair| list(&pair["gbps"])).filter_map(Value::as_f64).collect();
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() / 2).copied()
}

/// A rate for each call that `bench` has timed. The JSON of another command gives none.
pub fn judge(bench: &Value, doctor: &Value) -> Vec<Rate> {
    let least = if bench["mode"] == "normal" { 0.25 } else { 0.1 };
    let rate = |line: &Value| {
        let (gbps, gpus) = (line["gbps"].as_f64()?, bench["gpus"].as_f64()?);
        let (path, gbps, limit_gbps) = if !bench["link"].is_null() {
            ("link", line["wire_gbps"].as_f64()?, link_gbps(doctor, &bench["link"]))
        } else if gpus > 1.0 {
            // One row in `gpus` stays on its GPU. Ranks that share a GPU share its NVLink.
            let share = gpus / bench["ranks"].as_f64()?;
            let limit = nvlink_gbps(bench["device_name"].as_str()?).map(|gbps| gbps * share);
            ("nvlink", gbps * (gpus - 1.0) / gpus, limit)
        } else {
            ("memory", gbps, Some(100.0 * gbps / line["roofline"].as_f64()?))
        };
        let low = limit_gbps.map(|limit| gbps < least * limit);
        Some(Rate { op: line["op"].as_str()?.to_owned(), path, gbps, limit_gbps, low })
    };
    list(&bench["results"]).filter_map(rate).collect()
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, path, gbps, limit_gbps, low } = self;
        write!(f, "{op:10}{gbps:.1} GB/s per rank")?;
        let Some(limit) = limit_gbps else {
            return write!(f, "; the limit of this {path} is not known");
        };
        let verdict = if *low == Some(true) { "LOW" } else { "as expected" };
        write!(f, ", {:.0}% of what the {path} can carry: {verdict}", 100.0 * gbps / limit)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;
    use serde_json::json;

    use super::*;

    /// The verdict on a dispatch of eight ranks at 160 GB/s, of which 10 cross the wire.
    fn verdict(mode: &str, gpus: usize, name: &str, link: Option<&str>) -> String {
        let line = json!({"op": "dispatch", "gbps": 160.0, "wire_gbps": 10.0, "roofline": 20.0});
        let bench = json!({
            "mode": mode, "ranks": 8, "gpus": gpus, "device_name": name, "link": link, "results": [line],
        });
        let doctor = json!({"pairs": [
            {"link": "verbs", "gbps": [50.0, 1.0]},
            {"link": "verbs", "gbps": [50.0, 51.0]},
            {"link": "verbs", "gbps": null},
            {"link": "tcp", "gbps": [2.0, 2.0]},
        ]});
        judge(&bench, &doctor)[0].to_string().replace("dispatch  ", "")
    }

    #[gtest]
    fn one_node_is_held_to_the_nvlink_of_its_gpus() {
        for (name, ending) in [
            ("NVIDIA H100 80GB HBM3", ", 31% of what the nvlink can carry: as expected"),
            ("NVIDIA A100-SXM4-80GB", ", 47% of what the nvlink can carry: as expected"),
            ("NVIDIA B200", ", 16% of what the nvlink can carry: LOW"),
            ("NVIDIA A100-PCIE-40GB", "; the limit of this nvlink is not known"),
            ("NVIDIA H100 PCIe", "; the limit of this nvlink is not known"),
            ("NVIDIA L40S", "; the limit of this nvlink is not known"),
        ] {
            expect_eq!(verdict("normal", 8, name, None), format!("140.0 GB/s per rank{ending}"));
        }
        expect_that!(verdict("normal", 2, "NVIDIA B200", None), contains_substring("36% of"));
    }

    #[gtest]
    fn nodes_are_held_to_the_typical_pair_and_one_device_to_its_memory() {
        let across = |mode, link| verdict(mode, 8, "NVIDIA H200", Some(link));
        expect_eq!(
            across("normal", "verbs"),
            "10.0 GB/s per rank, 20% of what the link can carry: LOW"
        );
        expect_that!(across("low-latency", "verbs"), ends_with("as expected"));
        expect_that!(across("normal", "nvshmem"), ends_with("not known"));
        expect_that!(
            verdict("normal", 1, "NVIDIA H200", None),
            ends_with("20% of what the memory can carry: LOW")
        );
    }
}
