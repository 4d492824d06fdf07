//! Holds a backend to the rule for every operation, by every route, with no way out.
//!
//! Nothing here needs root. What does is in the `mounts` suite.

mod borders;
mod descriptors;
mod escapes;
mod events;
mod host;
mod memory;
mod opens;
#[macro_use]
mod operations;
mod ownership;
mod paths;
mod routes;
mod sockets;
mod terminals;

cases!(run, fs_tests::Project::trial);
