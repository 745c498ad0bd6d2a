//! The `ferry` command as a user runs it, on the CPU.

mod balance;
mod command;
mod modelled;
mod sweep;
mod variants;

use std::ffi::CStr;
use std::net::TcpListener;
use std::path::Path;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use googletest::prelude::{contains_substring, expect_eq, expect_that, gt, gtest};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{ferry, lines, refusal, report};

/// Five tokens, top-2 of 4 experts. Two ranks get three and two of them.
const IDS: [i64; 10] = [0, 3, 1, 0, 2, -1, 3, 3, -1, -1];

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
        (&[][..], "run --ranks 1025", "1025 is not in 1..=1024"),
        (&[], "run --ranks 2 --nodes 3", "3 nodes need at least 3 ranks, and there are 2"),
        (&[], "run --link pigeon", "auto, verbs, libfabric, tcp"),
        (
            &[("FERRY_LINK", "pigeon")],
            "run",
            "FERRY_LINK: \"pigeon\" is not auto, verbs, libfabric, tcp or nvshmem",
        ),
        (
            &[("NCCL_IB_DISABLE", "1")],
            "run --nodes 2 --link verbs",
            "NCCL_IB_DISABLE=1 turns them off",
        ),
        (&[("RANK", "0"), ("WORLD_SIZE", "2")], "run", "FERRY_RENDEZVOUS: it is not set"),
        (
            &[("RANK", "0"), ("WORLD_SIZE", "1")],
            "run --ranks 2",
            "--ranks is 2, but the launcher has started 1",
        ),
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
    for (mode, expected) in [
        ("normal", [&["layout caller"], &calls[..]].concat()),
        ("low-latency", [&calls[..], &["step lent", "step caller", "split caller"]].concat()),
    ] {
        let report = report(
            Path::new(""),
            &format!("bench --tokens 16 --hidden 256 --experts 8 --dtype fp8 --mode {mode}"),
        )?;
        let names: Vec<String> = lines(&report)
            .map(|line| format!("{} {}", line["op"], line["memory"]).replace('"', ""))
            .collect();
        expect_eq!(names, expected);
        for field in lines(&report).flat_map(|line| [&line["us"], &line["roofline"]]) {
            expect_that!(field.as_f64().unwrap_or(0.0), gt(0.0));
        }
    }
    Ok(())
}

#[gtest]
fn the_built_in_routing_verifies_on_two_and_four_nodes() -> Result<()> {
    for (nodes, mode) in [(2, "normal"), (4, "normal"), (2, "low-latency"), (4, "low-latency")] {
        let report =
            report(Path::new(""), &format!("run --nodes {nodes} --link tcp --mode {mode}"))?;
        expect_eq!(
            [&report["verified"], &report["link"], &report["nodes"]],
            [&json!(true), &json!("tcp"), &json!(nodes)]
        );
    }
    Ok(())
}

/// Rank 0 has two tokens and the others one, and rank `n` has expert `n`.
#[gtest]
fn a_token_crosses_once_for_each_other_node() -> Result<()> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("routing"), npy("<i8", false, "(5, 2)", cast_slice(&IDS)))?;
    for (options, link, rows) in
        [("", json!(null), 0), ("--nodes 2", json!("tcp"), 2), ("--nodes 4", json!("tcp"), 4)]
    {
        for command in ["run", "run --mode low-latency", "bench"] {
            let report = report(
                folder.path(),
                &format!("{command} --routing routing --ranks 4 --hidden 9 --link tcp {options}"),
            )?;
            expect_eq!(
                [&report["link"], &report["wire_rows"]],
                [&link, &json!(rows)],
                "{command} {options}"
            );
        }
    }
    Ok(())
}

#[gtest]
fn without_verbs_there_is_one_warning() -> Result<()> {
    let output = ferry(
        Path::new(""),
        &[("NCCL_IB_DISABLE", "1"), ("FERRY_LOG", "")],
        "run --nodes 4 --tokens 4",
    )?;
    expect_eq!(String::from_utf8(output.stderr)?.matches("using TCP between nodes").count(), 1);
    expect_that!(
        String::from_utf8(output.stdout)?,
        contains_substring("nodes     4 on one host, over tcp")
    );
    Ok(())
}

