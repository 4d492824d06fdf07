//! Passes a Landlock launcher's events on to the daemon's log, without holding up the run.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::de::IgnoredAny;

use super::link::{self, Link, Progress};
use super::{ClientError, saved};
use crate::backend::landlock::Forwarding;
use crate::events::{Context, Event, Tally, kind};
use crate::protocol::{self, Reported, Request};

/// The run waits so long for an answer, and then not again until the daemon has given one.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// After the command, the broker stays so long for a daemon that may be starting.
const LINGER_TIME: Duration = Duration::from_mins(1);
/// Keeps a report of the longest paths within the size of a request.
const REPORT_EVENTS: usize = 128;
/// With more events waiting, the run waits for a daemon that is answering.
const CROWDED: usize = 4 * REPORT_EVENTS;
/// More events are saved on disk, or counted.
const WAITING_MAX: usize = 64 * REPORT_EVENTS;

/// The launcher's end of the events socket.
#[derive(Debug)]
pub struct Forwarder {
    socket: PathBuf,
    context: Context,
    link: Option<Link>,
    /// What the daemon has not confirmed, oldest first.
    waiting: VecDeque<Event>,
    /// So many of those are in the report that has been sent.
    sent: usize,
    /// What there was no room for.
    missed: Tally,
    /// When the daemon first failed to answer, if it has not answered since.
    failing_since: Option<Instant>,
    /// The policy of an enclosing run closes the socket.
    is_barred: bool,
    has_ended: bool,
}

impl Forwarder {
    /// A forwarder for the run with `context`, if a daemon's events socket is there. It connects
    /// only once it has something to send.
    pub fn find(context: &Context) -> Option<Self> {
        let socket =
            Some(protocol::events_socket(&protocol::socket())).filter(|path| path.exists())?;
        Some(Self {
            socket,
            context: context.clone(),
            link: None,
            waiting: VecDeque::new(),
            sent: 0,
            missed: Tally::default(),
            failing_since: link::has_timed_out().then(Instant::now),
            is_barred: false,
            has_ended: false,
        })
    }

    /// Takes one step, and says whether events are still on their way. The run goes on whatever
    /// happens to them.
    pub fn forward(&mut self, step: Forwarding<'_>) -> bool {
        match step {
            Forwarding::Events(events) => self.take(events),
            Forwarding::Finish => self.finish(),
            Forwarding::Continue => return self.go_on(),
        }
        !self.waiting.is_empty()
    }

    /// Delivers or saves what is waiting, and hangs up. For a process that cannot stay.
    pub fn close(&mut self) {
        self.deliver(0);
        self.hang_up();
        self.save_or_warn();
    }

    /// Sends what it can. While more than `allowed` events wait, it also waits for answers.
    fn deliver(&mut self, allowed: usize) {
        let (mut since, mut may_reconnect) = (Instant::now(), self.link.is_some());
        while !self.waiting.is_empty() {
            let waits = self.failing_since.is_none() && self.waiting.len() > allowed;
            let limit =
                if waits { ANSWER_TIME.saturating_sub(since.elapsed()) } else { Duration::ZERO };
            match self.advance(limit) {
                Ok(Progress::Answer(_)) => {
                    self.waiting.drain(..std::mem::take(&mut self.sent));
                    (since, self.failing_since) = (Instant::now(), None);
                    self.queue_missed();
                }
                Ok(Progress::Busy | Progress::Interrupted) => {}
                Ok(Progress::Silent) if !waits => return,
                Ok(Progress::Silent) => self.failing_since = Some(since),
                Err(ClientError::Unreachable(_, error))
                    if error.kind() == io::ErrorKind::PermissionDenied =>
                {
                    self.is_barred = true;
                    self.waiting.clear();
                }
                Err(_) => {
                    self.hang_up();
                    // The daemon may have restarted since the last report.
                    if !std::mem::take(&mut may_reconnect) {
                        self.failing_since.get_or_insert(since);
                        return;
                    }
                }
            }
        }
    }

