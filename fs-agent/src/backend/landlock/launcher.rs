//! The process that the user started: it forks the broker, and stands in for the command.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, WaitOptions, getpid, waitpid};

use super::start::Start;
use super::{LandlockError, NoRun, Run, at, broker, exit};
use crate::confinement::Confinement;
use crate::launch::{self, FAILED, Relay};
use crate::sys;

/// The broker says whether it is about to start a command. If so, the launcher answers that it now
/// passes signals on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cue {
    Go,
    Declined,
}

impl Cue {
    pub(super) fn send(self, mut to: &UnixStream) -> io::Result<()> {
        to.write_all(&[self as u8])
    }

    pub(super) fn receive(mut from: &UnixStream) -> io::Result<Self> {
        let mut byte = [0];
        from.read_exact(&mut byte)?;
        Ok(if byte == [Self::Go as u8] { Self::Go } else { Self::Declined })
    }
}

/// What the broker tells the launcher when the command stops or ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct News {
    pub(super) wait_status: i32,
    /// Whether the broker stays on for other processes.
    pub(super) lingers: bool,
}

impl News {
    pub(super) fn send(self, mut to: &UnixStream) {
        let [a, b, c, d] = self.wait_status.to_ne_bytes();
        // If the launcher is gone, the broker finds that out by reading.
        let _ = to.write_all(&[a, b, c, d, self.lingers.into()]);
    }

    fn receive(mut from: &UnixStream) -> Option<Self> {
        let mut bytes = [0; 5];
        from.read_exact(&mut bytes).ok()?;
        let [status @ .., lingers] = bytes;
        Some(Self { wait_status: i32::from_ne_bytes(status), lingers: lingers != 0 })
    }
}

/// Forks before `prepare` has touched any memory, which the broker would have to fault in again.
/// `None` if `prepare` declines.
pub(super) fn run(
    known: Option<Arc<Confinement>>,
    prepare: impl FnOnce(Option<&Start>) -> Result<Run, NoRun>,
) -> Result<Option<ExitStatus>, LandlockError> {
    let (ours, theirs) = UnixStream::pair().map_err(at("make a channel to the broker"))?;
    let (mut ours, launcher) = (Some(ours), getpid());
    let broker = sys::process::fork(|| {
        // The broker must see the channel end when the launcher does.
        drop(ours.take());
        // Until there is a command to pass signals to, the two stop and die together.
        if launch::tie_to(launcher) { broker::main(known, prepare, &theirs) } else { FAILED }
    });
    drop(theirs);
    let broker = broker.map_err(at("start the broker"))?;
    let Some(channel) = ours else { unreachable!("only the child takes it") };
    match Cue::receive(&channel) {
        Ok(Cue::Go) => stand_in(broker, &channel).map(Some),
        Ok(Cue::Declined) => reap(broker).map(|_| None),
        Err(_) => after_death(broker).map(Some),
    }
}

fn stand_in(broker: Pid, mut channel: &UnixStream) -> Result<ExitStatus, LandlockError> {
    let mut relay = Relay::new()?;
    // If the broker is gone, the next read says so.
    let _ = Cue::Go.send(channel);
    loop {
        let mut ready =
            [PollFd::new(relay.signals(), PollFlags::IN), PollFd::new(channel, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready, None)).map_err(at("wait for the command"))?;
        // Signals come first: how to take a stop depends on whether one was asked for.
        if !ready[0].revents().is_empty() {
            if let Some(signal) = relay.next()? {
                let _ = channel.write_all(&signal.to_ne_bytes());
            }
            continue;
        }
        let Some(news) = News::receive(channel) else { return after_death(broker) };
        if let Some(status) = relay.follow(news.wait_status) {
            if !news.lingers {
                // This also adds the run's processor time to the launcher's, for `time`.
                reap(broker)?;
            }
            return Ok(status);
        }
    }
}

fn after_death(broker: Pid) -> Result<ExitStatus, LandlockError> {
    let status = reap(broker)?;
    let has_said_why = status.code() == Some(FAILED.into());
    if has_said_why { Ok(status) } else { Err(LandlockError::BrokerDied(status)) }
}

fn reap(broker: Pid) -> Result<ExitStatus, LandlockError> {
    let ended = rustix::io::retry_on_intr(|| waitpid(Some(broker), WaitOptions::empty()));
    // Until the cue, `SIGCHLD` may be ignored, and then no status is kept.
    if ended.is_err_and(|error| error == rustix::io::Errno::CHILD) {
        return Ok(exit(FAILED));
    }
    let ended = ended.map_err(at("wait for the broker"))?;
    Ok(ExitStatus::from_raw(ended.map_or(0, |(_, status)| status.as_raw())))
}
