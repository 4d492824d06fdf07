//! Holds a command to a frozen policy of read, write and deny globs, with BPF-LSM or Landlock.

pub mod backend;
pub mod cgroup;
pub mod cli;
pub mod client;
pub mod confinement;
pub mod credentials;
pub mod daemon;
pub mod events;
pub mod gateway;
pub mod git;
pub mod history;
pub mod launch;
pub mod layout;
pub mod observation;
pub mod policy;
pub mod protocol;
pub mod resolve;
pub mod review;

mod sync;
mod sys;
pub mod task;
pub mod text;