/// If the ranks were threads, the error would say that NVSHMEM needs a process for each.
#[gtest]
fn for_nvshmem_the_ranks_are_processes_and_their_error_is_said_once() -> Result<()> {
    let home = ("NVSHMEM_HOME", "/nowhere");
    for (variables, link) in
        [(&[home][..], "--link nvshmem"), (&[home, ("FERRY_LINK", "nvshmem")], "")]
    {
        let error = refusal(Path::new(""), variables, &format!("run --nodes 2 --ranks 4 {link}"))?;
        expect_eq!(error.lines().count(), 1, "{error}");
        for part in [
            "rank 0 failed: it runs on the CPU",
            "/nowhere/lib/",
            "3.4.5, 3.5.19, 3.7.2, 3.8.0",
            "=verbs",
        ] {
            expect_that!(error, contains_substring(part));
        }
    }
    Ok(())
}

#[gtest]
fn bench_gives_the_baselines_of_tcp() -> Result<()> {
    for (mode, extra) in
        [("normal", "/tenth/1/us"), ("low-latency", "/dispatch_alone/after_idle_us")]
    {
        let report = report(
            Path::new(""),
            &format!("bench --nodes 2 --link tcp --tokens 16 --hidden 256 --mode {mode}"),
        )?;
        for field in ["/socket/stream_gbps", "/socket/one_way_us", "/results/1/wire_gbps", extra] {
            expect_that!(
                report.pointer(field).and_then(Value::as_f64).unwrap_or(0.0),
                gt(0.0),
                "{field}"
            );
        }
    }
    Ok(())
}

/// Two processes of a torchrun on each of two hosts, which this one plays.
#[gtest]
fn under_a_launcher_each_process_is_a_rank_and_the_first_reports() -> Result<()> {
    let port = (29_500..30_000)
        .find(|port| TcpListener::bind(("127.0.0.1", port + 1)).is_ok())
        .unwrap_or(0)
        .to_string();
    let rank = |rank: usize| {
        let [rank, local_rank, node] = [rank, rank % 2, rank / 2].map(|number| number.to_string());
        let variables = [
            ("RANK", &*rank),
            ("WORLD_SIZE", "4"),
            ("LOCAL_RANK", &local_rank),
            ("LOCAL_WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
            ("FERRY_SECRET", "secret"),
            ("FERRY_NODE_ID", &node),
            ("FERRY_TIMEOUT", "60"),
        ];
        ferry(Path::new(""), &variables, "run --link tcp --tokens 20 --json")
    };
    let outputs = thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|index| scope.spawn(move || rank(index)))
            .map(|thread| thread.join().unwrap())
    });
    let outputs = outputs.into_iter().collect::<Result<Vec<_>>>()?;
    ensure!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    ensure!(outputs[1..].iter().all(|output| output.stdout.is_empty()));
    let report: Value = serde_json::from_slice(&outputs[0].stdout)?;
    expect_eq!(
        [&report["verified"], &report["ranks"], &report["nodes"]],
        [&json!(true), &json!(4), &json!(2)]
    );
    Ok(())
}

/// The libraries in the dynamic section of the program, which the loader must find before it
/// starts.
#[gtest]
fn it_starts_without_libibverbs_cuda_or_nvshmem() -> Result<()> {
    let program = fs::read(env::var("FERRY_PROGRAM")?)?;
    let number = |at: usize, bytes: usize| {
        program[at..at + bytes].iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    };
    let section = |index: usize| number(0x28, 8) + index * number(0x3a, 2);
    let dynamic = (0..number(0x3c, 2)).map(section).find(|header| number(header + 4, 4) == 6);
    let dynamic = dynamic.context("it has no dynamic section")?;
    let (entries, names) =
        (number(dynamic + 0x18, 8), number(section(number(dynamic + 0x28, 4)) + 0x18, 8));
    let needed = (entries..entries + number(dynamic + 0x20, 8))
        .step_by(16)
        .filter(|&entry| number(entry, 8) == 1);
    let name = |entry: usize| {
        Ok(CStr::from_bytes_until_nul(&program[names + number(entry + 8, 8)..])?.to_str()?)
    };
    let needed = needed.map(name).collect::<Result<Vec<_>>>()?;
    let of_the_system =
        ["libc.", "libm.", "libdl.", "libpthread.", "librt.", "libutil.", "libgcc_s.", "ld-linux"];
    ensure!(needed.contains(&"libc.so.6"), "{needed:?}");
    ensure!(
        needed.iter().all(|name| of_the_system.iter().any(|prefix| name.starts_with(prefix))),
        "{needed:?}"
    );
    Ok(())
}
