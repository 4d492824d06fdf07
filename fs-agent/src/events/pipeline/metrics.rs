//! Counters, in Prometheus's text format.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct Number(AtomicU64);

impl Number {
    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(super) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Metrics {
    pub(super) refusals: Number,
    pub(super) changes: Number,
    pub(super) lost: Number,
    pub(super) log_bytes: Number,
    pub(super) log_failures: Number,
    pub(super) log_replacements: Number,
    pub(super) delivered: Number,
    pub(super) journal_failures: Number,
    pub(super) journal_lag: Number,
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("refusals_total", &self.refusals, "Refused operations, lost ones included."),
            ("changes_total", &self.changes, "Allowed changes, lost ones included."),
            ("events_lost_total", &self.lost, "Occurrences of which only a count is left."),
            ("log_bytes", &self.log_bytes, "The size of the event log."),
            ("log_failures_total", &self.log_failures, "Failed writes to the event log."),
            ("log_replacements_total", &self.log_replacements, "Damaged logs that were replaced."),
            ("journal_delivered_total", &self.delivered, "Events that the Journal took."),
            (
                "journal_failures_total",
                &self.journal_failures,
                "Requests that it did not take whole.",
            ),
            (
                "journal_lag_seconds",
                &self.journal_lag,
                "The age of the oldest event that it lacks.",
            ),
        ];
        rows.into_iter().try_for_each(|(name, number, help)| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(f, "# HELP fs_agent_{name} {help}\n# TYPE fs_agent_{name} {kind}")?;
            writeln!(f, "fs_agent_{name} {}", number.0.load(Relaxed))
        })
    }
}
