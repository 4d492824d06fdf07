//! The launcher's end: the events file, and the list of refusals after the command.

use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::events_file::{EventsFile, OPEN_TIMEOUT, is_writable};
use super::summary::counted;
use super::{Event, kind};

const LINES_MAX: usize = 60;
/// A walk over one closed folder must not push every other rule off the list.
const LINES_PER_CAUSE_MAX: usize = 20;
const STDERR_TIMEOUT: Duration = Duration::from_millis(200);

/// Why the events file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReportError {
    /// It cannot be opened.
    #[error("cannot open the events file {0:?}")]
    Open(PathBuf, #[source] io::Error),
    /// It is a symlink.
    #[error(
        "the events file {0:?} is a symlink, which an earlier run could have planted; name its target"
    )]
    Symlink(PathBuf),
    /// It is a FIFO that nobody reads.
    #[error(
        "nothing opened the FIFO {0:?} for reading within {OPEN_TIMEOUT:?}; start its reader first"
    )]
    NoReader(PathBuf),
}

/// Takes a run's events as they come, and lists its refusals at the end, in bounded memory.
#[derive(Debug, Default)]
pub struct Report {
    file: Option<EventsFile>,
    lines: Vec<Line>,
    refused: u64,
    unlisted: u64,
    lost: u64,
    is_quiet: bool,
}

#[derive(Debug)]
struct Line {
    cause: String,
    attempt: String,
    count: u64,
}

/// Whenever a task commits, git tries to refresh the time of a pack, and does as well without.
fn is_pack_touch(event: &Event) -> bool {
    (event.text("list"), event.text("operation")) == (Some("task"), Some("utimes"))
        && event.text("path").is_some_and(|path| path.starts_with(".git/objects/pack/"))
}

/// Having removed a file, git tries each folder above it. `.git` is never empty, so it would stay.
fn is_tidying(event: &Event) -> bool {
    ["operation", "path", "program"].map(|key| event.text(key))
        == ["rmdir", ".git", "git"].map(Some)
}

impl Report {
    /// A report that also appends every event to `events_file`, as JSON Lines.
    ///
    /// # Errors
    /// If that file cannot be opened, or is a symlink other than `/dev/stderr` and its kind.
    pub fn new(events_file: Option<&Path>) -> Result<Self, ReportError> {
        Ok(Self { file: events_file.map(EventsFile::open).transpose()?, ..Self::default() })
    }

    /// Whether to list the refusals, or leave that to whoever reads the events file.
    #[must_use]
    pub fn listing(self, lists: bool) -> Self {
        Self { is_quiet: !lists, ..self }
    }

    /// Takes one event. This never waits for a reader; [`Self::finish`] tells of any loss.
    pub fn add(&mut self, event: &Event) {
        if let Some(file) = &self.file {
            file.add(event);
        }
        let refusals = event.tally().refusals;
        match event.kind() {
            kind::DENIED if is_pack_touch(event) || is_tidying(event) => {}
            kind::DENIED => self.list(event, refusals),
            kind::EVENTS_LOST => self.lost = self.lost.saturating_add(refusals),
            _ => {}
        }
    }

    /// Ends the events file, which takes under two seconds. Then prints the refusals on stderr, and
    /// what that file lacks; or nothing if there is neither.
    pub fn finish(&self) {
        if let Some(file) = &self.file {
            file.finish();
            // The reader that has stalled may be stderr's too.
            if file.has_stalled() && !is_writable(&io::stderr(), STDERR_TIMEOUT) {
                return;
            }
        }
        let text = match &self.file {
            _ if !self.is_quiet => self.to_string(),
            Some(file) => file.to_string(),
            None => String::new(),
        };
        // If stderr is gone, there is nobody left to tell.
        let _ = io::stderr().write_all(text.as_bytes());
    }

