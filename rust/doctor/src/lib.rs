//! `ferry doctor`: it shows what each rank would use and why, what its host lacks, and whether test
//! traffic passes between every pair of nodes.
//!
//! The doctor takes the steps of a group's set-up, through the same link providers. A group gives
//! up at the first failure. The doctor records the failure and goes on, for as long as the ranks
//! can reach each other through the bootstrap.
//!
//! | Module | Job |
//! | --- | --- |
//! | `command` | The main thread, which starts the ranks and prints the report |
//! | `participant`, `rank` | Each rank's device and settings, and its steps |
//! | `diagnostics` | Probes the links, and decides which of them get test traffic |
//! | `host` | Checks the host's drivers, kernel modules and limits |
//! | `plan`, `transfers`, `traffic` | Which pairs are tried, the collective rounds, and one pair's puts |
//! | `report`, `text` | The results, as JSON and as text |
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod command;
mod diagnostics;
mod host;
mod options;
mod participant;
mod plan;
mod rank;
mod report;
#[cfg(test)]
mod tests;
mod text;
mod traffic;
mod transfers;
mod update;
mod watchdog;
mod words;

pub use command::Doctor;
pub use options::Options;
