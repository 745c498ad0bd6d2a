//! Lets the program that hosts Ferry end a long wait, as Python must for Ctrl-C.

use std::sync::OnceLock;
use std::time::Duration;

/// How often a waiting thread checks for an interrupt. A wait that is shorter never checks.
pub const INTERVAL: Duration = Duration::from_millis(10);

static HOOK: OnceLock<fn() -> bool> = OnceLock::new();

/// Installs `hook`, which waiting threads call. If it returns true, the thread gives up and its
/// group ends. Only the first hook that is installed counts.
pub fn watch(hook: fn() -> bool) {
    HOOK.get_or_init(|| hook);
}

/// Whether there is a hook.
pub fn is_watched() -> bool {
    HOOK.get().is_some()
}

/// Whether a thread that has `waited` so long is to give up.
pub fn is_requested(waited: Duration) -> bool {
    waited >= INTERVAL && HOOK.get().is_some_and(|hook| hook())
}
