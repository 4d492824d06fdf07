//! Who is at the other end of a connection.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{PidfdFlags, pidfd_open};

use super::run::RunId;
use crate::cgroup::CgroupName;
use crate::credentials::Credentials;
use crate::events::Actor;
use crate::protocol::{Code, Failure};
use crate::sys::peer;

/// The process that connected.
#[derive(Debug)]
pub struct Caller {
    pub pid: u32,
    pub credentials: Credentials,
    process: OwnedFd,
}

/// What a caller may do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Anything.
    Controller,
    /// Confine their own processes, and narrow or end those runs.
    User(u32),
    /// Ask about this run or start a narrower child, whoever they are otherwise. `None` is a run
    /// that the kernel enforces and the registry has lost.
    Inside(Option<RunId>),
}

impl Caller {
    pub fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let peer = socket_peercred(socket)?;
        let process = match peer::pidfd(socket) {
            Err(Errno::NOPROTOOPT) => pidfd_open(peer.pid, PidfdFlags::empty()),
            other => other,
        }?;
        let credentials =
            Credentials { uid: peer.uid, gid: peer.gid, groups: peer::groups(socket)? };
        Ok(Self { pid: peer.pid.as_raw_pid().cast_unsigned(), credentials, process })
    }

    pub fn uid(&self) -> u32 {
        self.credentials.uid.as_raw()
    }

    /// The actor of the runs that this user starts.
    pub fn actor(&self) -> Option<Actor> {
        Some(Actor { id: format!("uid:{}", self.uid()).parse().ok()?, kind: "user".parse().ok() })
    }

    /// Where it is now.
    pub fn cgroup(&self) -> Result<CgroupName, Failure> {
        let name = CgroupName::of(self.pid);
        self.is_alive()?;
        name.map_err(|error| Code::Forbidden.because(error))
    }

    /// Call this after reading about the caller in `/proc`: its number may have been given again.
    pub fn is_alive(&self) -> Result<(), Failure> {
        match poll(&mut [PollFd::new(&self.process, PollFlags::IN)], Some(&Timespec::default())) {
            Ok(0) => Ok(()),
            _ => Err(Code::Forbidden.saying("the process that connected has ended")),
        }
    }
}
