//! Hosts that are network namespaces, plugged into a bridge that is in a namespace too. Nothing
//! outside those is changed, and they end with the test's process.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use ferry_test_support::{Executor, Job};

/// Set in each rank's process, to the process that holds the switch's namespace.
const SWITCH: &str = "FERRY_TEST_SWITCH";

#[derive(Clone, Copy, Debug)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    fn address(self, host: usize) -> String {
        match self {
            Self::V4 => format!("192.0.2.{}/24", host + 1),
            Self::V6 => format!("2001:db8::{}/64 nodad", host + 1),
        }
    }

    /// An address on the first host.
    pub fn rendezvous(self, port: u16) -> String {
        match self {
            Self::V4 => format!("192.0.2.1:{port}"),
            Self::V6 => format!("[2001:db8::1]:{port}"),
        }
    }
}

/// The start of a command that runs in the namespaces of `process`.
fn enter(process: u32) -> Vec<String> {
    let words = format!("nsenter --target {process} --user --net --preserve-credentials");
    words.split(' ').map(str::to_owned).collect()
}

fn shell(prefix: &[String], script: &str) -> Command {
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]).args(["sh", "-ec", script]);
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

fn run(prefix: &[String], script: &str) -> Result<String> {
    let output = shell(prefix, script).output()?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// From a rank's process, runs a script on the switch. Host `n` is at its port `port<n>`.
pub fn on_switch(script: &str) -> Result<String> {
    // The rank is in the switch's user namespace already.
    run(&["nsenter", "--net", "--target", &env::var(SWITCH)?].map(str::to_owned), script)
}

/// A process that holds a new network namespace, until its input closes.
struct Holder(Child);

impl Holder {
    fn start(mut prefix: Vec<String>, unshare: &str) -> Result<Self> {
        prefix.extend(unshare.split(' ').map(str::to_owned));
        let mut command = shell(&prefix, "echo ready; exec cat");
        let mut holder = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let mut line = String::new();
        BufReader::new(holder.0.stdout.take().context("it is piped")?).read_line(&mut line)?;
        ensure!(line == "ready\n", "`{unshare}` has failed");
        Ok(holder)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // `wait` closes the input first.
        let _ = self.0.wait();
    }
}

/// The namespaces, in the test's own process. In a rank's process it is empty.
pub struct Cluster(Vec<Holder>);

impl Cluster {
    /// Makes hosts with these numbers of ranks, and a job that runs on them.
    pub fn start(job: Job, sizes: &[usize], family: Family) -> Result<(Self, Job)> {
        if !Job::is_parent() {
            return Ok((Self(Vec::new()), job));
        }
        let mut cluster = Self(vec![Holder::start(Vec::new(), "unshare --map-root-user --net")?]);
        let switch = cluster.0[0].0.id();
        run(&enter(switch), "ip link add name switch up type bridge mcast_snooping 0")?;
        let mut prefixes = Vec::new();
        for (host, &size) in sizes.iter().enumerate() {
            let holder = Holder::start(enter(switch), "unshare --net")?;
            let (process, address) = (holder.0.id(), family.address(host));
            let cable = format!("type veth peer name eth0 netns {process}");
            run(&enter(switch), &format!("ip link add name port{host} master switch up {cable}"))?;
            let up = "ip link set dev lo up; ip link set dev eth0 up";
            run(&enter(process), &format!("{up}; ip address add {address} dev eth0"))?;
            prefixes.extend(vec![enter(process); size]);
            cluster.0.push(holder);
        }
        let job = job.launched_by(prefixes, family.rendezvous(29500));
        Ok((cluster, job.variable(SWITCH, |_| switch.to_string())))
    }
}

/// A job with a process for each rank. Only its namespace tells one host from another.
pub fn job(sizes: &[usize]) -> Job {
    Job::new(Executor::CPU, sizes.iter().sum(), 1).bootstrap_at("127.0.0.1")
}
