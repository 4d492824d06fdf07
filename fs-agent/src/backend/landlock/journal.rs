//! The way from a layer's observations to whoever launched it.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use super::lock;
use crate::confinement::Confinement;
use crate::events::{Context, Event, Recorder, Report, kind};
use crate::observation::{Backend, Observation};

/// How many refusals a run can look back on.
const RECENT_MAX: usize = 100;

/// Passes a run's events on, in the broker's process and after the launcher has gone too. It says
/// whether some are still on their way, and the broker stays for as long as they are.
pub type Forward = Box<dyn FnMut(Forwarding<'_>) -> bool + Send>;

/// What a [`Forward`] is asked to do. Nothing may block for over a second.
#[derive(Clone, Copy, Debug)]
pub enum Forwarding<'a> {
    /// Take a batch.
    Events(&'a [Event]),
    /// The command has ended, and the launcher returns after this.
    Finish,
    /// Go on delivering, without waiting.
    Continue,
}

/// Where a run's events go.
pub struct Outlet {
    /// The events file and the list of refusals.
    pub report: Report,
    /// Whether anything reads events for allowed changes, which are not made otherwise.
    pub wants_changes: bool,
    /// A further reader, such as a daemon.
    pub forward: Option<Forward>,
}

impl Outlet {
    /// Passes `events` on.
    pub fn take(&mut self, events: &[Event]) {
        for event in events {
            self.report.add(event);
        }
        if let Some(forward) = &mut self.forward {
            forward(Forwarding::Events(events));
        }
    }
}

impl fmt::Debug for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outlet").field("report", &self.report).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) enum Sink {
    Launcher(Box<Outlet>),
    /// The launcher of a nested run, which reads JSON Lines.
    Nested {
        stream: UnixStream,
        wants_changes: bool,
    },
    /// That launcher has gone, so the enclosing run hears of what its orphans are refused.
    Gone,
}

pub(super) struct Journal {
    recorder: Mutex<Recorder>,
    /// With the latest refusals. Taken before the recorder, so that batches keep their order.
    sink: Mutex<(Sink, VecDeque<Event>)>,
    wants_changes: bool,
    context: Context,
    enclosing: Option<Arc<Journal>>,
}

impl Journal {
    pub(super) fn new(
        context: Context,
        confinement: Arc<Confinement>,
        sink: Sink,
        enclosing: Option<Arc<Self>>,
    ) -> Self {
        let wants_changes = match &sink {
            Sink::Launcher(outlet) => outlet.wants_changes,
            Sink::Nested { wants_changes, .. } => *wants_changes,
            Sink::Gone => false,
        };
        let recorder = Mutex::new(Recorder::new(context.clone(), confinement, Backend::Landlock));
        Self {
            recorder,
            sink: Mutex::new((sink, VecDeque::new())),
            wants_changes,
            context,
            enclosing,
        }
    }

    pub(super) fn wants_changes(&self) -> bool {
        self.wants_changes
    }

    /// A run that outpaces its reader waits here, so nothing is lost.
    pub(super) fn observe(&self, observation: Observation) {
        let mut recorder = lock(&self.recorder);
        while recorder.is_full() {
            drop(recorder);
            self.flush();
            recorder = lock(&self.recorder);
        }
        recorder.observe(observation);
    }

    pub(super) fn flush(&self) {
        let mut sink = lock(&self.sink);
        let events = lock(&self.recorder).flush();
        self.deliver(&mut sink, events);
    }

    /// The latest refusals, oldest first.
    pub(super) fn recent(&self) -> Vec<Event> {
        self.flush();
        lock(&self.sink).1.iter().cloned().collect()
    }

    /// Calls the further reader, and says whether it has events on their way.
    pub(super) fn forward(&self, step: Forwarding<'_>) -> bool {
        let Sink::Launcher(outlet) = &mut lock(&self.sink).0 else { return false };
        outlet.forward.as_mut().is_some_and(|forward| forward(step))
    }

    /// The command has ended: lists the refusals, or ends a nested launcher's stream.
    pub(super) fn conclude(&self) {
        self.flush();
        match &mut lock(&self.sink).0 {
            // The report goes on writing the events of processes that outlive the command.
            Sink::Launcher(outlet) => outlet.report.finish(),
            nested => *nested = Sink::Gone,
        }
    }

    fn deliver(&self, (sink, recent): &mut (Sink, VecDeque<Event>), mut events: Vec<Event>) {
        if events.is_empty() {
            return;
        }
        match sink {
            Sink::Launcher(outlet) => outlet.take(&events),
            Sink::Nested { stream, .. } => {
                let mut lines = Vec::new();
                for event in &events {
                    event.write_line(&mut lines);
                }
                if stream.write_all(&lines).is_err() {
                    *sink = Sink::Gone;
                }
            }
            Sink::Gone => {}
        }
        events.retain(|event| event.kind() == kind::DENIED);
        if let (Sink::Gone, Some(enclosing)) = (sink, &self.enclosing) {
            // The nested launcher, which is part of the run, chose this layer's context.
            let adopted = events.iter().map(|it| it.clone().attributed_to(&enclosing.context));
            enclosing.deliver(&mut lock(&enclosing.sink), adopted.collect());
        }
        recent.extend(events);
        recent.drain(..recent.len().saturating_sub(RECENT_MAX));
    }
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Journal").finish_non_exhaustive()
    }
}
