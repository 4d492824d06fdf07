//! A daemon's way out for events: the durable log, then the Journal and journald.

mod config;
mod courier;
mod journal;
mod journald;
mod metrics;
mod open_log;
mod pace;
mod queue;
mod sums;
mod writer;

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;

pub use self::config::{Changes, Config, JournalConfig};
use self::courier::Courier;
use self::journal::Journal;
use self::journald::Journald;
use self::metrics::Metrics;
use self::open_log::OpenLog;
pub use self::queue::Done;
use self::queue::Queue;
use self::writer::Writer;
use super::Event;
use super::log::{Chunk, Class, Log, LogError};
use crate::sync::lock;

/// Why a pipeline cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PipelineError {
    /// The Journal's address is malformed.
    #[error("the Journal's address {0:?} is not of the form http(s)://host[:port][/prefix]")]
    Url(String),
    /// The file of trusted certificates is unusable.
    #[error("cannot read the Journal's certificates in {0:?}")]
    Certificates(PathBuf, #[source] io::Error),
    /// A thread or a socket cannot be made.
    #[error("cannot start the event pipeline")]
    Start(#[from] io::Error),
}

/// Events that are stored together, or not at all.
#[derive(Default)]
pub struct Batch {
    /// The events, in order.
    pub events: Vec<Event>,
    /// How far their source has been read, stored in the same transaction. A daemon that resumes
    /// from it after a crash neither loses a count nor doubles one. `None` removes a key.
    pub checkpoint: Vec<(String, Option<u64>)>,
    /// Called from another thread, which it must not hold up.
    ///
    /// `true`: this batch and all before it are on disk, as events or as counted losses. `false`:
    /// the disk failed. The counts and the checkpoint wait in memory until a write succeeds.
    pub done: Option<Done>,
}

impl From<Vec<Event>> for Batch {
    fn from(events: Vec<Event>) -> Self {
        Self { events, ..Self::default() }
    }
}

/// Stores events and passes them on, on threads of its own. Nothing that goes wrong there comes
/// back as an error: what cannot be kept is counted in a `filesystem.events_lost` event.
///
/// Dropping it writes what was submitted. Delivery resumes at the next start.
pub struct Pipeline {
    shared: Arc<Shared>,
    writer: Option<JoinHandle<()>>,
}

struct Shared {
    queue: Mutex<Queue>,
    submitted: Condvar,
    log: Mutex<OpenLog>,
    metrics: Metrics,
    stopping: AtomicBool,
}

impl Pipeline {
    /// Starts the threads. Also returns the checkpoint as it was last stored.
    ///
    /// # Errors
    /// If the configuration is unusable. Nothing about the log or the Journal is an error: a damaged
    /// log is replaced, and events are only counted for as long as there is no log.
    pub fn start(config: Config) -> Result<(Self, BTreeMap<String, u64>), PipelineError> {
        let log = Mutex::new(OpenLog::new(&config));
        let changes = config.journal.as_ref().map(|journal| journal.changes).unwrap_or_default();
        let journal = config.journal.map(Journal::new).transpose()?;
        let journald = config.journald.map(Journald::start).transpose()?;
        let (queue, submitted, metrics, stopping) = Default::default();
        let shared = Arc::new(Shared { queue, submitted, log, metrics, stopping });
        let (checkpoint, failure) = match shared.with_log(|log| Ok(log.checkpoint())) {
            Ok(checkpoint) => (checkpoint, None),
            Err(error) => (BTreeMap::new(), Some(error)),
        };
        let mut pipeline = Self { shared: Arc::clone(&shared), writer: None };
        let courier = journal.map(|journal| Courier::new(Arc::clone(&shared), journal, changes));
        let courier =
            courier.map(|courier| spawn("events-journal", || courier.run())).transpose()?;
        let writer =
            Writer::new(shared, courier.map(|handle| handle.thread().clone()), journald, failure);
        pipeline.writer = Some(spawn("events-log", || writer.run())?);
        Ok((pipeline, checkpoint))
    }

    /// Queues a batch, or a `Vec` of events. This never waits for the disk or the network.
    pub fn submit(&self, batch: impl Into<Batch>) {
        let Batch { events, checkpoint, done } = batch.into();
        let chunks = Chunk::pack(events);
        let metrics = &self.shared.metrics;
        let mut queue = lock(&self.shared.queue);
        for chunk in chunks {
            let (class, tally) = (chunk.class, chunk.tally);
            metrics.refusals.add(tally.refusals);
            metrics.changes.add(tally.changes);
            if !queue.push(chunk) || class == Class::Losses {
                metrics.lost.add(tally.total());
            }
        }
        queue.marks.extend(checkpoint);
        queue.waiting.extend(done);
        drop(queue);
        self.shared.submitted.notify_one();
    }

    /// The counters and gauges since the start, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.shared.metrics.to_string()
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // Under the lock, so that the writer cannot miss it between looking and sleeping.
        let queue = lock(&self.shared.queue);
        self.shared.stopping.store(true, Ordering::Relaxed);
        drop(queue);
        self.shared.submitted.notify_one();
        // The courier is not waited for: it may be in a slow request, which is safe to repeat.
        if self.writer.take().is_some_and(|writer| writer.join().is_err()) {
            tracing::error!("the event log's writer had panicked");
        }
    }
}

impl Shared {
    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn with_log<T>(
        &self,
        work: impl FnMut(&mut Log) -> rusqlite::Result<T>,
    ) -> Result<T, LogError> {
        lock(&self.log).with(&self.metrics, work)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

/// An error and its cause, on one line.
fn chain(error: &LogError) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}
