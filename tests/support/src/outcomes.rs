//! Finding out how calls ended. On a GPU a call's error shows only at a later synchronisation.

use std::fmt::Debug;

use anyhow::{Context, Result, anyhow, ensure};
use ferry::{Error, Group};

/// The name that errors give this machine.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The message of a call that must fail. This machine's name is removed from it, so that a test can
/// compare it with a fixed text.
pub fn failure<T>(
    group: &mut Group,
    call: impl FnOnce(&mut Group) -> ferry::Result<T>,
) -> Result<String> {
    let error =
        call(group).and_then(|_| group.synchronize()).err().context("the call succeeded")?;
    Ok(error.to_string().replace(&format!(" on {}", host()), ""))
}

/// Adds a test's `case` to its error. The harness prints only an error's outermost context, so
/// `Context::context` would hide the cause.
pub fn failed_in(case: impl Debug) -> impl FnOnce(anyhow::Error) -> anyhow::Error {
    move |error| anyhow!("{error:#}\nin {case:?}")
}

/// Waits for the group's calls, and checks that they report an expert id out of range if and only
/// if `has_bad_ids`.
pub fn finish_calls(group: &Group, has_bad_ids: bool) -> Result<()> {
    let is_reported = match group.synchronize() {
        Err(Error::ExpertOutOfRange { .. }) => true,
        other => other.map(|()| false)?,
    };
    ensure!(is_reported == has_bad_ids, "ids out of range are not reported as such");
    Ok(())
}
