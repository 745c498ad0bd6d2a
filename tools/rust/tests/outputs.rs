//! Checks what the rules build, found through `data` and `env`.

use std::process::Command;
use std::{env, fs};

use anyhow::Result;

#[test]
fn a_program_runs_from_its_rootpath() -> Result<()> {
    assert_eq!(Command::new(env::var("PROGRAM")?).arg("two").output()?.stdout, b"14\n");
    Ok(())
}

#[test]
fn outputs_hold_no_path_of_the_build() -> Result<()> {
    for variable in ["PROGRAM", "SHARED_LIBRARY"] {
        let bytes = fs::read(env::var(variable)?)?;
        let text = String::from_utf8_lossy(&bytes);
        for folder in ["/execroot/", "/external/toolchain/", "/external/crates/"] {
            assert!(!text.contains(folder), "{variable} holds a path with {folder}");
        }
    }
    Ok(())
}
