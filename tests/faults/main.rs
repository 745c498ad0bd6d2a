//! Ranks that are killed, stopped, late or at odds, and groups that carry on without them.

mod disagreements;
mod harm;
mod leftovers;
mod masking;
mod schedules;
mod signals;
mod suspicion;
mod work;
