//! Ranks that are killed, stopped, late or at odds, and groups that carry on without them.

mod admission;
mod disagreements;
mod harm;
mod leftovers;
mod masking;
mod replacement;
mod schedules;
mod signals;
mod stragglers;
mod suspension;
mod suspicion;
mod work;
