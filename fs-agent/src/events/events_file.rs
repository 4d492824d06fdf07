//! Writes `--events` without ever waiting for its reader.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::line_file::LineFile;
use super::{Context, Event, ReportError, Scope, Tally, kind};
use crate::sync::lock;

/// What may wait for a slow reader. Changes may take half, so that they cannot crowd out refusals.
const BACKLOG_BYTES_MAX: usize = 32 << 20;
/// How long a launch waits for a FIFO to be opened for reading.
pub(super) const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the reader has for the backlog once the command has ended.
const FINISH_TIMEOUT: Duration = Duration::from_millis(1500);
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// The destination of `--events`. What it cannot take is counted.
#[derive(Debug)]
pub(super) struct EventsFile(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    output: Output,
    /// Lines that the reader has had no room for.
    backlog: VecDeque<(Vec<u8>, Tally)>,
    backlog_bytes: usize,
    /// Whether a thread is writing the backlog.
    has_thread: bool,
    /// What is lost and not yet counted in the file itself, and the run that it belongs to.
    unreported: Option<(Scope, Tally)>,
    /// How many events the file lacks.
    missing: u64,
    /// The first failure. Without one, the missing events are due to a slow reader.
    error: Option<io::Error>,
}

#[derive(Debug)]
enum Output {
    Regular(LineFile),
    /// A pipe or a device, which does not block. `written` bytes of the first line have gone out.
    Stream {
        file: Arc<File>,
        is_pipe: bool,
        written: usize,
    },
}

impl EventsFile {
    pub(super) fn open(path: &Path) -> Result<Self, ReportError> {
        let file = open(path)?;
        let status = file.metadata().map_err(|error| ReportError::Open(path.into(), error))?;
        let output = if status.is_file() {
            Output::Regular(LineFile::new(file))
        } else {
            Output::Stream { file: file.into(), is_pipe: status.file_type().is_fifo(), written: 0 }
        };
        let (backlog, backlog_bytes, has_thread, unreported, missing, error) = Default::default();
        let state =
            State { output, backlog, backlog_bytes, has_thread, unreported, missing, error };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    pub(super) fn add(&self, event: &Event) {
        let mut state = lock(&self.0);
        state.report_loss();
        state.send(event);
        // Other events come before the launcher forks, which it must do with a single thread.
        let has_started = [kind::DENIED, kind::CHANGED, kind::EVENTS_LOST].contains(&event.kind());
        if has_started && !state.backlog.is_empty() && !state.has_thread {
            let shared = Self(Arc::clone(&self.0));
            // Without a thread, the backlog moves at each later event and at the end.
            let thread = std::thread::Builder::new().name("events-file".into());
            state.has_thread = thread.spawn(move || shared.write_backlog(None)).is_ok();
        }
    }

    /// Gives the reader a last moment, and counts what it has not taken by then.
    pub(super) fn finish(&self) {
        self.write_backlog(Some(Instant::now() + FINISH_TIMEOUT));
        let mut state = lock(&self.0);
        // A line that is partly written stays, so that the next does not run into it.
        let begun = usize::from(matches!(state.output, Output::Stream { written: 1.., .. }));
        state.missing += state.backlog.len() as u64;
        state.backlog.truncate(begun);
        state.backlog_bytes = state.backlog.front().map_or(0, |(line, _)| line.len());
    }

    /// Whether events were lost because the reader did not keep up.
    pub(super) fn has_stalled(&self) -> bool {
        let state = lock(&self.0);
        state.missing > 0 && state.error.is_none()
    }

    /// Works until the backlog is empty, or until `deadline`. The thread has none.
    fn write_backlog(&self, deadline: Option<Instant>) {
        loop {
            let mut state = lock(&self.0);
            let before = state.backlog_bytes;
            state.drain();
            state.report_loss();
            let file = match &state.output {
                Output::Stream { file, .. } if !state.backlog.is_empty() => Arc::clone(file),
                _ => return state.has_thread &= deadline.is_some(),
            };
            let has_moved = state.backlog_bytes != before;
            drop(state);
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return;
            }
            if !has_moved {
                std::thread::sleep(RETRY_PAUSE);
            }
            is_writable(&file, Duration::from_millis(100));
        }
    }
}

/// Says what the file lacks, if anything.
impl fmt::Display for EventsFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let State { missing, error, .. } = &*lock(&self.0);
        if *missing == 0 {
            return Ok(());
        }
        let events = if *missing == 1 { "event" } else { "events" };
        write!(f, "fs-agent: the events file lacks {missing} {events}: ")?;
        match error {
            None => writeln!(f, "its reader did not keep up; give --events a regular file"),
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                writeln!(f, "its reader has closed it; give --events a regular file")
            }
            Some(error) => writeln!(f, "{error}; make room, or give --events another file"),
        }
    }
}