    fn list(&mut self, event: &Event, count: u64) {
        self.refused = self.refused.saturating_add(count);
        let attempt = event.attempt().to_string();
        if let Some(line) = self.lines.iter_mut().find(|line| line.attempt == attempt) {
            line.count = line.count.saturating_add(count);
            return;
        }
        let cause = event.text("explanation").unwrap_or_default();
        let alike = self.lines.iter().filter(|line| line.cause == cause).count();
        if self.lines.len() < LINES_MAX && alike < LINES_PER_CAUSE_MAX {
            self.lines.push(Line { cause: cause.into(), attempt, count });
        } else {
            self.unlisted = self.unlisted.saturating_add(count);
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.refused.saturating_add(self.lost) {
            0 => {}
            1 => writeln!(f, "fs-agent: refused 1 operation")?,
            total => writeln!(f, "fs-agent: refused {total} operations")?,
        }
        for line in &self.lines {
            writeln!(f, "  {}", counted(&line.attempt, line.count))?;
        }
        if self.unlisted > 0 {
            let hint =
                if self.file.is_some() { "see the events file" } else { "use --events FILE" };
            writeln!(f, "  and {} more; {hint} for all", self.unlisted)?;
        }
        if self.lost > 0 {
            writeln!(f, "  the details of {} were lost, as they came too fast", self.lost)?;
        }
        self.file.as_ref().map_or(Ok(()), |file| file.fmt(f))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::{Context, Tally};

    fn refusal(path: &[u8], why: &str, count: u64) -> Event {
        Event::new(kind::DENIED, &Context::default())
            .with("operation", "read")
            .with_name("path", path)
            .with("program", "cat")
            .with("explanation", why)
            .with("count", count)
    }

    fn printed(events: impl IntoIterator<Item = Event>) -> String {
        let mut report = Report::new(None).unwrap();
        events.into_iter().for_each(|event| report.add(&event));
        report.to_string()
    }

    #[test]
    fn without_refusals_it_is_silent() {
        let context = Context::default();
        let lost = Event::lost(&context, Tally { changes: 5, ..Tally::default() }, "overflow");
        assert_eq!(printed([Event::new(kind::CHANGED, &context), lost]), "");
    }

    #[test]
    fn repeats_fold_and_names_stay_text() {
        let lost = Tally { refusals: 4, ..Tally::default() };
        let text = printed([
            refusal(b"key", "deny key", 2),
            refusal(b"a\n\x1b\xff b", "deny a*", 1),
            refusal(b"key", "deny key", 1),
            Event::lost(&Context::default(), lost, "overflow"),
        ]);
        let expected = r#"fs-agent: refused 8 operations
  read key by cat: deny key (3 times)
  read "a\n\u{1b}\xff b" by cat: deny a*
  the details of 4 were lost, as they came too fast
"#;
        assert_eq!(text, expected);
    }

    #[test]
    fn a_flood_under_one_rule_leaves_room_for_the_next() {
        let flood = (0..1000).map(|n| refusal(format!("a/{n}").as_bytes(), "deny a/**", 1));
        let text = printed(flood.chain([refusal(b".env", "deny .env", 1)]));
        assert_eq!(text.lines().count(), LINES_PER_CAUSE_MAX + 3);
        assert!(text.ends_with("deny .env\n  and 980 more; use --events FILE for all\n"), "{text}");
    }

    #[test]
    fn the_file_gains_a_line_for_each_event_and_is_never_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let (path, link) = (folder.path().join("events"), folder.path().join("link"));
        let events = [refusal(b"a\nb", "deny", 1), refusal(b"c", "deny", 1)];
        for event in &events {
            Report::new(Some(&path)).unwrap().add(event);
        }
        let text = std::fs::read_to_string(&path).unwrap();
        let read: Vec<Event> = text.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
        assert_eq!(read, events);
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!(matches!(Report::new(Some(&link)), Err(ReportError::Symlink(_))));
    }

    #[test]
    fn a_full_disk_is_told_of() {
        let mut report = Report::new(Some(Path::new("/dev/full"))).unwrap();
        (0..2).for_each(|_| report.add(&Event::new(kind::CHANGED, &Context::default())));
        assert!(report.to_string().contains("lacks 2 events: No space left"));
    }
}
