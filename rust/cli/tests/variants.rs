//! The variants of normal mode's calls, and timing only some calls.

use std::fs;
use std::path::Path;

use anyhow::Result;
use googletest::prelude::{contains_substring, expect_eq, expect_that, gt, gtest, le, near};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{ferry, lines, refusal, report};

/// Every token chooses every expert, so a rank gets 2 x 5 tokens, and three rows for each.
const DENSE: &str = "--ranks 2 --tokens 5 --experts 6 --topk 6 --hidden 256";

fn calls(report: &Value) -> String {
    let name = |line: &Value| format!("{} {}", line["op"], line["memory"]).replace('"', "");
    lines(report).map(name).collect::<Vec<_>>().join(", ")
}

fn number(of: &Value, field: &str) -> f64 {
    of[field].as_f64().unwrap_or(f64::NAN)
}

#[gtest]
fn every_variant_verifies() -> Result<()> {
    let shape = "run --ranks 4 --tokens 40 --hidden 300 --dtype fp8";
    let plain = report(Path::new(""), shape)?;
    for place in ["", "--nodes 2 --link tcp"] {
        for flags in [
            "--weights --scales column-major",
            "--fused --weights --round-once",
            "--layout per-expert",
            "--layout per-expert --weights --scales column-major",
            "--layout per-expert --weights --round-once",
        ] {
            let report = report(Path::new(""), &format!("{shape} {place} {flags}"))?;
            for field in ["verified", "rows_per_rank", "rows_per_expert"] {
                expect_eq!(report[field], plain[field], "{field} of {place} {flags}");
            }
        }
    }
    Ok(())
}

#[gtest]
fn the_flags_choose_the_calls() -> Result<()> {
    let both = "dispatch lent, dispatch caller, combine lent, combine caller";
    for (flags, expected) in [
        ("", format!("layout caller, {both}")),
        ("--fused --weights", format!("{both}, step lent, step caller")),
        ("--layout per-expert", "dispatch caller, combine caller, step caller".to_owned()),
        ("--layout per-expert --only combine", "combine caller".to_owned()),
        ("--only step,layout --memory caller", "layout caller, step caller".to_owned()),
        ("--mode low-latency --only combine --memory lent", "combine lent".to_owned()),
        ("--mode low-latency --only split", "split caller".to_owned()),
    ] {
        expect_eq!(calls(&report(Path::new(""), &format!("bench {DENSE} {flags}"))?), expected);
    }
    let large = report(Path::new(""), "bench --layout per-expert --tokens 513 --hidden 8")?;
    expect_eq!(calls(&large), "dispatch caller, combine caller");
    expect_eq!(large["max_rows"], json!(2 * 513 * 8));
    Ok(())
}

#[gtest]
fn rates_count_the_rows_in_use() -> Result<()> {
    // The rows of a rank, and those that it sends to the other node and gets back.
    for (flags, rows, sent, returned) in [
        ("--fused", 10.0, 5.0, 5.0),
        ("--layout per-expert --scales column-major", 30.0, 5.0, 5.0),
        ("--layout per-expert --weights --round-once", 30.0, 5.0, 15.0),
    ] {
        let place = "--nodes 2 --link tcp --dtype fp8 --max-rows 100 --only dispatch,combine,step";
        let report = report(Path::new(""), &format!("bench {DENSE} {place} {flags}"))?;
        expect_eq!((&report["max_rows"], report.get("tenth")), (&json!(100), None));
        for line in lines(&report) {
            let dispatched = if line["op"] == "combine" { 0.0 } else { 256.0 + 8.0 };
            let combined = if line["op"] == "dispatch" { 0.0 } else { 512.0 };
            let bytes = |field| number(line, field) * number(line, "us") * 1e3;
            let copied = bytes("roofline") / 100.0 * number(&report, "copy_gbps");
            expect_that!(bytes("gbps"), near(rows * (dispatched + combined), 0.01));
            expect_that!(bytes("wire_gbps"), near(sent * dispatched + returned * combined, 0.01));
            expect_that!(copied, near(2.0 * (5.0 + rows) * (dispatched + combined), 0.01));
        }
    }
    Ok(())
}

#[gtest]
fn every_variant_can_be_swept() -> Result<()> {
    let sweeps = "--sweep layout --sweep scales --sweep weights --sweep round-once=on,off";
    let arguments = format!("bench {DENSE} --dtype fp8 {sweeps} --only step --json");
    let output = String::from_utf8(ferry(Path::new(""), &[], &arguments)?.stdout)?;
    let point = |line| {
        let report: Value = serde_json::from_str(line)?;
        Ok(json!(["layout", "fused", "scales", "weights", "round_once"].map(|key| &report[key])))
    };
    let points = output.lines().map(point).collect::<Result<Vec<_>>>()?;
    expect_eq!(points.len(), 16);
    expect_eq!(points[1], json!(["per-rank", false, "row-major", false, false]));
    expect_eq!(points[14], json!(["per-expert", true, "column-major", true, true]));
    Ok(())
}

