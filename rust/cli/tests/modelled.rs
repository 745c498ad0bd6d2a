//! `--link model` and `--return-path`. A busy machine only makes a call slower, so times are checked
//! against the least that the model allows.

use std::path::Path;

use anyhow::{Context, Result};
use googletest::prelude::{contains_substring, expect_eq, expect_ge, expect_that, gtest};
use serde_json::{Value, json};

use crate::command::{ferry, lines, refusal, report};

fn bench(arguments: &str) -> Result<Value> {
    report(Path::new(""), &format!("bench --link model --ranks 4 --experts 16 {arguments}"))
}

fn first_us(report: &Value) -> Result<f64> {
    lines(report).next().and_then(|line| line["us"].as_f64()).context("it has no time")
}

#[gtest]
fn no_call_is_faster_than_its_bytes_allow() -> Result<()> {
    for call in [
        "--only dispatch",
        "--only combine",
        "--only dispatch --mode low-latency",
        "--only combine --mode low-latency --return-path node-sums",
    ] {
        let report =
            bench(&format!("--link-rate 4 --tokens 64 --hidden 4096 --memory caller {call}"))?;
        let bits = 16.0 * 4096.0 * report["wire_rows"].as_f64().context("it has no rows")?;
        expect_ge!(bits, 60.0 * 16.0 * 4096.0);
        // The last put of a batch of calls may still be on its way when the batch ends.
        expect_ge!(first_us(&report)?, 0.98 * bits / 4e3, "{call}");
    }
    Ok(())
}

#[gtest]
fn a_dispatch_takes_a_latency_and_a_combine_on_rails_takes_two() -> Result<()> {
    let small = "--mode low-latency --tokens 4 --hidden 8 --memory caller --link-latency 500";
    expect_ge!(first_us(&bench(&format!("{small} --only dispatch"))?)?, 500.0);
    expect_ge!(first_us(&bench(&format!("{small} --only combine --return-path rail"))?)?, 1000.0);
    Ok(())
}

#[gtest]
fn the_figures_are_labelled_as_modelled() -> Result<()> {
    let report = bench("--tokens 2 --hidden 8")?;
    expect_eq!(report["modelled"], json!({"gigabits_per_second": 400.0, "latency_us": 5.0}));
    let calls: Vec<_> = lines(&report).map(|line| line["op"].clone()).collect();
    expect_eq!(calls, ["plan", "dispatch", "combine", "combine"]);
    let arguments = "bench --link model --nodes 3 --tokens 1 --hidden 8 --only plan";
    let text = String::from_utf8(ferry(Path::new(""), &[], arguments)?.stdout)?;
    expect_that!(
        text,
        contains_substring("3 on one host, over a modelled link of 400 Gb/s and 5 µs")
    );
    expect_that!(text, contains_substring("against played peers"));
    expect_that!(text, contains_substring("24 ranks"));
    Ok(())
}

#[gtest]
fn every_return_path_is_verified_over_the_model() -> Result<()> {
    let run = "run --link model --ranks 6 --nodes 3 --mode low-latency --tokens 9";
    for (path, named) in
        [("direct", json!(null)), ("rail", json!("rail")), ("node-sums", json!("node-sums"))]
    {
        let report = report(Path::new(""), &format!("{run} --return-path {path}"))?;
        expect_eq!((&report["verified"], &report["return_path"]), (&json!(true), &named));
    }
    let output = ferry(Path::new(""), &[("FERRY_RETURN_PATH", "node-sums")], run)?;
    let text = String::from_utf8(output.stdout)?;
    expect_that!(text, contains_substring("the return path node-sums"));
    expect_that!(text, contains_substring("every element equals the reference"));
    Ok(())
}

#[gtest]
fn what_the_model_cannot_do_is_refused() -> Result<()> {
    for (arguments, cause) in [
        ("bench --link-rate 100", "--link-rate and --link-latency need --link model"),
        ("bench --link model --link-rate 0", "not a number from 0.001 to 100000"),
        ("bench --link model --link-latency nan", "not a number from 0 to 1000000"),
        ("bench --link model --nodes 1", "needs at least 2 nodes"),
        (
            "bench --link model --ranks 7 --tokens 1",
            "needs equal nodes, and 2 do not divide 7 ranks",
        ),
        ("bench --link model --only step", "times the calls of normal mode singly"),
        (
            "bench --link model --only plan --tokens 5000 --hidden 8",
            "at most 4096 tokens, not 5000",
        ),
        ("bench --only plan", "--only plan is for normal mode with --link model"),
        ("doctor --link model", "--link model is for run and bench"),
        ("run --return-path rail", "--return-path is for low-latency mode"),
        ("run --mode low-latency --return-path far", "is not direct, rail or node-sums"),
    ] {
        expect_that!(refusal(Path::new(""), &[], arguments)?, contains_substring(cause));
    }
    Ok(())
}
