//! The runs that hold this process, whichever backend enforces them.

use std::os::unix::ffi::OsStringExt;

use super::ClientError;
use super::confined::SILENCE_MAX;
use super::link::Link;
use crate::backend::landlock::{self, Enclosure, LandlockError};
use crate::cgroup::CgroupName;
use crate::protocol::{self, Described, Request};

/// Why the runs around this process are not known.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EnclosingError {
    /// The broker did not answer.
    #[error(transparent)]
    Broker(#[from] LandlockError),
    /// The daemon did not.
    #[error("cannot ask which run holds this process")]
    Daemon(#[from] ClientError),
}

/// The runs that hold this process, outermost first. None outside every run.
///
/// # Errors
/// If there is a run, and whatever enforces it does not answer.
pub fn enclosing() -> Result<Vec<Enclosure>, EnclosingError> {
    // A broker would refuse the connection to the daemon, and record that.
    if landlock::is_enclosed() {
        return Ok(landlock::enclosing()?);
    }
    let answer = Link::connect(&protocol::socket())
        .and_then(|mut link| link.ask(&Request::Describe, SILENCE_MAX));
    let runs: Vec<Described> = match answer {
        Err(ClientError::Unreachable(..)) if !is_in_daemons_cgroup() => Vec::new(),
        answer => answer?,
    };
    let enclosure = |Described { workspace, terms, refusals, .. }| Enclosure {
        terms,
        workspace: OsStringExt::from_vec(workspace.0.into()),
        refusals,
    };
    Ok(runs.into_iter().map(enclosure).collect())
}

/// A run outlives a stopped daemon, and must not be told that nothing holds it.
pub(super) fn is_in_daemons_cgroup() -> bool {
    let table = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    table.split(['/', '\n']).any(CgroupName::is_launchers)
}