#[gtest]
fn points_with_other_calls_get_their_own_columns() -> Result<()> {
    let folder = TempDir::new()?;
    let output = ferry(folder.path(), &[], &format!("bench {DENSE} --sweep fused --chart c"))?;
    let table = String::from_utf8(output.stdout)?;
    let starts: Vec<_> = table.lines().filter_map(|line| line.split_whitespace().next()).collect();
    expect_eq!(starts, ["fused", "off", "fused", "on"]);
    let chart = fs::read_to_string(folder.path().join("c"))?;
    expect_eq!((chart.matches("step, lent").count(), chart.matches(" µs").count()), (1, 4 + 6));
    Ok(())
}

#[gtest]
fn flags_that_do_not_apply_are_refused() -> Result<()> {
    for (flags, cause) in [
        ("--mode low-latency --round-once", "are for normal mode"),
        ("--scales column-major", "--scales needs --dtype fp8"),
        ("--layout per-expert --sweep fused=off", "the per-expert layout is always fused"),
        ("--layout per-expert --memory lent", "uses only the caller's memory"),
        ("--only balance", "--only balance needs --balance"),
        ("--own-gpu", "need a GPU"),
        ("--far-data", "need a GPU"),
        ("--only split", "--only split is for low-latency mode"),
        ("--mode low-latency --only layout", "--only layout is for normal mode"),
        ("--only layout --memory lent", "--only layout uses only the caller's memory"),
        ("--max-rows 100", "--max-rows needs --fused or --layout per-expert"),
        ("--layout per-expert --max-rows 29", "--max-rows is 29, but a rank receives 30 rows"),
    ] {
        let arguments = format!("bench {DENSE} {flags}");
        expect_that!(refusal(Path::new(""), &[], &arguments)?, contains_substring(cause));
    }
    Ok(())
}

#[gtest]
fn every_format_verifies_with_either_combine() -> Result<()> {
    for (dtype, calls) in [
        ("mxfp8", "--fp8-combine --layout per-expert --weights"),
        ("nvfp4", "--fp8-combine --mode low-latency --return-path node-sums"),
        ("nvfp4", "--scales column-major --fp8-combine --weights --round-once"),
        ("mxfp4", "--mode low-latency"),
        ("mxfp4", "--fp8-combine"),
    ] {
        for place in ["", "--nodes 2 --link tcp"] {
            let flags =
                format!("--ranks 4 --tokens 24 --hidden 352 --dtype {dtype} {calls} {place}");
            let report = report(Path::new(""), &format!("run {flags}"))?;
            expect_eq!((&report["verified"], &report["dtype"]), (&json!(true), &json!(dtype)));
        }
    }
    Ok(())
}

#[gtest]
fn the_wire_rate_counts_the_bytes_of_the_format() -> Result<()> {
    for mode in ["normal", "low-latency"] {
        let flags = "--dtype nvfp4 --fp8-combine --nodes 2 --link tcp --only dispatch,combine";
        let report = report(Path::new(""), &format!("bench {DENSE} --mode {mode} {flags}"))?;
        for line in lines(&report) {
            let returned = if mode == "normal" { 5.0 } else { 15.0 };
            let bytes = if line["op"] == "dispatch" { 5.0 * 144.0 } else { returned * 272.0 };
            expect_that!(number(line, "wire_gbps") * number(line, "us") * 1e3, near(bytes, 0.01));
        }
    }
    Ok(())
}

#[gtest]
fn spare_slots_even_out_the_load_and_lose_no_row() -> Result<()> {
    let skew = |report: &Value| {
        let load: Vec<f64> = serde_json::from_value(report["load_per_rank"].clone()).unwrap();
        load.iter().copied().fold(0.0, f64::max) * load.len() as f64 / load.iter().sum::<f64>()
    };
    for flags in ["", "--nodes 2 --link tcp --layout per-expert", "--mode low-latency"] {
        let run = |more| report(Path::new(""), &format!("run --hidden 16 {flags} {more}"));
        let (before, after) = (run("")?, run("--balance 2")?);
        expect_eq!(after["verified"], json!(true));
        expect_eq!(after["rows_per_expert"], before["rows_per_expert"]);
        expect_that!((skew(&before), skew(&after)), (gt(1.2), le(1.05)), "{flags}");
    }
    let uneven = "run --ranks 3 --experts 4 --topk 2 --hidden 16 --tokens 9 --balance 2";
    for mode in ["normal", "low-latency"] {
        expect_eq!(
            report(Path::new(""), &format!("{uneven} --mode {mode}"))?["verified"],
            json!(true)
        );
    }
    let too_many = "run --ranks 3 --experts 4 --hidden 16 --mode low-latency --balance 3";
    expect_that!(
        refusal(Path::new(""), &[], too_many)?,
        contains_substring("lacks only 2 of the 4")
    );
    let timed = report(Path::new(""), &format!("bench {DENSE} --balance 1 --only balance"))?;
    expect_eq!(calls(&timed), "balance caller");
    Ok(())
}
