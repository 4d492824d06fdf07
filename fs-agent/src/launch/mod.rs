//! Starts a command with no privileges and stands in for it: whoever started the launcher sees the
//! command's status, and their signals and job control reach the command.
//!
//! ```no_run
//! use fs_agent::launch::{self, Launch};
//!
//! let running = Launch::new("fs-agent", "make".into(), vec!["test".into()]).spawn()?;
//! let code = launch::pass_on(running.wait()?);
//! # Ok::<(), launch::LaunchError>(())
//! ```

#![forbid(unsafe_code)]

mod privileges;
mod program;
mod relay;

use std::error::Error;
use std::ffi::{NulError, OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, getpid, getppid, set_dumpable_behavior,
    set_parent_process_death_signal, waitpid,
};

pub(crate) use self::privileges::drop_capabilities;
pub use self::privileges::drop_privileges;
pub(crate) use self::program::Program;
pub(crate) use self::relay::Relay;
use crate::{sys, text};

/// The status when the launcher itself fails.
pub const FAILED: u8 = 125;
/// The status when the command exists but cannot be run.
pub const NOT_RUNNABLE: u8 = 126;
/// The status when there is no such command.
pub const NOT_FOUND: u8 = 127;

/// Why a command could not be started or waited for.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// A capability could not be dropped, or `no_new_privs` could not be set.
    #[error("cannot drop privileges")]
    Privileges(#[source] io::Error),
    /// A word of the command, or a variable, cannot be passed to it.
    #[error("the command line holds a NUL byte")]
    Nul(#[from] NulError),
    /// There is no room for another process or descriptor.
    #[error("cannot start a process")]
    Start(#[source] io::Error),
    /// The command's status is out of reach.
    #[error("cannot wait for the command")]
    Wait(#[source] io::Error),
}

/// A command that is ready to start.
#[derive(Clone, Debug)]
pub struct Launch {
    launcher: &'static str,
    program: OsString,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    /// The statuses for a command that cannot be run, and for one that is missing.
    failures: (u8, u8),
}

impl Launch {
    /// `program` is looked up in `PATH`. Messages about a failed start begin with `launcher`.
    pub fn new(launcher: &'static str, program: OsString, arguments: Vec<OsString>) -> Self {
        let failures = (NOT_RUNNABLE, NOT_FOUND);
        Self { launcher, program, arguments, environment: Vec::new(), failures }
    }

    /// Sets these variables on top of the launcher's own.
    #[must_use]
    pub fn with_environment<K: AsRef<OsStr>, V: AsRef<OsStr>>(
        mut self,
        variables: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let owned = |(key, value): (K, V)| (key.as_ref().into(), value.as_ref().into());
        self.environment.extend(variables.into_iter().map(owned));
        self
    }

    /// Gives [`FAILED`] also for a command that is missing or cannot be run.
    #[must_use]
    pub fn with_one_failure_status(mut self) -> Self {
        self.failures = (FAILED, FAILED);
        self
    }

    /// Starts the command as a child, which is killed if the calling thread ends first.
    ///
    /// Start other threads only after this: it forks, and it blocks every signal in order to pass
    /// them on. A command that cannot be run says so and ends with 126 or 127.
    ///
    /// # Errors
    /// If no process can be made.
    pub fn spawn(&self) -> Result<Running, LaunchError> {
        self.spawn_after(|| Ok::<(), LaunchError>(()))
    }

    /// As [`Self::spawn`], with a step that the child takes once it has no privileges.
    pub(crate) fn spawn_after<E: Error>(
        &self,
        confine: impl FnOnce() -> Result<(), E>,
    ) -> Result<Running, LaunchError> {
        let (program, relay, parent) = (self.program()?, Relay::new()?, getpid());
        let child = sys::process::fork(|| match drop_privileges().map(|()| confine()) {
            Ok(Ok(())) if !tie_to(parent) => FAILED,
            Ok(Ok(())) => self.missed(program.take_over(&relay)),
            Ok(Err(error)) => self.fail(&error),
            Err(error) => self.fail(&error),
        });
        Ok(Running { child: child.map_err(|error| LaunchError::Start(error.into()))?, relay })
    }

    pub(crate) fn program(&self) -> Result<Program, LaunchError> {
        Ok(Program::new(&self.program, &self.arguments, &self.environment)?)
    }

    /// Replaces this process with the command. Returns only with a failure's status.
    pub(crate) fn replace(&self) -> u8 {
        self.program().map_or_else(|error| self.fail(&error), |it| self.missed(it.execute()))
    }

    /// Says why the command could not be run, and returns the status for that.
    pub(crate) fn missed(&self, error: Errno) -> u8 {
        self.say(format_args!("cannot run {}: {error}", text::quoted(self.program.as_bytes())));
        self.status_after(error)
    }

    /// The status of a command that could not be run because of `error`.
    pub(crate) fn status_after(&self, error: Errno) -> u8 {
        if error == Errno::NOENT { self.failures.1 } else { self.failures.0 }
    }

    /// Prints `error` with its causes, and returns [`FAILED`].
    pub(crate) fn fail(&self, error: &dyn Error) -> u8 {
        self.say(format_args!("{}", describe(error)));
        FAILED
    }

    fn say(&self, message: std::fmt::Arguments) {
        // If stderr is gone, the status is all that is left to tell.
        let _ = io::stderr().write_all(format!("{}: {message}\n", self.launcher).as_bytes());
    }
}

/// A command that has started.
#[derive(Debug)]
pub struct Running {
    child: Pid,
    relay: Relay,
}

impl Running {
    /// The command's process id.
    pub fn id(&self) -> u32 {
        self.child.as_raw_pid().cast_unsigned()
    }

    /// Passes signals on, and stops when the command does, until it ends.
    ///
    /// # Errors
    /// If something else has collected its status.
    pub fn wait(mut self) -> Result<ExitStatus, LaunchError> {
        loop {
            if let Some(signal) = self.relay.next()? {
                // It fails only if the command has just ended, which the next step finds.
                let _ = sys::signal::send(self.child, signal);
            }
            let change = waitpid(Some(self.child), WaitOptions::NOHANG | WaitOptions::UNTRACED);
            let change = change.map_err(|error| LaunchError::Wait(error.into()))?;
            if let Some(end) = change.and_then(|(_, status)| self.relay.follow(status.as_raw())) {
                return Ok(end);
            }
        }
    }
}

/// Has this process killed when `parent` ends, since `SIGKILL` cannot be passed on. `false` if it
/// has ended already.
pub(crate) fn tie_to(parent: Pid) -> bool {
    set_parent_process_death_signal(Some(Signal::KILL)).is_ok() && getppid() == Some(parent)
}

/// The launcher's exit code for a command that ended with `status`. If a signal ended the command,
/// the same signal ends this process here, so that a shell stops its script on Ctrl-C.
pub fn pass_on(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // The launcher's core dump would overwrite the command's.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        sys::signal::suffer(signal);
    }
    // A container's first process outlives its own signals.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(FAILED))
}

/// `error` and its causes on one line.
pub(crate) fn describe(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
