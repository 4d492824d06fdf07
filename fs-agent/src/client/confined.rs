//! A launch under BPF-LSM: the launcher has itself confined, and the command inherits that.

use std::os::fd::{AsFd, BorrowedFd};
use std::process::ExitStatus;
use std::thread;
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use rustix::process::{DumpableBehavior, Uid, set_dumpable_behavior};
use serde::de::IgnoredAny;

use super::ClientError;
use super::link::{Link, Progress, STEP};
use crate::cgroup::CgroupName;
use crate::confinement::Terms;
use crate::events::{Context, Event, Label, Report};
use crate::launch::{Launch, LaunchError, describe};
use crate::layout::Layout;
use crate::protocol::{self, Confine, Registered, Reported, Request};
use crate::sys::peer;
use crate::sys::signal::Signals;

/// How long a run that cannot start without the daemon waits for a silent one.
pub(super) const SILENCE_MAX: Duration = Duration::from_secs(5);
/// How long a launcher whose command has ended does.
const FINAL_SILENCE: Duration = Duration::from_secs(2);

/// This process, once the daemon has put it under a policy. There is no way back.
#[derive(Debug)]
pub struct Confined {
    link: Link,
    run: Label,
}

impl Confined {
    /// Sets `no_new_privs`, which the daemon requires of every thread. Call it before starting any.
    pub fn prepare() {
        // If this fails, the daemon's refusal says what is missing.
        _ = rustix::thread::set_no_new_privs(true);
    }

    /// Has the daemon confine this process. Allowed changes are reported too if `changes` is set.
    ///
    /// # Errors
    /// If there is no daemon, or it cannot or will not.
    pub fn enter(
        terms: &Terms,
        layout: &Layout,
        context: &Context,
        changes: bool,
    ) -> Result<Self, ClientError> {
        Self::enter_within(terms, layout, context, changes, SILENCE_MAX)
    }

    pub(super) fn enter_within(
        terms: &Terms,
        layout: &Layout,
        context: &Context,
        changes: bool,
        silence: Duration,
    ) -> Result<Self, ClientError> {
        Self::prepare();
        let socket = protocol::socket();
        let mut link = Link::connect(&socket)?;
        // For a nested run, and for `check`.
        let mut terms = terms.clone();
        if let Some(place) = socket
            .canonicalize()
            .ok()
            .and_then(|real| layout.locate(real.as_os_str().as_encoded_bytes()))
        {
            terms.allow_connect(&place);
        }
        let request = Confine {
            workspace: layout.workspace().into(),
            terms,
            context: context.clone(),
            changes,
        };
        let before = CgroupName::of(std::process::id())?;
        let Registered { run, cgroup, .. } =
            link.ask(&Request::Confine(Box::new(request)), silence)?;
        // Anything can listen at a path, and a relay would have been confined in our place.
        let now = CgroupName::of(std::process::id())?;
        let is_root = peer::uid(link.as_fd()).is_ok_and(Uid::is_root);
        if !is_root || now == before || !cgroup.as_str().ends_with(now.as_str()) {
            return Err(ClientError::NotConfined(socket));
        }
        // The command must not trace its launcher, which writes the events file.
        _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        Ok(Self { link, run })
    }

    /// Adds the launcher's own events to the daemon's log.
    ///
    /// # Errors
    /// If the daemon has gone.
    pub fn log(&mut self, events: Vec<Event>) -> Result<(), ClientError> {
        self.link.ask::<IgnoredAny>(&Request::Report(Reported { events }), SILENCE_MAX).map(drop)
    }

    /// Runs the command, gives its events to `report`, finishes that, and returns its status.
    ///
    /// # Errors
    /// If the command cannot be started or waited for.
    pub fn supervise(
        mut self,
        launch: &Launch,
        mut report: Report,
    ) -> Result<ExitStatus, LaunchError> {
        let (ended, is_running) = std::io::pipe().map_err(LaunchError::Start)?;
        let running = launch.spawn()?;
        let (status, heard) = thread::scope(|scope| {
            // Without a thread, the daemon keeps the events until the command has ended.
            let listen = || self.listen(ended.as_fd(), &mut report);
            let listener = thread::Builder::new().spawn_scoped(scope, listen);
            let status = running.wait();
            drop(is_running);
            let joined = listener.map_or(Ok(Ok(())), thread::ScopedJoinHandle::join);
            (status, joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let heard = heard.and_then(|()| self.flush(&mut report));
        report.finish();
        if let Err(error) = heard {
            let (cause, run) = (describe(&error), self.run);
            eprintln!(
                "fs-agent: {cause}; the policy held, and `fs-agent events --run {run}` has any later refusals"
            );
        }
        status
    }

    /// Passes events on until `stop` is readable.
    fn listen(&mut self, stop: BorrowedFd<'_>, report: &mut Report) -> Result<(), ClientError> {
        loop {
            let progress = self.link.advance(None, Some(stop), &mut |event| report.add(&event))?;
            if let Progress::<IgnoredAny>::Interrupted = progress {
                return Ok(());
            }
        }
    }

    /// Collects the last events. A silent daemon, or a signal to end, cuts that short.
    fn flush(&mut self, report: &mut Report) -> Result<(), ClientError> {
        // They are blocked already, and nothing else reads them any more.
        let signals = Signals::block().ok();
        self.link.queue(&Request::Flush)?;
        let (mut silence, mut is_told_to_end) = (Duration::ZERO, false);
        while silence < FINAL_SILENCE {
            let interrupt = signals.as_ref().map(AsFd::as_fd);
            match self.link.advance(Some(STEP), interrupt, &mut |event| report.add(&event))? {
                Progress::Answer(IgnoredAny) => return Ok(()),
                // The signal may be the one that ended the command, so it leaves a moment.
                Progress::Silent | Progress::Busy if is_told_to_end => silence += 2 * STEP,
                Progress::Silent => silence += STEP,
                Progress::Busy => silence = Duration::ZERO,
                Progress::Interrupted => {
                    let signal = signals.as_ref().and_then(|signals| signals.next().ok());
                    is_told_to_end |= signal
                        .is_some_and(|it| [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(&it.number));
                }
            }
        }
        Err(if is_told_to_end {
            std::io::Error::from(std::io::ErrorKind::Interrupted).into()
        } else {
            ClientError::Silent(FINAL_SILENCE)
        })
    }
}
