//! A daemon's way out for events: the durable log, then the Journal and journald.

mod config;
mod courier;
mod journal;
mod journald;
mod metrics;
mod queue;
mod writer;

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;

pub use self::config::{Config, JournalConfig};
use self::courier::Courier;
use self::journal::Journal;
use self::journald::Journald;
use self::metrics::Metrics;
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
    /// The log is unusable, for a reason other than a full disk.
    #[error(transparent)]
    Log(#[from] LogError),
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
    config: Config,
    queue: Mutex<Queue>,
    submitted: Condvar,
    /// `None` while the disk is too full to open it.
    log: Mutex<Option<Log>>,
    metrics: Metrics,
    stopping: AtomicBool,
}

impl Pipeline {
    /// Starts the threads. Also returns the checkpoint as it was last stored.
    ///
    /// # Errors
    /// If the configuration or the log is unusable. A full disk or an absent Journal is no error.
    pub fn start(config: Config) -> Result<(Self, BTreeMap<String, u64>), PipelineError> {
        let journal = config.journal.clone().map(Journal::new).transpose()?;
        let journald = config.journald.clone().map(Journald::start).transpose()?;
        let (queue, submitted, log, metrics, stopping) = Default::default();
        let shared = Arc::new(Shared { config, queue, submitted, log, metrics, stopping });
        let checkpoint = match shared.with_log(|log| log.checkpoint()) {
            Err(error) if error.is_lack_of_space() => BTreeMap::new(),
            result => result?,
        };
        let mut pipeline = Self { shared: Arc::clone(&shared), writer: None };
        let courier = journal.map(|journal| Courier::new(Arc::clone(&shared), journal));
        let courier =
            courier.map(|courier| spawn("events-journal", || courier.run())).transpose()?;
        let writer = Writer::new(shared, courier.map(|handle| handle.thread().clone()), journald);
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
        work: impl FnOnce(&mut Log) -> rusqlite::Result<T>,
    ) -> Result<T, LogError> {
        let Config { log: path, log_megabytes, group, journal, .. } = &self.config;
        let failed = |error| LogError::Database(path.clone(), error);
        match &mut *lock(&self.log) {
            Some(log) => work(log),
            closed => {
                let mut log = Log::open(path, u64::from(log_megabytes.get()) << 20, *group)?;
                // The daemon may have died while it sent these, so they must not be evicted.
                if journal.is_some() {
                    log.claim().map_err(failed)?;
                }
                work(closed.insert(log))
            }
        }
        .map_err(failed)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(work)
}

/// An error and its cause, on one line.
fn chain(error: &LogError) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}
