//! The guest's network: changes to it that a test undoes at its end, and the adapters' counters.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use ferry_test_support::Job;

/// Runs a script, with `$n` as each of the four adapters' numbers.
pub fn for_each_adapter(script: &str) -> Result<()> {
    ensure!(
        env::current_dir()?.as_os_str() == "/test" && fs::exists("/sys/class/net/switch")?,
        "this is not the guest"
    );
    // BusyBox's shell would otherwise run its own, more limited `ip` and `tc`.
    let tools = r#"ip() { /bin/ip "$@"; }; tc() { /bin/tc "$@"; }"#;
    let status = Command::new("sh")
        .args(["-ec", &format!("{tools}; for n in 1 2 3 4; do {script}; done")])
        .status()?;
    ensure!(status.success(), "{script}: {status}");
    Ok(())
}

/// A change to the fabric, which the test's own process undoes at its end.
pub struct Change(&'static str);

impl Change {
    pub fn new(make: &str, undo: &'static str) -> Result<Self> {
        if Job::is_parent() {
            Self::apply(make)?;
        }
        Ok(Self(undo))
    }

    pub fn apply(script: &str) -> Result<()> {
        for_each_adapter(script)?;
        // The kernel updates the ports and their GID tables in the background.
        if script.contains(" address ") || script.contains(" link ") {
            thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        Self::apply(self.0).expect("the fabric can be restored");
    }
}

/// Puts a cable with an MTU of 1500 between adapter 2 and the switch. Narrowing its own cable would not
/// do: Soft-RoCE is told of those drops, and resends at once until the guest's kernel locks up.
pub fn with_a_narrow_hop() -> Result<Change> {
    Change::new(
        "[ $n = 2 ] || continue; ip link add hop up type bridge mcast_snooping 0; \
         ip link add q2 mtu 1500 type veth peer name r2 mtu 1500; ip link set p2 master hop; \
         ip link set q2 master hop up; ip link set r2 master switch up",
        "[ $n = 2 ] || continue; ip link del q2; ip link set p2 master switch; ip link del hop",
    )
}

pub fn without_ipv4() -> Result<Change> {
    Change::new(
        "ip -4 address del 192.0.2.$n/24 dev e$n",
        "ip -4 address add 192.0.2.$n/24 dev e$n; ip -4 route add 192.0.2.0/24 dev e$n table 10$n",
    )
}

/// Gives every adapter the others' MAC addresses until it is dropped. No ARP is then needed, so a
/// path that drops everything fails only once it carries data.
pub fn with_known_addresses() -> Result<Change> {
    Change::new(
        "for m in 1 2 3 4; do ip neighbour replace 192.0.2.$m lladdr 02:00:00:00:00:0$m dev e$n; done",
        "ip neighbour flush dev e$n nud permanent",
    )
}

/// Until it is dropped, no adapter answers ARP.
pub fn without_arp() -> Result<Change> {
    Change::new(
        "sysctl -qw net.ipv4.conf.e$n.arp_ignore=8; ip -4 neighbour flush dev e$n",
        "sysctl -qw net.ipv4.conf.e$n.arp_ignore=0",
    )
}

/// One hardware counter of each adapter.
pub fn counters(name: &str) -> Result<Vec<u64>> {
    let read =
        |n| fs::read_to_string(format!("/sys/class/infiniband/rxe{n}/ports/1/hw_counters/{name}"));
    (1..=4).map(|n| Ok(read(n)?.trim().parse::<u64>()?)).collect()
}
