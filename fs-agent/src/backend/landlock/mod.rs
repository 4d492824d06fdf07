//! The backend that needs no root and no daemon.
//!
//! Landlock is a wall behind which the run can change no file by itself. A seccomp filter stops
//! its calls on files, and a broker process judges each one and carries it out.
//!
//! ```text
//! launcher ── broker ── command ── ...
//! ```
//!
//! The launcher returns when the command ends. The broker stays until the last process does.

#![forbid(unsafe_code)]

mod bound;
mod broker;
mod call;
mod calls;
mod execs;
mod fifos;
mod filter;
mod handover;
mod image;
mod inotify;
mod journal;
mod kernel;
mod launcher;
mod layers;
mod nested;
mod only;
mod pool;
mod procfs;
mod siblings;
mod stage;
mod start;
mod table;
mod terminals;
mod tracer;
mod unconnected;
mod wall;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

pub use self::journal::{Forward, Forwarding, Outlet};
use self::kernel::Kernel;
pub use self::nested::{Enclosure, enclosing, is_enclosed};
pub use self::start::Start;
use crate::confinement::{CompileError, Confinement};
use crate::events::Context;
use crate::launch::{Launch, LaunchError};
use crate::policy::Rule;
use crate::sync::lock;
use crate::text;

/// Why a command could not be run under Landlock.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LandlockError {
    /// It is not built in, not in the `lsm=` list, or hidden by a container's profile.
    #[error(
        "Landlock is not available; it needs Linux 5.19 or later with `landlock` in its LSM list"
    )]
    Missing(#[source] io::Error),
    /// The kernel has only this ABI.
    #[error("this kernel has Landlock ABI {0}, and ABI 2 (Linux 5.19) is the least that works")]
    TooOld(i64),
    /// A ruleset could not be made or enforced.
    #[error("cannot set up Landlock")]
    Ruleset(#[from] landlock::RulesetError),
    /// The kernel allows one seccomp listener for a process.
    #[error(
        "something else already answers this process's system calls, so the broker cannot; \
         `--backend landlock-only` needs no broker"
    )]
    ListenerTaken,
    /// Yama or a container's profile keeps a parent from reading its child.
    #[error(
        "the broker may not read the command's memory; is kernel.yama.ptrace_scope above 1? \
         `--backend landlock-only` needs no broker"
    )]
    Unreadable(#[source] io::Error),
    /// A step of starting the broker failed.
    #[error("cannot {0}")]
    Setup(&'static str, #[source] io::Error),
    /// The broker ended, with this status, before the command did.
    #[error("the broker died ({0}); whatever is left of the run can open and change nothing")]
    BrokerDied(ExitStatus),
    /// The broker of the enclosing run gave this reason.
    #[error("the enclosing run's broker refused: {0}")]
    Nested(String),
    /// This rule is a pattern, which Landlock alone cannot express.
    #[error(
        "{}: landlock-only takes whole subtrees, and {} is not one; write `./name` for one path, \
         or use `--backend landlock`",
        .0.source, text::quoted(.0.pattern.as_bstr())
    )]
    NotSubtree(Box<Rule>),
    /// The rules for outside the workspace are too complex.
    #[error(transparent)]
    Compile(#[from] CompileError),
    /// The command could not be started.
    #[error(transparent)]
    Launch(#[from] LaunchError),
}

/// A command and what it is held to.
#[derive(Debug)]
pub struct Run {
    /// The command.
    pub launch: Launch,
    /// The policy.
    pub confinement: Arc<Confinement>,
    /// What its events say about it.
    pub context: Context,
    /// Where its events go.
    pub outlet: Outlet,
}

/// Why [`Run::brokered_ahead`] is given no run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRun {
    /// It is not one for a broker. Nothing has been said or done.
    Declined,
    /// It cannot be made. The reason has been given, and the status is [`crate::launch::FAILED`].
    Failed,
}

impl Run {
    /// Runs the command under a broker, lists its refusals on stderr and returns its status. Inside
    /// another such run, that run's broker adds the policy as a layer.
    ///
    /// This forks, so call it before starting any thread.
    ///
    /// # Errors
    /// If there is no Landlock, or the broker cannot be forked or dies. A broker that cannot enforce
    /// the policy says why and starts no command, and the status is [`crate::launch::FAILED`].
    pub fn brokered(self) -> Result<ExitStatus, LandlockError> {
        if is_enclosed() {
            return nested::run(self);
        }
        Kernel::probe()?;
        let known = Some(Arc::clone(&self.confinement));
        let ended = launcher::run(known, |_| Ok(self))?;
        Ok(ended.unwrap_or_else(|| unreachable!("the run is not declined")))
    }

    /// As [`Self::brokered`] for a run on the host, and quicker: `prepare` makes the run in the
    /// broker's process, which is starting meanwhile unless it is given `None`. Of what `prepare`
    /// changes there, the command inherits only a task's current folder.
    ///
    /// `None` if `prepare` declines, or if this process is inside a brokered run.
    ///
    /// # Errors
    /// The same.
    pub fn brokered_ahead(
        prepare: impl FnOnce(Option<&Start>) -> Result<Self, NoRun>,
    ) -> Result<Option<ExitStatus>, LandlockError> {
        if is_enclosed() { Ok(None) } else { launcher::run(None, prepare) }
    }

    /// Runs the command under Landlock alone, at native speed and with no events, after saying on
    /// stderr what that leaves narrower or unguarded. The command replaces this process, so a
    /// status comes back only if it cannot be run or if this is inside a brokered run.
    ///
    /// # Errors
    /// If the policy is not made of whole subtrees, or cannot be enforced.
    pub fn unbrokered(self) -> Result<ExitStatus, LandlockError> {
        if is_enclosed() { nested::run(self) } else { only::run(&self) }
    }
}

fn exit(code: u8) -> ExitStatus {
    ExitStatus::from_raw(i32::from(code) << 8)
}

/// Names the step at which a system call failed.
fn at<E: Into<io::Error>>(step: &'static str) -> impl Fn(E) -> LandlockError {
    move |error| LandlockError::Setup(step, error.into())
}
