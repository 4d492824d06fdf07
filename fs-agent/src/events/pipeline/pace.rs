//! Fits the size of a request and the wait for its answer to the Journal's speed.

use std::time::Duration;

/// The Journal's limit for one request.
const EVENTS_MAX: usize = 100;
/// The timeout grows to this many times the configured one.
const TIMEOUT_GROWTH_MAX: u32 = 16;

pub(super) struct Pace {
    /// How many events the next request may have.
    pub(super) events: usize,
    pub(super) timeout: Duration,
    shortest_timeout: Duration,
}

impl Pace {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { events: EVENTS_MAX, timeout, shortest_timeout: timeout }
    }

    /// A request took too long. It may be that each event is slow, or each request.
    pub(super) fn slow_down(&mut self) {
        self.events = self.events.div_ceil(2);
        self.set_timeout(self.timeout * 2);
    }

    /// A request was answered after `time`.
    pub(super) fn answered(&mut self, time: Duration) {
        self.events = EVENTS_MAX.min(self.events + self.events / 4 + 1);
        self.set_timeout(time * 4);
    }

    fn set_timeout(&mut self, timeout: Duration) {
        let shortest = self.shortest_timeout;
        self.timeout = timeout.clamp(shortest, shortest * TIMEOUT_GROWTH_MAX);
    }
}
