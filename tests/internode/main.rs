//! Groups of several nodes, which need no network but loopback. The scenario tables of
//! `//tests:intranode` and `//tests:low_latency` also run across nodes, as their cases `cpu_nodes`
//! and `cuda_nodes`.

mod faults;
mod gdrcopy;
mod nvshmem;
mod nvshmem_start;
mod return_paths;
mod scale;
mod single_rows;
mod topologies;
