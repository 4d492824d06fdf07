//! The BPF-LSM backend: loads the programs, fills their maps and reads their records.
//!
//! All that enforcement needs is pinned and describes itself, so it outlives the daemon and the
//! next daemon adopts it.

#![forbid(unsafe_code)]

mod anchors;
mod error;
mod memory;
mod object;
mod programs;
mod proof;
mod ring;
mod scopes;
mod sets;
mod tables;
mod types;

use std::path::Path;

pub use self::anchors::{Expected, Site, Stream};
pub use self::error::{ScopeError, StartError};
pub use self::programs::{Pins, check_support, is_pinned};
pub use self::ring::{Record, Ring};
pub use self::scopes::{Binding, Lost, Retired, Scopes, Serial, Unused};
pub use self::sets::Quota;
use crate::cgroup::Cgroups;

/// The backend, loaded and seen to refuse.
pub struct Kernel {
    /// The governed cgroups.
    pub scopes: Scopes,
    /// What their processes were refused, and what they changed.
    pub ring: Ring,
    /// What keeps the programs attached.
    pub pins: Pins,
}

impl Kernel {
    /// Attaches every program or none, or adopts those that are pinned, and then proves with a real
    /// refusal that they are called. The proof's two files are made in the folder `scratch`.
    ///
    /// # Errors
    /// With the reason why this host cannot enforce.
    pub fn start(cgroups: &Cgroups, scratch: &Path) -> Result<Self, StartError> {
        check_support()?;
        let (mut loaded, pins) = programs::load()?;
        let ring = Ring::new(programs::take_map(&mut loaded.programs, "RECORDS")?)?;
        let mut scopes = Scopes::adopt(loaded)?;
        if let Err(error) = proof::prove(&mut scopes, cgroups, scratch) {
            pins.remove_if_unused(&scopes);
            return Err(error);
        }
        Ok(Self { scopes, ring, pins })
    }
}
