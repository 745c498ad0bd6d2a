//! `ferry balance`.

use std::fs;

use anyhow::Result;
use bytemuck::cast_slice;
use googletest::prelude::{contains_substring, expect_eq, expect_that, gtest};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{ferry, refusal, report};

/// An `.npy` file of little-endian `i64`.
fn npy(shape: &str, values: &[i64]) -> Vec<u8> {
    crate::npy("<i8", false, &format!("({shape},)"), cast_slice(values))
}

fn folder() -> Result<TempDir> {
    let folder = TempDir::new()?;
    for (name, bytes) in [
        // The experts get 6, 2, 1 and 1 rows. One token names expert 0 twice.
        ("ids.npy", npy("6, 2", &[0, 1, 0, 1, 0, 2, 0, 3, 0, 0, 0, -1])),
        ("a<b>&.npy", npy("4", &[6, 2, 1, 1])),
        ("layers.npy", npy("2, 4", &[1, 1, 1, 5, 6, 2, 1, 1])),
        ("negative.npy", npy("2", &[1, -1])),
        ("zeros.npy", npy("2", &[0, 0])),
        ("text", b"6 2 1 1".to_vec()),
    ] {
        fs::write(folder.path().join(name), bytes)?;
    }
    Ok(folder)
}

#[gtest]
fn routing_and_counts_give_the_same_placement() -> Result<()> {
    let folder = folder()?;
    for file in ["ids.npy", "a<b>&.npy --counts", "layers.npy --counts --layer 1"] {
        let report = report(folder.path(), &format!("balance {file} --ranks 2 --spare 1"))?;
        expect_eq!(report["before"]["load_per_rank"], json!([8.0, 2.0]));
        expect_eq!(report["before"]["hottest_rank"], 1.6);
        expect_eq!(report["after"]["load_per_rank"], json!([5.0, 5.0]));
    }
    Ok(())
}

#[gtest]
fn a_saved_placement_is_judged_on_other_load() -> Result<()> {
    let folder = folder()?;
    let made = report(folder.path(), "balance ids.npy --ranks 2 --output p.json")?;
    let file: Value = serde_json::from_slice(&fs::read(folder.path().join("p.json"))?)?;
    expect_eq!((&file["version"], &file["slots"]), (&json!(1), &made["slots"]));
    let judged = report(folder.path(), "balance layers.npy --counts --layer 0 --placement p.json")?;
    expect_eq!(judged["slots"], made["slots"]);
    // Experts 0 and 1 are on both ranks, so the rank with expert 3 gets 1 + 5 of the 8 rows.
    expect_eq!(judged["after"]["hottest_rank"], 1.5);
    Ok(())
}

#[gtest]
fn the_table_and_the_chart_show_each_rank() -> Result<()> {
    let folder = folder()?;
    let output = ferry(folder.path(), &[], "balance a<b>&.npy --counts --ranks 2 --chart c.svg")?;
    expect_that!(
        String::from_utf8(output.stdout)?,
        contains_substring("rank 1            0.40    1.00")
    );
    let chart = fs::read_to_string(folder.path().join("c.svg"))?;
    for text in ["a&lt;b&gt;&amp;.npy", "rank 1", "1.60", "0.40", "1.00"] {
        expect_that!(chart, contains_substring(text));
    }
    Ok(())
}

#[gtest]
fn bad_input_is_refused_with_its_cause() -> Result<()> {
    let folder = folder()?;
    for (arguments, cause) in [
        ("ids.npy --ranks 2 --spare 3", "they are 3, but rank 0 lacks only 2 of the 4 experts"),
        ("ids.npy --experts 3", "names expert 3, but there are 3"),
        ("ids.npy --ranks 2 --nodes 3", "3 nodes need at least 3 ranks"),
        ("ids.npy --placement text", "it is not JSON of the format ferry-placement"),
        ("ids.npy --placement text --spare 1", "cannot be used with"),
        ("ids.npy --output nowhere/p", "cannot write nowhere/p"),
        ("layers.npy --counts", "it has 2 layers; choose one with --layer"),
        ("layers.npy --counts --layer 0 --experts 5", "it has counts for 4 experts, not 5"),
        ("negative.npy --counts", "expert 1 has -1"),
        ("zeros.npy --counts", "no expert has any rows"),
        ("text --counts", "it is not an .npy file"),
    ] {
        expect_that!(
            refusal(folder.path(), &[], &format!("balance {arguments}"))?,
            contains_substring(cause)
        );
    }
    Ok(())
}
