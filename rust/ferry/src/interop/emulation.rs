//! Switches with which tests and `ferry bench` make ranks on one GPU behave more like those of a real
//! node. Each is an environment variable that a group reads when it forms. The CPU ignores them.

use ferry_bootstrap::Setting;

/// Budgets each rank as if it had its GPU to itself, except that the SMs of all must still fit.
pub const OWN_GPU: &str = "FERRY_TEST_OWN_GPU";

/// Puts all of a window but its signals in pinned host memory. A node's ranks must be threads.
pub const FAR_DATA: &str = "FERRY_TEST_FAR_DATA";

/// Whether one of these switches is on.
pub fn is_on(variable: &str) -> bool {
    Setting::from_env(variable).is_some_and(|setting| setting.is_on())
}
