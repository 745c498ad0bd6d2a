//! `ferry bench` at many points, with its chart and its progress bar.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use googletest::prelude::{contains_substring, expect_eq, expect_that, gtest};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{command, ferry, refusal};

/// What the chart says, in order.
fn texts(svg: &str) -> Vec<&str> {
    svg.split("<text")
        .skip(1)
        .filter_map(|rest| Some(rest.split(['>', '<']).nth(1)?.trim()))
        .collect()
}

/// In pixels: each bar's track, and then the bar.
fn widths(svg: &str) -> Vec<f64> {
    let width = |rest: &str| rest.split("width=\"").nth(1)?.split('"').next()?.parse().ok();
    svg.split("<rect").skip(2).filter_map(width).collect()
}

#[gtest]
fn a_sweep_reports_every_combination_in_order() -> Result<()> {
    let arguments =
        "bench --sweep model=granite-1b,mixtral-8x7b --sweep tokens=3,1 --hidden 64 --json";
    let output = String::from_utf8(ferry(Path::new(""), &[], arguments)?.stdout)?;
    let point = |line| {
        let report: Value = serde_json::from_str(line)?;
        Ok(json!([report["experts"], report["tokens"], report["hidden"]]))
    };
    let points = output.lines().map(point).collect::<Result<Value>>()?;
    expect_eq!(points, json!([[32, 3, 64], [32, 1, 64], [8, 3, 64], [8, 1, 64]]));
    Ok(())
}

#[gtest]
fn a_sweep_that_fails_keeps_its_rows_and_names_the_point() -> Result<()> {
    let folder = TempDir::new()?;
    let arguments = "bench --sweep ranks=2,1 --nodes 2 --link tcp --tokens 1 --hidden 8 --chart c";
    let output = ferry(folder.path(), &[], arguments)?;
    expect_eq!(texts(&fs::read_to_string(folder.path().join("c"))?)[6], "ranks 2");
    let table = String::from_utf8(output.stdout)?;
    let starts: Vec<_> = table.lines().filter_map(|line| line.split_whitespace().next()).collect();
    expect_eq!(starts, ["ranks", "2"]);
    expect_that!(
        String::from_utf8(output.stderr)?,
        contains_substring("at --ranks 1: 2 nodes need")
    );
    for (sweep, cause) in [
        ("hidden=1", "\"hidden\" is not one of tokens, ranks, sms, model, layout, fused"),
        ("layout=dense", "\"dense\" is not per-rank or per-expert"),
        ("weights=1", "\"1\" is not off or on"),
        ("round-once --round-once", "--sweep round-once is for an option that is set already"),
        ("sms=4,0", "\"0\" is not a number from 1 to 128"),
        ("ranks --nodes 2 --link nvshmem", "--sweep ranks does not work with --link nvshmem"),
        ("tokens --tokens 4", "--sweep tokens is for an option that is set already"),
    ] {
        expect_that!(
            refusal(Path::new(""), &[], &format!("bench --sweep {sweep}"))?,
            contains_substring(cause)
        );
    }
    Ok(())
}

#[gtest]
fn the_chart_shows_what_the_report_says() -> Result<()> {
    let folder = TempDir::new()?;
    let arguments = "bench --sweep tokens=1,64 --hidden 4096 --json --chart chart.svg";
    let output = ferry(folder.path(), &[], arguments)?;
    expect_eq!(String::from_utf8(output.stderr)?, "");
    let mut said = [
        "CPU, 2 ranks, hidden 4096, top-8 of 256, uniform routing, BF16 dispatch, normal mode",
        "A full bar is the speed of a plain copy of the same bytes.",
        "dispatch, lent",
        "dispatch, caller",
        "combine, lent",
        "combine, caller",
    ]
    .map(str::to_owned)
    .to_vec();
    let mut drawn = Vec::new();
    for line in String::from_utf8(output.stdout)?.lines() {
        let report: Value = serde_json::from_str(line)?;
        said.push(format!("tokens {}", report["tokens"]));
        for call in report["results"].as_array().into_iter().flatten().skip(1) {
            let [us, percent] = ["us", "roofline"].map(|field| call[field].as_f64().unwrap());
            said.push(if us < 100.0 { format!("{us:.1} µs") } else { format!("{us:.0} µs") });
            drawn.extend([130.0, (1.3 * percent.min(100.0)).round()]);
        }
    }
    let svg = fs::read_to_string(folder.path().join("chart.svg"))?;
    expect_eq!((texts(&svg), drawn.len()), (said.iter().map(String::as_str).collect(), 16));
    expect_eq!(widths(&svg), drawn);
    Ok(())
}

#[gtest]
fn a_chart_without_a_place_is_refused_before_anything_is_measured() -> Result<()> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("old.svg"), "old")?;
    for (path, cause) in [
        (".", "Is a directory"),
        ("no/", "Is a directory"),
        ("no/chart.svg", "No such file or directory"),
        ("old.svg/chart.svg", "Not a directory"),
    ] {
        expect_that!(
            refusal(folder.path(), &[], &format!("bench --chart {path}"))?,
            contains_substring(format!("cannot write the chart to {path}: {cause}"))
        );
    }
    for path in ["old.svg", "new.svg"] {
        refusal(folder.path(), &[], &format!("bench --chart {path} --experts 1 --topk 2"))?;
    }
    expect_eq!(fs::read_dir(folder.path())?.count(), 1);
    expect_eq!(fs::read_to_string(folder.path().join("old.svg"))?, "old");
    Ok(())
}

#[gtest]
fn a_terminal_gets_a_progress_bar_and_the_output_does_not() -> Result<()> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let open = || {
        let terminal = openpt(flags)?;
        unlockpt(&terminal)?;
        ioctl_tiocgptpeer(&terminal, flags).map(|other_side| (terminal, other_side))
    };
    let (terminal, other_side) = open().context("this case needs a pseudo-terminal")?;
    let output = command(Path::new(""), "bench --sweep tokens=1,2 --hidden 8 --json")?
        .env("TERM", "xterm")
        .stderr(other_side)
        .output()?;
    let mut shown = Vec::new();
    // Reading ends with an error once the other side is closed.
    let _ = File::from(terminal).read_to_end(&mut shown);
    let shown = String::from_utf8(shown)?;
    expect_that!(shown, contains_substring("0/2  tokens 1"));
    expect_that!(shown, contains_substring("1/2  tokens 2"));
    let reports = output.stdout.split_inclusive(|&byte| byte == b'\n').map(serde_json::from_slice);
    expect_eq!(reports.collect::<Result<Vec<Value>, _>>()?.len(), 2);
    Ok(())
}
