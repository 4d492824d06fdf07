//! Starts the command behind its wall. Whatever needs no policy is done while that is being read.
//!
//! | Thread | At the start | Afterwards |
//! |---|---|---|
//! | first | makes the run | supervises and traces |
//! | parent | looks up the host defaults; forks the command | watches over slow calls |
//! | server | takes the command's listener; builds its wall | answers calls |
//!
//! This is the first thread's part. It has the user's privileges until it has made the run. It
//! stays outside the broker's Landlock domain, so it must answer no call and start no thread that does.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid};

use super::broker::{self, Broker};
use super::launcher::Cue;
use super::stage::{self, Orders, Stage};
use super::{LandlockError, Run, at, pool, siblings};
use crate::confinement::{Confinement, Survey, TermsError};
use crate::launch::{self, LaunchError, Relay};

/// A broker that is starting while its run is being made.
pub struct Start {
    stage: &'static Stage,
    survey: Receiver<Result<Survey, TermsError>>,
    to_server: Sender<Run>,
    from_parent: Receiver<Result<Pid, LandlockError>>,
}

/// A command that has been started.
pub(super) struct Started {
    pub(super) broker: &'static Arc<Broker>,
    pub(super) command: Pid,
    pub(super) relay: &'static Relay,
    /// The command's wait status, if it has stopped or ended already.
    pub(super) change: Option<i32>,
}

impl Start {
    /// Has the command forked, to wait for [`Self::finish`] or [`Self::cancel`]. Unless its
    /// confinement is `known`, it is taken for a run on the host.
    pub(super) fn begin(known: Option<Arc<Confinement>>) -> Result<Self, LandlockError> {
        let (surveyed, survey) = mpsc::channel();
        let surveyed = known.is_none().then_some(surveyed);
        let stage = Stage::new(known)?;
        let ((to_server, runs), (to_first, from_parent)) = (mpsc::channel(), mpsc::channel());
        stage::spawn(move || {
            if let Some(surveyed) = surveyed {
                _ = surveyed.send(Survey::current());
            }
            let command = stage.fork(runs);
            let broker = command.is_ok().then(|| stage.broker());
            _ = to_first.send(command);
            stage.tracer.wake();
            if let Some(Ok(broker)) = broker { pool::watch(broker) } else { stage::wait_for_end() }
        })?;
        Ok(Self { stage, survey, to_server, from_parent })
    }

    /// As [`Survey::current`], on which another thread has been working.
    ///
    /// # Errors
    /// The same.
    pub fn survey(&self) -> Result<Survey, TermsError> {
        self.survey.recv().unwrap_or_else(|_| Survey::current())
    }

    /// Lets the broker go on before the run is complete. The run must have this `confinement`.
    pub fn show(&self, confinement: &Arc<Confinement>) {
        self.stage.show(Some(confinement));
    }

    /// Returns once the command runs, or has ended because it cannot be run. It leaves every signal
    /// blocked. If anything fails, the command has not run, or dies with this process.
    pub(super) fn finish(&self, run: Run, launcher: &UnixStream) -> Result<Started, LandlockError> {
        let orders = self.orders(run, launcher).inspect_err(|_| self.cancel())?;
        let orders = self.stage.order(Some(orders));
        let Some(Orders { relay, .. }) = orders else {
            unreachable!("only this thread gives them")
        };
        // The command's own exec needs the tracer, which is this thread.
        let (stage, mut statuses) = (self.stage, Vec::new());
        let command = loop {
            if let Ok(command) = self.from_parent.try_recv() {
                break command?;
            }
            let [has_signal, ..] = broker::wait_for_work(relay, &stage.tracer, None, None);
            if has_signal && let Some(broker) = stage.broker_if_ready() {
                broker::reap(broker, |child, status| statuses.push((child, status)));
            }
            stage.tracer.serve(|| stage.broker_if_ready());
        };
        let change = statuses.into_iter().rfind(|(child, _)| *child == command).map(|it| it.1);
        Ok(Started { broker: stage.broker()?, command, relay, change })
    }

    /// Returns once the forked command has ended, and has been collected.
    pub(super) fn cancel(&self) {
        self.stage.show(None);
        self.stage.order(None);
        _ = self.from_parent.recv();
    }

    fn orders(&self, run: Run, launcher: &UnixStream) -> Result<Orders, LandlockError> {
        let shown = self.stage.show(Some(&run.confinement));
        assert!(shown.is_some_and(|it| Arc::ptr_eq(it, &run.confinement)), "one confinement");
        run.confinement.compile_inside()?;
        let here = |_| rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let folder = run.confinement.terms().worktree().map(here).transpose();
        let (folder, relay) = (folder.map_err(at("enter the worktree"))?, Relay::new()?);
        // From here on the broker outlives the launcher, whose end it sees on the channel.
        process::set_parent_process_death_signal(None).map_err(at("leave the launcher"))?;
        Cue::Go.send(launcher).map_err(at("reach the launcher"))?;
        if let Some(name) = siblings::broker_name(&run.confinement) {
            rustix::thread::set_name(&name).map_err(at("name the broker"))?;
        }
        let launch = run.launch.clone();
        // Without a server, the parent has a reason to give.
        _ = self.to_server.send(run);
        launch::drop_capabilities().map_err(|error| LaunchError::Privileges(error.into()))?;
        // Orphans must stay descendants, or Yama would hide their memory.
        process::set_child_subreaper(Some(process::getpid())).map_err(at("adopt orphans"))?;
        let program = launch.program()?;
        Cue::receive(launcher).map_err(at("reach the launcher"))?;
        Ok(Orders { launch, program, relay, folder })
    }
}
