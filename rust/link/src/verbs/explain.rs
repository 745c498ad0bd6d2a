//! What a failed work request or an adapter's asynchronous event means, in words.

use ibverbs_sys::{self as verbs, ibv_event_type};

use super::addresses::Endpoint;

/// The status for a request that was never acknowledged.
pub const RETRY_EXCEEDED: u32 = 12;

/// The name of each `ibv_wc_status`, and what brings it about.
fn meaning(status: u32) -> (&'static str, &'static str) {
    const BUG: &str = "Ferry asked for something that the adapter cannot do, which is a bug";
    const PEER: &str = "the peer has closed its queue pair, or its adapter has failed";
    match status {
        1 => ("local length error", "the put is larger than the adapter's largest message"),
        2 => ("local queue pair operation error", "this end's port went down, or lost its address"),
        3 => ("local end-to-end context error", BUG),
        4 => (
            "local protection error",
            "the adapter cannot read wire memory; if that is a GPU's, PCIe ACS or the IOMMU may be \
             blocking peer access, and FERRY_NET_GDR_LEVEL=0 stages through the host",
        ),
        5 => (
            "flushed",
            "the queue pair failed earlier: this end's port went down, or it refused a packet of the peer's",
        ),
        6 => ("memory window bind error", BUG),
        7 => (
            "bad response",
            "the peer's adapter gave an answer that does not fit; their firmware may be incompatible",
        ),
        8 => ("local access error", "a put of the peer's named memory that is not registered here"),
        9 => (
            "remote invalid request",
            "the two ends disagree on the MTU, or the peer's adapter refuses RDMA writes",
        ),
        10 => (
            "remote access error",
            "the peer's adapter cannot write its wire memory: the peer has closed its group, or PCIe \
             ACS or the IOMMU blocks access to its GPU, and FERRY_NET_GDR_LEVEL=0 stages through the host",
        ),
        11 => ("remote operation error", PEER),
        RETRY_EXCEEDED => (
            "transport retries exceeded",
            "no acknowledgement came. Likely causes: a port or cable on the path is down; the two \
             addresses have no route between them (IB_ADDR_RANGE or IB_HCA choose others); a switch's \
             MTU is below the ports'; the fabric drops packets under load (IB_TC and IB_SL choose a \
             lossless class, and IB_TIMEOUT waits longer); a partition or firewall blocks it (IB_PKEY, \
             UDP port 4791); or the peer has died",
        ),
        13 => ("receiver not ready", "the peer's proxy has stopped taking signals"),
        14 => ("local reliable datagram violation", BUG),
        15 => ("remote invalid reliable datagram request", BUG),
        16 => ("remote abort", PEER),
        17 => ("invalid end-to-end context number", BUG),
        18 => ("invalid end-to-end context state", BUG),
        19 => ("fatal error", "the adapter has failed; the kernel's log has more"),
        20 => ("response timeout", PEER),
        21 => ("general error", "the adapter does not say why; the kernel's log may"),
        22 => ("tag matching error", BUG),
        23 => ("tag matching rendezvous incomplete", BUG),
        _ => ("unknown to Ferry", "the adapter's manual may explain it"),
    }
}

/// Describes a failed work request. `port_state` is the current state of this end's port.
pub fn failure(ends: &[Endpoint; 2], status: u32, vendor: u32, port_state: &str) -> String {
    let (name, cause) = meaning(status);
    let vendor = if vendor == 0 { String::new() } else { format!(", vendor error {vendor:#x}") };
    describe(ends, &format!("failed with status {status} ({name}{vendor})"), cause, port_state)
}

/// Describes a put that has neither completed nor failed.
pub fn silence(ends: &[Endpoint; 2], waited: std::time::Duration, port_state: &str) -> String {
    describe(
        ends,
        &format!("did not complete in {waited:.1?}"),
        meaning(RETRY_EXCEEDED).1,
        port_state,
    )
}

/// Describes a peer's write that has completed, and whose bytes are not in this rank's memory.
pub fn lost_bytes([ours, theirs]: &[Endpoint; 2]) -> String {
    format!(
        "RDMA from {theirs} to {ours} completed, but its bytes did not arrive: if wire memory is a \
         GPU's, PCIe ACS or the IOMMU may be dropping them, and FERRY_NET_GDR_LEVEL=0 stages through \
         the host"
    )
}

/// What an asynchronous event concerns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// One port. Its connections may outlast the event.
    Port,
    /// One queue pair, whose work requests then fail by themselves.
    QueuePair,
    /// Every connection. No more completions need come.
    Adapter,
}

/// Words for an asynchronous event, unless it does no harm.
pub fn report(event: ibv_event_type) -> Option<(Scope, &'static str)> {
    Some(match event {
        verbs::IBV_EVENT_DEVICE_FATAL => (Scope::Adapter, "the adapter has failed"),
        verbs::IBV_EVENT_CQ_ERR => (Scope::Adapter, "the completion queue has overrun or failed"),
        verbs::IBV_EVENT_QP_FATAL => (Scope::QueuePair, "a queue pair has failed"),
        verbs::IBV_EVENT_QP_REQ_ERR => (Scope::QueuePair, "a peer sent an invalid request"),
        verbs::IBV_EVENT_QP_ACCESS_ERR => (Scope::QueuePair, "a peer's write was refused access"),
        verbs::IBV_EVENT_PORT_ERR => (Scope::Port, "the port went down"),
        verbs::IBV_EVENT_LID_CHANGE => (Scope::Port, "the port's LID has changed"),
        verbs::IBV_EVENT_PKEY_CHANGE => (Scope::Port, "the port's partition keys have changed"),
        verbs::IBV_EVENT_GID_CHANGE => (Scope::Port, "the port's GID table has changed"),
        _ => return None,
    })
}

fn describe([ours, theirs]: &[Endpoint; 2], what: &str, cause: &str, port_state: &str) -> String {
    let port = if port_state == "ACTIVE" {
        String::new()
    } else {
        format!(", and {} is {port_state}", ours.port)
    };
    format!("RDMA from {ours} to {theirs} {what}{port}: {cause}")
}
