//! `ferry doctor` on a fabric with known faults.

use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use googletest::prelude::{contains_substring, expect_eq, expect_that, gtest, le, some};
use serde_json::{Value, json};

use crate::fabric::{Change, with_a_narrow_hop, without_ipv4};

/// The command, with NCCL's retries and timeout set for Soft-RoCE, as `job` explains.
fn doctor(arguments: &str) -> Command {
    let mut command = Command::new("./ferry");
    command.args(["doctor", "--json"]).args(arguments.split_whitespace()).stdout(Stdio::piped());
    command.stderr(Stdio::piped()).env("NCCL_IB_RETRY_CNT", "6").env("NCCL_IB_TIMEOUT", "18");
    command
}

fn report(doctor: Child, status: i32) -> Result<Value> {
    let output = doctor.wait_with_output()?;
    let (text, errors) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(output.status.code() == Some(status), "{}: {text}{errors}", output.status);
    Ok(serde_json::from_str(&text)?)
}

/// The values of `field` in the pairs of `link` for which `is_wanted` holds.
fn pairs(report: &Value, link: &str, field: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let all = report["pairs"].as_array().into_iter().flatten();
    all.filter(|pair| pair["link"] == link && is_wanted(pair))
        .map(|pair| pair[field].clone())
        .collect()
}

fn is_timed(pair: &Value) -> bool {
    (0..2).all(|end| pair["gbps"][end].as_f64() > Some(0.0))
}

fn has_failed(pair: &Value) -> bool {
    pair["status"] == "failed"
}

#[gtest]
fn on_an_ipv6_only_fabric_it_explains_the_gid_and_names_a_wrong_one() -> Result<()> {
    let _no_ipv4 = without_ipv4()?;
    let healthy = report(doctor("--nodes 2").spawn()?, 0)?;
    let rank = &healthy["ranks"][1];
    expect_eq!([&healthy["link"]["value"], &rank["port"]["value"]], ["verbs", "rxe2:1"]);
    expect_that!(rank["gid"]["value"].to_string(), contains_substring(" 2001:db8::2"));
    expect_eq!(rank["gid"]["why"], "the first IPv6 GID of RoCE v2, as the port has none of IPv4");
    expect_eq!(pairs(&healthy, "verbs", "ranks", is_timed), json!([[0, 1]]));

    // The index that users copy from IPv4 clusters, on one rank of a launcher's three.
    let start = |rank: usize| {
        let mut command = doctor("");
        command.env("RANK", rank.to_string()).env("FERRY_NODE_ID", rank.to_string());
        command.envs([
            ("WORLD_SIZE", "3"),
            ("FERRY_RENDEZVOUS", "[::1]:29501"),
            ("FERRY_SECRET", "s"),
        ]);
        command.envs((rank == 1).then_some(("NCCL_IB_GID_INDEX", "3"))).spawn()
    };
    let (first, others) = (start(0)?, [start(1)?, start(2)?]);
    let wrong = report(first, 1)?;
    for mut other in others {
        expect_eq!(other.wait()?.code(), Some(1));
    }
    expect_that!(
        wrong["ranks"][1]["gid"]["why"].to_string(),
        contains_substring("rxe2:1 has no GID for NCCL_IB_GID_INDEX=3; its table has [0 fe80::")
    );
    expect_eq!(pairs(&wrong, "verbs", "ranks", has_failed), json!([[0, 1], [1, 2]]));
    expect_eq!(pairs(&wrong, "verbs", "ranks", is_timed), json!([[0, 2]]));
    expect_eq!(wrong["link"]["value"], "tcp");
    expect_eq!(pairs(&wrong, "tcp", "ranks", is_timed), json!([[0, 1], [0, 2], [1, 2]]));
    Ok(())
}

#[gtest]
fn it_names_the_pairs_of_a_narrow_port_and_measures_a_slow_one() -> Result<()> {
    let _narrow = with_a_narrow_hop()?;
    let _slow = Change::new(
        "tc qdisc replace dev p3 root netem rate 4mbit",
        "tc qdisc del dev p3 root 2>/dev/null || true",
    )?;
    // So that the narrow port's pairs fail in two seconds.
    let report = report(doctor("--nodes 3 --link verbs").env("NCCL_IB_TIMEOUT", "16").spawn()?, 1)?;
    expect_eq!(pairs(&report, "verbs", "ranks", has_failed), json!([[0, 1], [1, 2]]));
    let causes = pairs(&report, "verbs", "detail", has_failed);
    for words in ["(rxe1:1, GID ", "(rxe2:1, GID ", "a switch's MTU"] {
        expect_that!(causes[0].to_string(), contains_substring(words));
    }
    // Emulation is too uneven to say which pair is slow beside which, but none beats 4 Mbit/s.
    let rates = pairs(&report, "verbs", "gbps", is_timed);
    expect_that!(rates[0][0].as_f64(), some(le(0.0005)));
    Ok(())
}
