//! What the running kernel, and any container around us, lets the backend do.

use libc::c_long;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use std::os::fd::AsRawFd;

use super::LandlockError;
use crate::sys;

/// The first ABI under which a file can move to another folder.
const ABI_MIN: c_long = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    pub(super) abi: c_long,
    /// Whether `pidfd_getfd` works. Docker's default profile refuses it.
    pub(super) lends_descriptors: bool,
}

impl Kernel {
    pub(super) fn probe() -> Result<Self, LandlockError> {
        let abi =
            sys::file::landlock_abi().map_err(|error| LandlockError::Missing(error.into()))?;
        if abi < ABI_MIN {
            return Err(LandlockError::TooOld(abi));
        }
        let lent = pidfd_open(getpid(), PidfdFlags::empty())
            .and_then(|me| pidfd_getfd(&me, me.as_raw_fd(), PidfdGetfdFlags::empty()));
        Ok(Self { abi, lends_descriptors: lent.is_ok() })
    }

    /// Whether Landlock itself keeps signals inside a run.
    pub(super) fn scopes_signals(self) -> bool {
        self.abi >= 6
    }

    /// Whether a run has to connect by itself, and Landlock can stand behind the broker's check.
    pub(super) fn guards_sockets(self) -> bool {
        self.abi >= 9 && !self.lends_descriptors
    }

    /// Whether the wall keeps a run from reaching any foreign unix socket by itself, which it can
    /// only afford to do if the broker can connect in the run's place.
    pub(super) fn seals_sockets(self) -> bool {
        self.abi >= 9 && self.lends_descriptors
    }
}
