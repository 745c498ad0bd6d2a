//! Reads a process's rank and its job's rendezvous from the variables that torchrun, mpirun or srun
//! sets.

use ferry_core::{Error, Result, abi};

use crate::init_method::InitMethod;
use crate::settings::Settings;

/// The variables of one launcher.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    /// A variable that says whether all ranks are on one host. If so it equals the number of ranks,
    /// or for Slurm, which counts hosts, 1.
    local_ranks: &'static str,
    /// Variables that together tell the job from any other on its host.
    job: &'static [&'static str],
}

/// The innermost launcher comes first, because torchrun under srun leaves the variables of both.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_ranks: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: "MPI_LOCALNRANKS",
        job: &[],
    },
    SLURM,
];

/// A batch script has Slurm's rank too, but only a job step has `SLURM_STEP_NUM_TASKS`.
const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    ranks: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_ranks: "SLURM_STEP_NUM_NODES",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// What a launcher has told this process.
pub(crate) struct Launch {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) local_rank: usize,
    pub(crate) method: InitMethod,
}

/// `None` if no launcher has started this process.
pub(crate) fn detect(settings: &Settings) -> Result<Option<Launch>> {
    let Some((launcher, rank, ranks)) = LAUNCHERS.iter().find_map(|launcher| {
        Some((launcher, settings.get(launcher.rank)?, settings.get(launcher.ranks)?))
    }) else {
        return Ok(None);
    };
    let ranks = ranks.number(1, abi::MAX_RANKS.into())?;
    let rank = rank.number(0, ranks - 1)?;
    // Under srun, MPICH's variables lack the local rank, so it comes from Slurm's.
    let slurm = &SLURM;
    let local =
        [launcher, slurm].into_iter().find(|launcher| settings.get(launcher.local_rank).is_some());
    let local = local.filter(|local| {
        settings.get(local.rank).is_some_and(|theirs| theirs.value == rank.to_string())
    });
    let number = |name| settings.get(name).map(|setting| setting.number(0, ranks)).transpose();
    let (local_rank, on_one_host) = match local {
        Some(local) => {
            let all = if local.rank == slurm.rank { 1 } else { ranks };
            (number(local.local_rank)?.unwrap_or(0), number(local.local_ranks)? == Some(all))
        }
        None => (rank, false),
    };

    let secret = settings.get("FERRY_SECRET").map(|secret| secret.value.clone());
    let method = if (on_one_host || ranks == 1) && settings.get("FERRY_RENDEZVOUS").is_none() {
        // Only the user's own processes can connect, so a secret is optional.
        let name = job_name(local.unwrap_or(launcher), settings);
        InitMethod::Processes { name, secret: secret.unwrap_or_default() }
    } else {
        let problem = "it is not set; ranks that meet over the network prove it to each other, so \
                       give all the same random value, such as that of `openssl rand -hex 16`";
        let address = address(settings)?;
        InitMethod::Hosts {
            address,
            secret: secret.ok_or_else(|| Error::invalid("FERRY_SECRET", problem))?,
        }
    };
    Ok(Some(Launch {
        rank: rank as usize,
        ranks: ranks as usize,
        local_rank: local_rank as usize,
        method,
    }))
}

/// A name that the job's ranks share. If no variable names the job, they are assumed to have the
/// same parent process.
fn job_name(launcher: &Launcher, settings: &Settings) -> String {
    let values: Vec<&str> = launcher
        .job
        .iter()
        .filter_map(|name| settings.get(name))
        .map(|setting| &*setting.value)
        .collect();
    if values.is_empty() {
        return format!("job of process {}", std::os::unix::process::parent_id());
    }
    format!("job {}", values.join(" "))
}

/// Where rank 0 listens. By default that is the port after `MASTER_PORT`, which torch's store
/// occupies.
fn address(settings: &Settings) -> Result<String> {
    if let Some(setting) = settings.get("FERRY_RENDEZVOUS") {
        return Ok(setting.value.clone());
    }
    let (Some(host), Some(port)) = (settings.get("MASTER_ADDR"), settings.get("MASTER_PORT"))
    else {
        let problem = "it is not set, and nor are both MASTER_ADDR and MASTER_PORT; ranks on \
                       several hosts need it as host:port, with the host of rank 0 and a free port";
        return Err(Error::invalid("FERRY_RENDEZVOUS", problem));
    };
    let (host, port) = (host.value.trim_matches(['[', ']']), port.number(1, 65534)? + 1);
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn launch(variables: &str) -> std::result::Result<String, String> {
        let settings =
            Settings::new(variables.split_whitespace().filter_map(|word| word.split_once('=')));
        let describe = |launch: Launch| {
            let (InitMethod::Processes { name: place, .. }
            | InitMethod::Hosts { address: place, .. }) = launch.method
            else {
                unreachable!()
            };
            format!("{} of {}, local {}, {place}", launch.rank, launch.ranks, launch.local_rank)
        };
        detect(&settings)
            .map(|launch| launch.map(describe).unwrap_or_default())
            .map_err(|error| error.to_string())
    }

    const SRUN: &str =
        "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_JOB_ID=42 SLURM_STEP_ID=0";
    const MEET: &str = "MASTER_ADDR=2001:db8::1 MASTER_PORT=29500 FERRY_SECRET=s";

    #[gtest]
    fn the_innermost_launcher_wins() {
        let torchrun = "RANK=9 WORLD_SIZE=16 LOCAL_RANK=2 LOCAL_WORLD_SIZE=8";
        let mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=3 \
                      OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=77";
        for (variables, expected) in [
            (format!("{torchrun} {mpirun} {SRUN} {MEET}"), "9 of 16, local 2, [2001:db8::1]:29501"),
            (format!("{mpirun} {SRUN}"), "3 of 4, local 3, job 77"),
            (format!("{mpirun} {MEET} FERRY_RENDEZVOUS=head:7"), "3 of 4, local 3, head:7"),
            (
                format!("{SRUN} SLURM_STEP_NUM_NODES=4 {MEET}"),
                "5 of 7, local 1, [2001:db8::1]:29501",
            ),
            (
                format!("{SRUN} SLURM_STEP_NUM_NODES=1 PMI_RANK=5 PMI_SIZE=7"),
                "5 of 7, local 1, job 42 0",
            ),
            // A batch script.
            ("SLURM_PROCID=0 SLURM_NTASKS=16".to_owned(), ""),
        ] {
            expect_eq!(launch(&variables), Ok(expected.to_owned()));
        }
    }

    #[gtest]
    fn what_is_missing_or_wrong_is_named() {
        expect_that!(launch(SRUN), err(starts_with("FERRY_RENDEZVOUS: it is not set")));
        expect_that!(
            launch(&format!("{SRUN} FERRY_RENDEZVOUS=a:1")),
            err(starts_with("FERRY_SECRET: it is not set"))
        );
        expect_that!(
            launch("RANK=4 WORLD_SIZE=4"),
            err(eq("RANK: \"4\" is not a number from 0 to 3"))
        );
    }
}
