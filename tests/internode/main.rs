//! Groups of several nodes, on loopback alone. The tables of `//tests:intranode` and
//! `//tests:low_latency` run across nodes too, as their cases `cpu_nodes` and `cuda_nodes`.

mod faults;
mod gdrcopy;
mod nvshmem;
mod scale;
mod topologies;
