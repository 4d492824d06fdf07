//! Copies refusals to journald, as structured fields. The log stays the full record.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bstr::ByteSlice;

use crate::events::log::{Account, Chunk, Class, Losses, Owner};
use crate::events::{Event, Label};

/// journald drops all of a service's entries once there are 10,000 in this time.
const WINDOW: Duration = Duration::from_secs(30);
/// So that one run cannot bring that about.
const ENTRIES_PER_RUN_MAX: usize = 500;
/// Nor one user, under many names.
const ENTRIES_PER_ACCOUNT_MAX: usize = 2000;
const BACKLOG_BYTES_MAX: usize = 8 << 20;
/// The keys of an event's data that become fields.
const DATA_FIELDS: [&str; 14] = [
    "operation",
    "path",
    "target",
    "errno",
    "reason",
    "list",
    "rule",
    "layer",
    "program",
    "pid",
    "policy_version",
    "backend",
    "count",
    "execution_identity",
];

pub(super) struct Journald {
    sender: Sender<Vec<u8>>,
    thread: JoinHandle<()>,
    backlog: Arc<AtomicUsize>,
    window_start: Instant,
    entries: HashMap<Owner, usize>,
    entries_by_account: HashMap<Account, usize>,
    left_out: Losses,
}

impl Journald {
    pub(super) fn start(path: PathBuf) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        let (sender, receiver) = mpsc::channel::<Vec<u8>>();
        let backlog = Arc::new(AtomicUsize::new(0));
        let unsent = Arc::clone(&backlog);
        let thread = super::spawn("events-journald", move || {
            for lines in receiver {
                // Many hosts have no journald, and that is no fault.
                let _ = lines
                    .lines()
                    .flat_map(serde_json::from_slice)
                    .try_for_each(|event| socket.send_to(&entry(&event), &path).map(drop));
                unsent.fetch_sub(lines.len(), Relaxed);
            }
        })?;
        let (entries, entries_by_account, left_out) = Default::default();
        Ok(Self {
            sender,
            thread,
            backlog,
            window_start: Instant::now(),
            entries,
            entries_by_account,
            left_out,
        })
    }

    /// Passes on the refusals among `chunks`, without waiting. Call it now and then with none.
    pub(super) fn offer(&mut self, chunks: Vec<Chunk>) {
        if self.window_start.elapsed() >= WINDOW {
            self.end_window();
        }
        for chunk in chunks {
            if !matches!(chunk.class, Class::Refusals | Class::Losses) {
                continue;
            }
            let owner = Owner::of(&chunk.scope);
            let of_account = self.entries_by_account.entry(owner.account()).or_default();
            if *of_account < ENTRIES_PER_ACCOUNT_MAX
                && self.entries.get(&owner).is_none_or(|&entries| entries < ENTRIES_PER_RUN_MAX)
                && self.backlog.load(Relaxed) < BACKLOG_BYTES_MAX
            {
                *of_account += chunk.count;
                *self.entries.entry(owner).or_default() += chunk.count;
                self.send(chunk.lines);
            } else {
                self.left_out.add(chunk.scope, "not_copied_to_journald", chunk.tally);
            }
        }
    }

    /// Sends what is left, and gives journald a moment to take it.
    pub(super) fn finish(mut self) {
        self.end_window();
        drop(self.sender);
        let start = Instant::now();
        while !self.thread.is_finished() && start.elapsed() < Duration::from_secs(2) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn end_window(&mut self) {
        (self.window_start, self.entries) = (Instant::now(), HashMap::new());
        self.entries_by_account = HashMap::new();
        for chunk in Chunk::pack(std::mem::take(&mut self.left_out).events()) {
            self.send(chunk.lines);
        }
    }

    fn send(&self, lines: Vec<u8>) {
        self.backlog.fetch_add(lines.len(), Relaxed);
        // The thread ends only once the sender is dropped.
        let _ = self.sender.send(lines);
    }
}

/// One datagram. Every value goes with its length, so a newline in a name cannot start a field.
fn entry(event: &Event) -> Vec<u8> {
    let mut entry = Vec::new();
    let mut field = |key: &str, value: &[u8]| {
        let length = (value.len() as u64).to_le_bytes();
        entry.extend([key.as_bytes(), b"\n", &length, value, b"\n"].concat());
    };
    field("MESSAGE", event.summary().to_string().as_bytes());
    field("PRIORITY", b"4");
    field("SYSLOG_IDENTIFIER", b"fs-agent");
    let scope = event.scope();
    let labels = [
        ("type", Some(event.kind())),
        ("event_id", Some(event.id().as_str())),
        ("project", scope.project.as_ref().map(Label::as_str)),
        ("run", scope.run.as_ref().map(Label::as_str)),
        ("task", scope.task.as_ref().map(Label::as_str)),
        ("actor", scope.actor.as_ref().map(|actor| actor.id.as_str())),
    ];
    let labels = labels.map(|(key, text)| (key, text.map(|text| text.as_bytes().into())));
    let data = DATA_FIELDS.map(|key| {
        let number = || event.data().get(key).map(|value| value.to_string().into_bytes().into());
        (key, event.name(key).or_else(number))
    });
    for (key, value) in labels.into_iter().chain(data) {
        if let Some(value) = value {
            field(&format!("FS_AGENT_{}", key.to_ascii_uppercase()), &value);
        }
    }
    entry
}