impl State {
    fn send(&mut self, event: &Event) {
        let room = BACKLOG_BYTES_MAX >> u8::from(event.kind() == kind::CHANGED);
        if self.backlog_bytes < room {
            self.push(event);
        } else {
            self.missing += 1;
            self.unreported.get_or_insert_default().1 += event.tally();
        }
        self.drain();
        if let Some((scope, _)) = &mut self.unreported {
            scope.clone_from(event.scope());
        }
    }

    fn push(&mut self, event: &Event) {
        let mut line = Vec::with_capacity(1024);
        event.write_line(&mut line);
        self.backlog_bytes += line.len();
        self.backlog.push_back((line, event.tally()));
    }

    /// Writes the count of what was lost, if the file takes lines again.
    fn report_loss(&mut self) {
        if self.backlog.is_empty()
            && let Some((scope, tally)) = self.unreported.take()
        {
            let cause = if self.error.is_some() { "file_unwritable" } else { "slow_reader" };
            let missing = self.missing;
            self.push(&Event::lost(&Context::default(), tally, cause).in_scope(scope.clone()));
            self.drain();
            // If that failed, the count waits again. It is not one of the run's events.
            self.missing = missing;
            self.unreported = self.unreported.take().map(|(_, tally)| (scope, tally));
        }
    }

    /// Writes as much of the backlog as can be written without waiting.
    fn drain(&mut self) {
        while let Some((line, tally)) = self.backlog.front() {
            match self.output.write(line) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.missing += 1;
                    self.unreported.get_or_insert_default().1 += *tally;
                    self.error.get_or_insert(error);
                }
            }
            self.backlog_bytes -= line.len();
            self.backlog.pop_front();
        }
    }
}

impl Output {
    /// After `WouldBlock`, call it again with the same line.
    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        let (file, is_pipe, written) = match self {
            Self::Regular(file) => return file.append(line),
            Self::Stream { file, is_pipe, written } => (&**file, *is_pipe, written),
        };
        // A pipe takes a short line whole or not at all. A longer one waits for an empty pipe.
        let is_long = is_pipe && *written == 0 && line.len() > libc::PIPE_BUF;
        if is_long && rustix::io::ioctl_fionread(file)? > 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        while *written < line.len() {
            match { file }.write(&line[*written..]) {
                Ok(0) => return Err(io::ErrorKind::WouldBlock.into()),
                Ok(count) => *written += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
                Err(error) => {
                    *written = 0;
                    return Err(error);
                }
            }
        }
        *written = 0;
        Ok(())
    }
}

/// Waits up to `timeout` for room in `file`.
pub(super) fn is_writable(file: &impl std::os::fd::AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    poll(&mut [PollFd::new(file, PollFlags::OUT)], Some(&timeout)).is_ok_and(|ready| ready > 0)
}

/// A run chooses much of an event's text, so through a link to `~/.bashrc` it could run commands.
fn open(path: &Path) -> Result<File, ReportError> {
    let is_stream = ["/dev/stdout", "/dev/stderr"].iter().any(|name| path == Path::new(name))
        || ["/dev/fd", "/proc/self/fd"].iter().any(|name| path.parent() == Some(Path::new(name)));
    // Opening a stream by name gives a new description, so the command's own still blocks.
    let flags = libc::O_NONBLOCK | if is_stream { 0 } else { libc::O_NOFOLLOW };
    let start = Instant::now();
    loop {
        let error = match File::options().append(true).create(true).custom_flags(flags).open(path) {
            Ok(file) => return Ok(file),
            Err(_) if !is_stream && path.is_symlink() => {
                return Err(ReportError::Symlink(path.into()));
            }
            Err(error) => error,
        };
        let is_fifo = path.metadata().is_ok_and(|status| status.file_type().is_fifo());
        if !is_fifo || error.raw_os_error() != Some(libc::ENXIO) {
            return Err(ReportError::Open(path.into(), error));
        }
        if start.elapsed() >= OPEN_TIMEOUT {
            return Err(ReportError::NoReader(path.into()));
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_reader_that_comes_back_gets_the_refusals_and_a_count_of_the_rest() {
        let (reader, writer) = io::pipe().unwrap();
        let file = EventsFile::open(format!("/dev/fd/{}", writer.as_raw_fd()).as_ref()).unwrap();
        let context = Context { run: "a".parse().ok(), ..Context::default() };
        let change = Event::new(kind::CHANGED, &context).with("path", "x".repeat(100_000));
        (0..200).for_each(|_| file.add(&change));
        file.add(&Event::new(kind::DENIED, &context));
        assert!(file.has_stalled());

        let mut seen = Tally::default();
        for line in BufReader::new(reader).lines() {
            let event: Event = serde_json::from_str(&line.unwrap()).unwrap();
            seen += event.tally();
            if event.kind() == kind::EVENTS_LOST {
                assert_eq!(
                    (event.text("cause"), event.scope()),
                    (Some("slow_reader"), change.scope())
                );
                assert_eq!(event.tally().refusals, 0);
                assert!(file.to_string().contains(&format!("lacks {} ", event.tally().changes)));
                break;
            }
        }
        assert_eq!(seen, Tally { refusals: 1, changes: 200, others: 0 });
    }
}
