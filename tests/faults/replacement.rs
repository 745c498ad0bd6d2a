//! A group that loses some ranks and admits new processes in their places, while it serves steps.
//! The suites for faults, for separate hosts, for verbs and for libfabric share it.

use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use ferry::{Device, Error, Group, GroupOptions, Link, Rendezvous};
use ferry_scenarios::step::{Step, WAYS};
use ferry_test_support::{Job, Process, Slab, capture};
use rustix::process::{Signal, getpid, kill_process};

use crate::work::Work;

/// Longer than any of these tests may take, so none of them can pass by a timeout.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Killed,
    Removed,
    /// The group forms without the ranks.
    Absent,
}

/// Which ranks a group loses, and how. Its job has a process for each rank, and then one for each
/// newcomer.
#[derive(Clone, Copy, Debug)]
pub struct Story {
    /// The node of each rank.
    pub nodes: &'static [usize],
    pub lost: &'static [usize],
    pub loss: Loss,
    pub link: Link,
}

/// A file through which the processes of this job pass a text.
fn letter(name: &str) -> Result<PathBuf> {
    let folder = env::var_os("TEST_TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
    Ok(folder.join(format!("{} {} {name}", parent_id(), Job::place()?)))
}

/// Leaves `text` for another process of this job, which gets it from [`collect`].
pub fn post(name: &str, text: &str) -> Result<()> {
    let draft = letter(&format!("{name} draft"))?;
    fs::write(&draft, text)?;
    Ok(fs::rename(draft, letter(name)?)?)
}

/// Waits for the text that another process posts under `name`, and takes it.
pub fn collect(name: &str) -> Result<String> {
    let (path, start) = (letter(name)?, Instant::now());
    while !path.exists() {
        ensure!(start.elapsed() < TIMEOUT, "nobody has posted {name:?}");
        thread::sleep(Duration::from_millis(5));
    }
    let text = fs::read_to_string(&path)?;
    Ok(fs::remove_file(path).map(|()| text)?)
}

impl Story {
    pub fn processes(&self) -> usize {
        self.nodes.len() + self.lost.len()
    }

    pub fn work(&self) -> Work {
        Work::new(self.nodes.len())
    }

    pub fn options(&self) -> GroupOptions {
        self.work().options().link(self.link).masking(true).timeout(TIMEOUT)
    }

    pub fn form(&self, device: &Device, rank: usize) -> Result<Group> {
        let rendezvous = Rendezvous::hosts(&Job::place()?, "secret", rank, self.nodes.len());
        let declare = |rendezvous: Rendezvous, &absent: &usize| {
            let is_beside = |peer: &usize| self.nodes[*peer] == self.nodes[absent];
            let node = (0..self.nodes.len()).filter(is_beside);
            rendezvous.without(absent, node.min_by_key(|peer| self.lost.contains(peer)).unwrap())
        };
        let absent = self.lost.iter().filter(|_| self.loss == Loss::Absent);
        let rendezvous = absent.fold(rendezvous, declare).on_node(&self.nodes[rank].to_string());
        Ok(Group::join(device, rendezvous, &self.options())?)
    }

    pub fn invited(&self, invitation: &str) -> Result<Rendezvous> {
        let rendezvous = Rendezvous::invited(invitation)?;
        let node = self.nodes[rendezvous.rank()];
        Ok(rendezvous.on_node(&node.to_string()))
    }

    /// Serves steps, with an admission before each, until no rank is masked. Then it checks a step
    /// of each kind.
    pub fn serve(&self, group: &mut Group, mut step: u64) -> Result<()> {
        let (work, start) = (self.work(), Instant::now());
        while !group.masked().is_empty() {
            ensure!(start.elapsed() < TIMEOUT / 2, "{:?} are still masked", group.masked());
            work.check(group, step)?;
            step += 1;
            let (before, called) = (group.masked(), Instant::now());
            let admitted = group.admit(step)?;
            if !admitted.is_empty() {
                eprintln!("admitting took {:?}", called.elapsed());
            }
            let after = group.masked();
            ensure!(admitted.iter().eq(before.iter().filter(|rank| !after.contains(rank))));
        }
        // The kind of a step and its data follow from its number, so all ranks must be at the same.
        (step..step + 3).try_for_each(|step| work.check(group, step))
    }

    /// What the process with this index does.
    pub fn play(&self, device: &Device, process: usize) -> Result<()> {
        let (work, is_lost) = (self.work(), self.lost.contains(&process));
        let mut group = match process.checked_sub(self.nodes.len()) {
            Some(newcomer) => {
                let invitation = collect(&format!("invitation {}", self.lost[newcomer]))?;
                Group::join(device, self.invited(&invitation)?, &self.options())?
            }
            None if is_lost && self.loss == Loss::Absent => return Ok(()),
            None => self.form(device, process)?,
        };
        let (group, mut slab) = (&mut group, Slab::new(false));
        ensure!(group.nodes() == self.nodes, "its nodes are {:?}", group.nodes());
        let mut step = Step::new(work.step, WAYS[1], group, &mut slab)?;
        let (graph, ()) = capture(group, |group| step.queue(group))?;
        if process < self.nodes.len() {
            self.lose(group)?;
            if is_lost {
                return Ok(());
            }
            ensure!(group.masked() == self.lost, "{:?} are masked", group.masked());
            // Different ranks invite, if there are enough.
            let members: Vec<usize> =
                (0..self.nodes.len()).filter(|rank| !self.lost.contains(rank)).collect();
            for (&rank, &inviter) in self.lost.iter().zip(members.iter().rev().cycle()) {
                if inviter == process {
                    post(&format!("invitation {rank}"), &group.invite(rank)?)?;
                }
            }
        }
        ensure!((group.first_step() > 0) == (process >= self.nodes.len()));
        self.serve(group, group.first_step())?;

        step.masked.clear();
        step.check_replay(group, &mut slab, &graph, 1)
    }

    /// Checks how the job's processes have ended.
    pub fn check(&self, processes: &[Process]) -> Result<()> {
        let is_killed = |index| self.loss == Loss::Killed && self.lost.contains(&index);
        let rest = processes.iter().enumerate().filter(|(index, _)| !is_killed(*index));
        let errors: Vec<_> = rest.filter_map(|(_, process)| process.check().err()).collect();
        ensure!(errors.is_empty(), "{errors:#?}");
        Ok(())
    }

    fn lose(&self, group: &mut Group) -> Result<()> {
        let (work, rank) = (self.work(), group.rank());
        match self.loss {
            Loss::Absent => {}
            Loss::Removed => {
                work.check(group, 0)?;
                group.remove(self.lost)?;
                let refusal = self.lost.contains(&rank).then(|| group.barrier());
                ensure!(refusal.is_none_or(|refusal| refusal == Err(Error::Masked { rank })));
            }
            Loss::Killed if self.lost.contains(&rank) => kill_process(getpid(), Signal::KILL)?,
            Loss::Killed => {
                ensure!(work.check(group, 1).is_err(), "nothing has failed");
                group.recover(0)?;
            }
        }
        Ok(())
    }
}
