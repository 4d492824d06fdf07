//! Moves the queue into the log, in one transaction however many batches wait.

use std::sync::{Arc, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use jiff::Timestamp;

use super::journald::Journald;
use super::queue::Queue;
use super::{Shared, chain, lock};
use crate::events::log::{Class, Log, LogError, Losses, Marks};

/// How often a failed write is tried again, and the gauges are refreshed.
const TICK: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    shared: Arc<Shared>,
    courier: Option<Thread>,
    journald: Option<Journald>,
    /// What is left of the batches that could not be written. The counts and the checkpoint go in
    /// together, so a restart finds both or neither.
    owed: (Losses, Marks),
    is_failing: bool,
}

impl Writer {
    pub(super) fn new(
        shared: Arc<Shared>,
        courier: Option<Thread>,
        journald: Option<Journald>,
        failure: Option<LogError>,
    ) -> Self {
        let is_failing = failure.inspect(complain).is_some();
        Self { shared, courier, journald, owed: Default::default(), is_failing }
    }

    /// Works until the pipeline stops and the queue is empty.
    pub(super) fn run(mut self) {
        // Damage leads to a replacement. Any other failure shows at the next write.
        _ = self.shared.with_log(Log::verify);
        loop {
            self.measure();
            let shared = &self.shared;
            let is_idle = |queue: &mut Queue| queue.is_empty() && !shared.is_stopping();
            let waited = shared.submitted.wait_timeout_while(lock(&shared.queue), TICK, is_idle);
            let (mut guard, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let (queue, is_last) = (std::mem::take(&mut *guard), shared.is_stopping());
            drop(guard);
            self.write(queue);
            if is_last {
                break;
            }
        }
        // This replaces a log that the last write found damaged.
        self.measure();
        lock(&self.shared.log).stop();
        if !self.owed.0.is_empty() {
            let counts = self.owed.0.events().map(|event| event.tally().total());
            let count = counts.fold(0, u64::saturating_add);
            tracing::error!(
                "the event log is still unwritable, and lacks the count of {count} events"
            );
        }
        self.courier.inspect(Thread::unpark);
        if let Some(journald) = self.journald {
            journald.finish();
        }
    }

    fn write(&mut self, queue: Queue) {
        let Queue { chunks, losses, marks, waiting, .. } = queue;
        self.owed.0.absorb(losses);
        self.owed.1.extend(marks);
        let (losses, marks) = &mut self.owed;
        let metrics = &self.shared.metrics;
        if !(chunks.is_empty() && losses.is_empty() && marks.is_empty()) {
            let result = self.shared.with_log(|log| log.append(&chunks, losses, marks));
            match (&result, std::mem::replace(&mut self.is_failing, result.is_err())) {
                (Err(error), false) => complain(error),
                (Ok(_), true) => tracing::info!("the event log works again"),
                _ => {}
            }
            if let Ok(evicted) = result {
                metrics.lost.add(evicted);
                self.owed = Default::default();
                self.courier.as_ref().map(Thread::unpark);
            } else {
                metrics.log_failures.add(1);
                for chunk in &chunks {
                    metrics.lost.add(if chunk.class == Class::Losses {
                        0
                    } else {
                        chunk.tally.total()
                    });
                    losses.add(chunk.scope.clone(), "log_unwritable", chunk.tally);
                }
            }
        }
        let is_stored = self.owed.0.is_empty() && self.owed.1.is_empty();
        for done in waiting {
            done(is_stored);
        }
        if let Some(journald) = &mut self.journald {
            journald.offer(chunks);
        }
    }

    fn measure(&self) {
        let metrics = &self.shared.metrics;
        if let Ok((size, oldest)) =
            self.shared.with_log(|log| Ok((log.size()?, log.oldest_unsent()?)))
        {
            metrics.log_bytes.set(size);
            let lag = oldest.map_or(0, |oldest| Timestamp::now().as_second() - oldest);
            metrics
                .journal_lag
                .set(self.courier.as_ref().map_or(0, |_| lag.try_into().unwrap_or(0)));
        }
    }
}

fn complain(error: &LogError) {
    let remedy = match error {
        LogError::Foreign(_) | LogError::Version(..) => "move the file away, or set events.log",
        _ => "free space on its disk, or repair it",
    };
    tracing::error!("events are only counted: {}; {remedy}", chain(error));
}
