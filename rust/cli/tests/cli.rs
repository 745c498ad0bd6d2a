//! The `ferry` command as a user runs it, on the CPU.

use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use googletest::prelude::{contains_substring, expect_eq, expect_that, gt, gtest};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Five tokens, top-2 of 4 experts. Two ranks get three and two of them.
const IDS: [i64; 10] = [0, 3, 1, 0, 2, -1, 3, 3, -1, -1];

/// Runs it as `bazel run` does, away from the folder that paths are relative to.
fn ferry(folder: &Path, variables: &[(&str, &str)], arguments: &str) -> Result<Output> {
    let mut command = Command::new(env::var("FERRY_PROGRAM")?);
    command.env("FERRY_DEVICE", "cpu").env("BUILD_WORKING_DIRECTORY", folder);
    Ok(command.envs(variables.iter().copied()).args(arguments.split_whitespace()).output()?)
}

fn report(folder: &Path, arguments: &str) -> Result<Value> {
    let output = ferry(folder, &[], &format!("{arguments} --json"))?;
    ensure!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn refusal(folder: &Path, variables: &[(&str, &str)], arguments: &str) -> Result<String> {
    let output = ferry(folder, variables, arguments)?;
    ensure!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{output:?}");
    Ok(String::from_utf8(output.stderr)?.trim_end().to_owned())
}

fn npy(element: &str, fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header =
        format!("{{'descr': '{element}', 'fortran_order': {order}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn safetensors(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Result<Vec<u8>> {
    let view = |&(name, dtype, shape, data): &(_, _, &[usize], _)| {
        Ok((name, TensorView::new(dtype, shape.to_vec(), data)?))
    };
    Ok(safetensors::serialize(tensors.iter().map(view).collect::<Result<Vec<_>>>()?, None)?)
}

#[gtest]
fn the_built_in_routing_verifies_in_every_mode_and_type() -> Result<()> {
    for options in ["", "--dtype fp8", "--mode low-latency", "--mode low-latency --dtype fp8"] {
        let report = report(Path::new(""), &format!("run --tokens 40 --hidden 200 {options}"))?;
        let rows: u64 = report["rows_per_expert"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_u64)
            .sum();
        expect_eq!(
            (&report["verified"], &report["device"], rows),
            (&json!(true), &json!("cpu"), 8 * 40 * 8)
        );
    }
    let output = ferry(Path::new(""), &[("FERRY_ARENA_BYTES", "0"), ("FERRY_DEVICE", "")], "run")?;
    expect_that!(
        String::from_utf8(output.stdout)?,
        contains_substring("every element equals the reference")
    );
    Ok(())
}

#[gtest]
fn every_format_gives_the_same_counts() -> Result<()> {
    let by_column: Vec<u8> = [0, 1]
        .iter()
        .flat_map(|slot| (0..5).flat_map(move |token| (IDS[2 * token + slot] as i16).to_be_bytes()))
        .collect();
    let (folder, narrow) = (TempDir::new()?, IDS.map(|id| id as i32));
    for contents in [
        npy("<i8", false, "(5, 2)", cast_slice(&IDS)),
        npy("|i1", false, "(5, 2)", &IDS.map(|id| id as u8)),
        npy(">i2", true, "(5, 2)", &by_column),
        safetensors(&[
            ("topk_idx", Dtype::I32, &[5, 2], cast_slice(&narrow)),
            ("topk_weights", Dtype::BF16, &[5, 2], &[0x3e; 20]),
        ])?,
    ] {
        fs::write(folder.path().join("routing"), contents)?;
        for (options, per_rank, per_expert) in [
            ("", json!([2, 3]), json!([2, 1, 1, 2])),
            ("--mode low-latency", json!([2, 3]), json!([2, 1, 1, 2])),
            ("--tokens 1", json!([1, 2]), json!([1, 0, 0, 2])),
            ("--experts 5", json!([3, 2]), json!([2, 1, 1, 2, 0])),
        ] {
            let report = report(
                folder.path(),
                &format!("run --routing routing --ranks 2 --hidden 9 {options}"),
            )?;
            expect_eq!(
                [&report["verified"], &report["rows_per_rank"], &report["rows_per_expert"]],
                [&json!(true), &per_rank, &per_expert]
            );
        }
    }
    Ok(())
}

#[gtest]
fn a_long_recording_goes_through_low_latency_mode_in_steps() -> Result<()> {
    let (folder, ids) =
        (TempDir::new()?, (0..601).map(|token| (token % 3) as u8).collect::<Vec<_>>());
    fs::write(folder.path().join("long.npy"), npy("|u1", false, "(601, 1)", &ids))?;
    let report =
        report(folder.path(), "run --routing long.npy --ranks 2 --hidden 16 --mode low-latency")?;
    expect_eq!(
        [&report["verified"], &report["rows_per_expert"]],
        [&json!(true), &json!([201, 200, 200])]
    );
    Ok(())
}

#[gtest]
fn a_bad_file_is_named_with_its_cause() -> Result<()> {
    let folder = TempDir::new()?;
    expect_that!(
        refusal(folder.path(), &[], "run --routing absent")?,
        contains_substring("absent: No such file")
    );
    for (contents, options, cause) in [
        (b"hello".to_vec(), "", "it is neither .npy nor safetensors"),
        (b"\x93NUMPY\x01".to_vec(), "", "its .npy header is damaged"),
        (npy("<f4", false, "(1, 1)", &[0; 4]), "", "it holds '<f4', not integers"),
        (npy("<i4", false, "(4,)", &[0; 16]), "", "its shape is [4], not [tokens, topk]"),
        (
            npy("<i4", false, "(4, 2)", &[0; 16]),
            "",
            "it has 16 bytes of data, and its shape needs 32",
        ),
        (npy("|i1", false, "(1, 33)", &[0; 33]), "", "its top-k is 33, but must be from 1 to 32"),
        (npy("|i1", true, "(3, 0)", &[]), "", "its top-k is 0, but must be from 1 to 32"),
        (
            npy("|i1", false, "(1, 2)", &[0, 1]),
            "--topk 4",
            "its top-k is 2, and the options ask for 4",
        ),
        (
            npy("|u1", false, "(2, 1)", &[0, 200]),
            "--experts 8",
            "token 1, slot 0 names expert 200, but there are 8",
        ),
        (
            npy("|i1", false, "(1, 2)", &[0, 0xfe]),
            "",
            "token 0, slot 1 names expert -2, but there are 1",
        ),
        (
            safetensors(&[("ids", Dtype::U8, &[1, 1], &[0])])?,
            "",
            "it has no tensor named topk_idx, only [\"ids\"]",
        ),
        (
            safetensors(&[
                ("topk_idx", Dtype::U8, &[1, 1], &[0]),
                ("topk_weights", Dtype::F32, &[1], &[0; 4]),
            ])?,
            "",
            "topk_weights has the shape [1], and topk_idx [1, 1]",
        ),
    ] {
        fs::write(folder.path().join("bad"), contents)?;
        expect_that!(
            refusal(folder.path(), &[], &format!("run --routing bad {options}"))?,
            contains_substring(format!("error: bad: {cause}"))
        );
    }
    Ok(())
}

#[gtest]
fn bad_options_and_variables_are_named() -> Result<()> {
    for (variables, arguments, cause) in [
        (&[][..], "run --ranks 65", "65 is not in 1..=64"),
        (&[], "run --experts 4 --topk 5", "top-5 needs at least 5 experts, and there are 4"),
        (&[], "run --tokens 4096 --hidden 16777216", "bytes of memory, and the host has"),
        (&[], "run --model gpt-2", "deepseek-v3"),
        (&[("FERRY_DEVICE", "tpu")], "run", "auto, cuda, cpu"),
        (
            &[("FERRY_TIMEOUT", "soon")],
            "run",
            "FERRY_TIMEOUT: \"soon\" is not a positive number of seconds",
        ),
        (
            &[("FERRY_ARENA_BYTES", "-1")],
            "run",
            "FERRY_ARENA_BYTES: \"-1\" is not a number of bytes",
        ),
        (
            &[("CUDA_VISIBLE_DEVICES", "")],
            "run --device cuda",
            "no NVIDIA GPU and driver were found",
        ),
    ] {
        expect_that!(refusal(Path::new(""), variables, arguments)?, contains_substring(cause));
    }
    Ok(())
}

#[gtest]
fn a_model_presets_the_shape_and_options_override_it() -> Result<()> {
    for mode in ["normal", "low-latency"] {
        for tokens in [0, 3] {
            let report = report(
                Path::new(""),
                &format!(
                    "run --model gpt-oss-20b --topk 2 --ranks 3 --tokens {tokens} --mode {mode}"
                ),
            )?;
            expect_eq!(
                ["hidden", "experts", "topk", "verified"].map(|field| report[field].clone()),
                [json!(2880), json!(32), json!(2), json!(true)]
            );
        }
    }
    Ok(())
}

#[gtest]
fn bench_reports_every_call_in_both_kinds_of_memory() -> Result<()> {
    let calls = ["dispatch lent", "dispatch caller", "combine lent", "combine caller"];
    for (mode, expected) in
        [("normal", [&["layout caller"], &calls[..]].concat()), ("low-latency", calls.to_vec())]
    {
        let report = report(
            Path::new(""),
            &format!("bench --tokens 16 --hidden 256 --experts 8 --dtype fp8 --mode {mode}"),
        )?;
        let results = || report["results"].as_array().into_iter().flatten();
        let names: Vec<String> = results()
            .map(|line| format!("{} {}", line["op"], line["memory"]).replace('"', ""))
            .collect();
        expect_eq!(names, expected);
        for field in results().flat_map(|line| [&line["us"], &line["roofline"]]) {
            expect_that!(field.as_f64().unwrap_or(0.0), gt(0.0));
        }
    }
    Ok(())
}
