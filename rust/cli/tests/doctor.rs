//! `ferry doctor` as a user runs it, on the CPU and over loopback. `//tests:roce` has its verbs.

use std::env;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use googletest::prelude::{contains_substring, expect_eq, expect_lt, expect_that, gtest};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

type Variables<'a> = &'a [(&'a str, &'a str)];

/// Without verbs, whatever adapters this machine has.
fn doctor(variables: Variables, arguments: &str) -> Result<Command> {
    let mut command = Command::new(env::var("FERRY_PROGRAM")?);
    command.env("FERRY_DEVICE", "cpu").env("FERRY_IB_DISABLE", "1").envs(variables.iter().copied());
    command.arg("doctor").args(arguments.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}

/// The first `started` of a torchrun's ranks, each of them a node. `odd` is set for rank 1 alone.
fn launch(
    [started, ranks]: [usize; 2],
    all: Variables,
    odd: Variables,
    arguments: &str,
) -> Result<Vec<Child>> {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let next =
        || 30_100 + (std::process::id() % 200) as u16 * 10 + NEXT.fetch_add(1, Ordering::Relaxed);
    let mut addresses = (0..100).map(|_| format!("127.0.0.1:{}", next()));
    let address =
        addresses.find(|address| TcpListener::bind(address).is_ok()).context("no port")?;
    let start = |rank: usize| {
        let mut command = doctor(all, arguments)?;
        command.envs(
            [("RANK", rank), ("FERRY_NODE_ID", rank), ("WORLD_SIZE", ranks)]
                .map(|(name, number)| (name, number.to_string())),
        );
        command.env("FERRY_RENDEZVOUS", &address).env("FERRY_SECRET", "secret");
        Ok(command.envs(odd.iter().copied().filter(|_| rank == 1)).spawn()?)
    };
    (0..started).map(start).collect()
}

fn wait(children: Vec<Child>) -> Result<Vec<Output>> {
    children.into_iter().map(|child| Ok(child.wait_with_output()?)).collect()
}

fn report(output: &Output, status: i32) -> Result<Value> {
    ensure!(output.status.code() == Some(status), "{output:?}");
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn list<'a>(report: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> {
    report[name].as_array().into_iter().flatten()
}

/// The values of `field` in the entries that have failed.
fn failed(report: &Value, name: &str, field: &str) -> Value {
    let failed = list(report, name).filter(|entry| entry["status"] == "failed");
    failed.map(|entry| entry[field].clone()).collect()
}

#[gtest]
fn alone_it_takes_stock_and_needs_no_link() -> Result<()> {
    let report = report(&doctor(&[], "--link verbs --json")?.output()?, 0)?;
    expect_eq!(report["ranks"][0]["device"], json!({"value": "CPU", "why": "FERRY_DEVICE=cpu"}));
    expect_eq!(
        report["ranks"][0]["port"],
        json!({"value": null, "why": "FERRY_IB_DISABLE=1 turns them off"})
    );
    expect_eq!([&report["link"]["value"], &report["pairs"]], [&Value::Null, &json!([])]);
    let mut topics: Vec<_> =
        list(&report, "findings").filter_map(|one| one["topic"].as_str()).collect();
    topics.sort_unstable();
    expect_eq!(topics, ["gdrcopy", "gpudirect", "ibgda", "memlock", "nvshmem", "verbs"]);
    Ok(())
}

#[gtest]
fn played_nodes_of_any_size_are_timed_along_their_rails() -> Result<()> {
    let variables = [("NCCL_SOCKET_IFNAME", "lo")];
    let report = report(&doctor(&variables, "--ranks 5 --nodes 3 --json")?.output()?, 0)?;
    expect_eq!(
        report["link"],
        json!({"value": "tcp", "why": "the default is auto, and no rank has an RDMA port"})
    );
    let last = &report["ranks"][3];
    expect_eq!([&last["node"], &last["peer_access"]["value"]], [&json!(1), &json!("2-3")]);
    expect_eq!(last["tcp_address"], json!({"value": "127.0.0.1", "why": "NCCL_SOCKET_IFNAME=lo"}));
    let is_timed = |pair: &&Value| (0..2).all(|end| pair["gbps"][end].as_f64() > Some(0.0));
    let timed: Value =
        list(&report, "pairs").filter(is_timed).map(|pair| pair["ranks"].clone()).collect();
    expect_eq!(timed, json!([[0, 2], [0, 4], [1, 3], [1, 4], [2, 4], [3, 4]]));
    expect_eq!(list(&report, "pairs").count(), 8);
    Ok(())
}

#[gtest]
fn verbs_that_are_asked_for_and_missing_fail() -> Result<()> {
    let report = report(&doctor(&[("FERRY_LINK", "verbs")], "--nodes 2 --json")?.output()?, 1)?;
    expect_eq!(report["link"], json!({"value": "verbs", "why": "FERRY_LINK=verbs"}));
    expect_eq!(failed(&report, "pairs", "link"), json!(["verbs"]));
    expect_eq!(failed(&report, "findings", "ranks"), json!([[0, 1]]));
    Ok(())
}

#[gtest]
fn one_bad_rank_is_named_and_the_other_pairs_are_still_timed() -> Result<()> {
    let outputs = wait(launch([4, 4], &[], &[("NCCL_SOCKET_IFNAME", "nowhere")], "")?)?;
    for output in &outputs {
        expect_eq!(output.status.code(), Some(1));
        expect_eq!(String::from_utf8_lossy(&output.stderr), "error: 3 pairs failed\n");
    }
    ensure!(outputs[1..].iter().all(|output| output.stdout.is_empty()));
    for words in [
        "rank 1: NCCL_SOCKET_IFNAME: no interface fits",
        "ranks 0,2-3: all ranks are on one host",
        "but FERRY_NODE_ID divides the host",
        "3 of 6 pairs between 4 nodes passed; 3 timed",
        "FAILED       rank 1 (node 1, ",
        ") with ranks 0,2-3 (nodes 0,2-3)\n             TCP does not work on rank 1",
    ] {
        expect_that!(String::from_utf8_lossy(&outputs[0].stdout), contains_substring(words));
    }
    Ok(())
}

/// Each of these would end a group's set-up.
#[gtest]
fn a_rank_with_bad_settings_is_named_and_still_takes_part() -> Result<()> {
    for (odd, words) in [
        (&[("FERRY_LINK", "tcp")][..], "the link is tcp, and rank 0 has auto"),
        (&[("FERRY_TIMEOUT", "soon")], "FERRY_TIMEOUT"),
        (&[("NCCL_IB_SL", "99")], "NCCL_IB_SL: \"99\" is not a number"),
        (&[("FERRY_DEVICE", "cuda"), ("CUDA_VISIBLE_DEVICES", "-1")], "CUDA_VISIBLE_DEVICES=-1"),
    ] {
        let report = report(&wait(launch([2, 2], &[], odd, "--json")?)?[0], 1)?;
        expect_eq!(failed(&report, "findings", "ranks"), json!([[1]]));
        let detail = failed(&report, "findings", "detail");
        expect_that!(detail[0].as_str().unwrap_or_default(), contains_substring(words));
        ensure!(report["pairs"][0]["gbps"].is_array(), "{report}");
    }
    Ok(())
}

#[gtest]
fn ranks_that_cannot_meet_each_report_on_themselves() -> Result<()> {
    let outputs = wait(launch([2, 3], &[("FERRY_TIMEOUT", "2")], &[], "--json")?)?;
    for (rank, output) in outputs.iter().enumerate() {
        let report = report(output, 1)?;
        expect_eq!(
            [&report["ranks"][0]["rank"], &report["ranks"][0]["device"]["value"]],
            [&json!(rank), &json!("CPU")]
        );
        expect_eq!(failed(&report, "findings", "topic"), json!(["job"]));
    }
    expect_that!(String::from_utf8_lossy(&outputs[0].stderr), contains_substring(" 2 to join"));

    let variables = [("RANK", "1"), ("WORLD_SIZE", "2"), ("FERRY_RENDEZVOUS", "127.0.0.1:30099")];
    let report = report(&doctor(&variables, "--json")?.output()?, 1)?;
    expect_eq!(report["ranks"][0]["device"]["value"], "CPU");
    expect_that!(
        failed(&report, "findings", "detail").to_string(),
        contains_substring("FERRY_SECRET")
    );
    Ok(())
}

#[gtest]
fn a_rank_that_stops_in_the_transfers_does_not_hang_the_others() -> Result<()> {
    // Twelve nodes take more than a second over their rounds.
    let mut children = launch([12, 12], &[("FERRY_TIMEOUT", "5")], &[], "")?;
    let (mut stopped, mut text) = (children.remove(5), String::new());
    let mut output = BufReader::new(children[0].stdout.take().context("it is piped")?);
    output.read_line(&mut text)?;
    kill_process(Pid::from_child(&stopped), Signal::STOP)?;
    let start = Instant::now();
    let read = output.read_to_string(&mut text);
    let outputs = wait(children);
    stopped.kill()?;
    stopped.wait()?;
    read?;
    expect_lt!(start.elapsed(), Duration::from_secs(15));
    expect_that!(text, contains_substring("\n11    11  "));
    expect_that!(text, contains_substring("job: the checks could not be finished"));
    for output in outputs? {
        expect_eq!(output.status.code(), Some(1));
        expect_that!(String::from_utf8_lossy(&output.stderr), contains_substring("rank 5"));
    }
    Ok(())
}

#[gtest]
fn a_report_has_every_step_and_no_secret() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("report.json");
    let variables =
        [("NCCL_IB_PKEY", "0"), ("NCCL_PLUGIN_API_KEY", "hunter2"), ("HF_HOME", "hunter2")];
    let arguments = format!("--report {} --link tcp", path.display());
    let outputs = wait(launch([2, 2], &variables, &[], &arguments)?)?;
    ensure!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    expect_that!(
        String::from_utf8_lossy(&outputs[0].stdout),
        contains_substring("the link can carry")
    );
    expect_eq!(outputs[1].stdout, b"");

    let text = std::fs::read_to_string(path)?;
    ensure!(!text.contains("hunter2") && !text.contains("secret"), "{text}");
    let file: Value = serde_json::from_str(&text)?;
    expect_eq!([&file["format"], &file["variables"]["NCCL_IB_PKEY"]], [&json!(1), &json!("0")]);
    let of_steps = |pointer| -> Value {
        list(&file, "steps").map(|step| step.pointer(pointer).cloned()).collect()
    };
    expect_eq!(of_steps("/result/verified"), json!([null, true, true, null, null]));
    expect_eq!(
        of_steps("/result/mode"),
        json!([null, "normal", "low-latency", "normal", "low-latency"])
    );
    expect_eq!(of_steps("/rates/1/path"), json!([null, null, null, "link", "link"]));
    Ok(())
}

#[gtest]
fn a_report_ends_with_the_step_that_fails_and_needs_a_writable_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let attempt = |variables, name: &str, flags| -> Result<Output> {
        let path = folder.path().join(name);
        Ok(doctor(variables, &format!("--json --report {} {flags}", path.display()))?.output()?)
    };
    let printed = report(&attempt(&[], "a.json", "--nodes 2 --link verbs")?, 1)?;
    let file: Value = serde_json::from_slice(&std::fs::read(folder.path().join("a.json"))?)?;
    expect_eq!(file, printed);
    expect_eq!(list(&file, "steps").count(), 1);
    expect_eq!(failed(&file["steps"][0]["result"], "findings", "topic"), json!(["verbs"]));

    let file = report(&attempt(&[("FERRY_ARENA_BYTES", "lots")], "b.json", "")?, 1)?;
    expect_that!(file["steps"][1]["error"].to_string(), contains_substring("FERRY_ARENA_BYTES"));

    let refusal = attempt(&[], "missing/c.json", "")?;
    expect_eq!((refusal.status.code(), &refusal.stdout[..]), (Some(1), &b""[..]));
    expect_that!(String::from_utf8_lossy(&refusal.stderr), contains_substring("missing/c.json"));
    Ok(())
}
