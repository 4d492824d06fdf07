//! What fs-agent's eBPF programs and its user-space code must agree on: the automaton step, the
//! rule for each operation, and the layouts of maps and events.
//!
//! Nothing here allocates or panics, so the same code decides in the kernel, in the Landlock
//! broker and in `fs-agent check`.

#![no_std]
#![forbid(unsafe_code)]

pub mod automaton;
pub mod fields;
pub mod ioctl;
pub mod maps;
pub mod ownership;
pub mod record;
pub mod rules;

/// The longest path that is judged, in bytes, counting a `/` before every name.
pub const PATH_MAX: usize = 4096;
