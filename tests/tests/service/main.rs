//! The installed package, under systemd and beside Docker, with BPF-LSM or without.

mod container;
mod crowd;
mod failures;
mod host;
mod image;
mod package;
mod parents;
mod registration;
mod restarts;
mod tasks;
mod temporality;
