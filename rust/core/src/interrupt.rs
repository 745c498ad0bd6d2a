//! Lets the program that hosts Ferry end a long wait, as Python must for Ctrl-C.

use std::sync::OnceLock;
use std::time::Duration;

/// A shorter wait does not ask, and a longer one about this often.
pub const INTERVAL: Duration = Duration::from_millis(10);

static HOOK: OnceLock<fn() -> bool> = OnceLock::new();

/// A waiting thread calls `hook`, and if that returns true its group ends. The first hook stays.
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