    fn advance(&mut self, limit: Duration) -> Result<Progress<IgnoredAny>, ClientError> {
        let link = match &mut self.link {
            Some(link) => link,
            none => none.insert(Link::connect(&self.socket)?),
        };
        if self.sent == 0 {
            let events: Vec<_> = self.waiting.iter().take(REPORT_EVENTS).cloned().collect();
            self.sent = events.len();
            link.queue(&Request::Report(Reported { events }))?;
        }
        link.advance(Some(limit), None, &mut drop)
    }

    /// The daemon drops a report whose sender has hung up, so it can be sent again.
    fn hang_up(&mut self) {
        (self.link, self.sent) = (None, 0);
    }

    fn queue_missed(&mut self) {
        let missed = std::mem::take(&mut self.missed);
        if missed.total() > 0 {
            self.waiting.push_back(Event::lost(&self.context, missed, "daemon_unreachable"));
        }
    }

    /// Only a run on the host has a name. A sandbox has no folder that its command cannot change.
    fn can_save(&self) -> bool {
        self.context.run.is_some()
    }

    /// Moves the events that have not been sent to the disk.
    fn save(&mut self) -> io::Result<()> {
        if !self.can_save() {
            return Err(io::Error::other("a sandbox has no safe place for them"));
        }
        self.queue_missed();
        while self.waiting.len() > self.sent {
            let report = self.sent..self.waiting.len().min(self.sent + REPORT_EVENTS);
            saved::save(&self.waiting.make_contiguous()[report.clone()], &self.context)?;
            self.waiting.drain(report);
        }
        Ok(())
    }

    fn save_or_warn(&mut self) {
        if !self.waiting.is_empty()
            && let Err(error) = self.save()
        {
            warn(&format!(
                "the daemon does not answer, and the events for its log cannot be saved: {error}; \
                 check the daemon with `systemctl status fs-agent`"
            ));
        }
    }

    /// Counts what there is no room for. Changes go first, so that they cannot crowd out refusals.
    fn shed(&mut self) {
        let mut unsent = self.waiting.split_off(self.sent);
        unsent.retain(|event| {
            let is_change = event.kind() == kind::CHANGED;
            self.missed += if is_change { event.tally() } else { Tally::default() };
            !is_change
        });
        self.waiting.append(&mut unsent);
        let kept = self.waiting.len().min(WAITING_MAX / 2);
        self.waiting.drain(kept..).for_each(|event| self.missed += event.tally());
    }

    fn take(&mut self, events: &[Event]) {
        if self.is_barred {
            return;
        }
        self.waiting.extend(events.iter().cloned());
        self.deliver(CROWDED);
        if self.waiting.len() > WAITING_MAX && self.save().is_err() {
            self.shed();
        }
    }

    fn finish(&mut self) {
        self.has_ended = true;
        self.deliver(0);
        if self.link.is_none() && self.can_save() {
            self.save_or_warn();
        } else if !self.waiting.is_empty() && !self.can_save() {
            warn(
                "the daemon does not answer; this command's events are lost unless it does within a minute",
            );
        }
        // The time to stay counts from here.
        self.failing_since = self.failing_since.map(|_| Instant::now());
    }

    fn go_on(&mut self) -> bool {
        self.deliver(usize::MAX);
        if self.has_ended && !self.waiting.is_empty() {
            let since = *self.failing_since.get_or_insert_with(Instant::now);
            if since.elapsed() >= LINGER_TIME || self.link.is_none() && self.can_save() {
                self.hang_up();
                return self.save().is_err() && since.elapsed() < LINGER_TIME;
            }
        }
        !self.waiting.is_empty()
    }
}

fn warn(message: &str) {
    // If stderr is gone, there is nobody left to tell.
    _ = writeln!(io::stderr(), "fs-agent: {message}");
}
