//! Shows on the terminal how far a long look at a repository has come.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

pub(super) struct Progress {
    /// When to show it next. `None` if there is no terminal.
    due: Option<Instant>,
    is_shown: bool,
}

impl Progress {
    /// Shows nothing unless `is_wanted`, nor for work that takes under half a second.
    pub(super) fn new(is_wanted: bool) -> Self {
        let has_terminal = is_wanted && io::stderr().is_terminal();
        let due = has_terminal.then(|| Instant::now() + Duration::from_millis(500));
        Self { due, is_shown: false }
    }

    pub(super) fn count(&mut self, work: &str, done: usize, all: usize) {
        if self.due.is_some_and(|due| Instant::now() >= due) {
            let line = format!("\rfs-agent: {work}: {done} of {all}\x1b[K");
            self.is_shown = io::stderr().write_all(line.as_bytes()).is_ok();
            self.due = Some(Instant::now() + Duration::from_millis(100));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }
}
