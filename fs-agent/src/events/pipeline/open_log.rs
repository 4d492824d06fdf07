//! Keeps a usable log open: opens it when it can, and replaces it when it is damaged.

use std::path::PathBuf;

use super::metrics::Metrics;
use super::{Config, chain};
use crate::events::log::{Log, LogError, Remains, Salvaged};
use crate::text::escaped;

pub(super) struct OpenLog {
    path: PathBuf,
    capacity: u64,
    group: Option<u32>,
    has_journal: bool,
    state: State,
}

enum State {
    /// It has not been opened, or the disk did not allow it.
    Closed,
    Open(Box<Log>),
    /// With what happened to it. The disk has not yet allowed a replacement.
    Damaged(Box<Remains>, String),
    /// The pipeline has stopped, and another may be using the files.
    Stopped,
}

impl OpenLog {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            // SQLite keeps its other files beside a link's target.
            path: config.log.canonicalize().unwrap_or_else(|_| config.log.clone()),
            capacity: u64::from(config.log_megabytes.get()) << 20,
            group: config.group,
            has_journal: config.journal.is_some(),
            state: State::Closed,
        }
    }

    /// Does `work` on the log. If that finds damage, it is done again on the replacement.
    pub(super) fn with<T>(
        &mut self,
        metrics: &Metrics,
        mut work: impl FnMut(&mut Log) -> rusqlite::Result<T>,
    ) -> Result<T, LogError> {
        match self.attempt(metrics, &mut work) {
            Err(error) if error.is_damage() => self.attempt(metrics, &mut work),
            result => result,
        }
    }

    pub(super) fn stop(&mut self) {
        self.state = State::Stopped;
    }

    fn attempt<T>(
        &mut self,
        metrics: &Metrics,
        work: &mut impl FnMut(&mut Log) -> rusqlite::Result<T>,
    ) -> Result<T, LogError> {
        let path = self.path.clone();
        self.look_for_changes(false);
        let result = self
            .ready(metrics)
            .and_then(|log| work(log).map_err(|error| LogError::Database(path, error)));
        // What `work` stored meanwhile is among the totals, so it will be saved or counted.
        self.look_for_changes(true);
        if let Err(error) = &result
            && error.is_damage()
        {
            self.give_up(
                std::error::Error::source(error).map_or_else(|| chain(error), ToString::to_string),
            );
        }
        result
    }

    fn look_for_changes(&mut self, has_written: bool) {
        if let State::Open(log) = &mut self.state
            && let Some(why) = log.outside_change(has_written)
        {
            self.give_up(why);
        }
    }

    fn give_up(&mut self, why: String) {
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::Closed => State::Damaged(Box::default(), why),
            State::Open(log) => State::Damaged(log.into_remains().into(), why),
            state @ (State::Damaged(..) | State::Stopped) => state,
        };
    }

    fn ready(&mut self, metrics: &Metrics) -> Result<&mut Log, LogError> {
        if let State::Damaged(remains, why) = &mut self.state {
            let Salvaged { saved, lost, is_exact } = remains.rebuild(&self.path, why)?;
            metrics.log_replacements.add(1);
            metrics.lost.add(lost.total());
            tracing::error!(
                "the event log {:?} is damaged: {}. A new log has the {saved} events that could be \
                 read; of any others, the Journal lacks {}{}. Check the disk, then remove any \
                 *.damaged-* files beside the log",
                self.path,
                escaped(why),
                if is_exact { "" } else { "at least " },
                lost.total(),
            );
            self.state = State::Closed;
        }
        if let State::Closed = self.state {
            let mut log = Log::open(&self.path, self.capacity, self.group)?;
            // The daemon may have died while it sent these, so they must not be evicted.
            if self.has_journal {
                log.claim().map_err(|error| LogError::Database(self.path.clone(), error))?;
            }
            self.state = State::Open(log.into());
        }
        match &mut self.state {
            State::Open(log) => Ok(log),
            _ => Err(LogError::Open(self.path.clone(), std::io::Error::other("the daemon stops"))),
        }
    }
}
