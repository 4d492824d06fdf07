//! The event pipeline, from `submit` to the log, the Journal, journald and `fs-agent events`.

mod command;
mod damage;
mod delivery;
mod faults;
mod fuzz;
mod journald;
mod log;
mod migration;
mod shares;
mod sums;

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use fs_agent::events::{Batch, Config, Context, Event, Filter, LogReader, Pipeline, kind};

fn config(folder: &Path) -> Config {
    Config { log: folder.join("events.db"), journald: None, ..Config::default() }
}

fn sending_to(url: &str, folder: &Path) -> Config {
    let journal = serde_json::from_value(serde_json::json!({"url": url})).unwrap();
    Config { journal: Some(journal), ..config(folder) }
}

fn as_json(events: &[Event]) -> Vec<serde_json::Value> {
    events.iter().map(|event| serde_json::json!(event)).collect()
}

/// Runs `script` on the log, as an operator could.
fn run_sql(config: &Config, script: &str) {
    let program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    let mut python = std::process::Command::new("/usr/bin/python3");
    assert!(python.args(["-c", program]).arg(&config.log).arg(script).status().unwrap().success());
}

fn small(config: Config) -> Config {
    Config { log_megabytes: 1.try_into().unwrap(), ..config }
}

fn start(config: &Config) -> Pipeline {
    Pipeline::start(config.clone()).unwrap().0
}

fn context(run: &str) -> Context {
    Context { project: "shop".parse().ok(), run: run.parse().ok(), ..Context::default() }
}

fn refusal(run: &str, path: &str) -> Event {
    Event::new(kind::DENIED, &context(run))
        .with("operation", "read")
        .with("path", path)
        .with("count", 1)
}

fn change(run: &str, operation: &str, path: &str) -> Event {
    Event::new(kind::CHANGED, &context(run))
        .with("operation", operation)
        .with("path", path)
        .with("count", 1)
}

fn refusals(run: &str, count: usize) -> Vec<Event> {
    (0..count).map(|number| refusal(run, &format!("secrets/{number}"))).collect()
}

/// Submits a batch and waits to hear whether it is on disk.
fn store(pipeline: &Pipeline, batch: impl Into<Batch>) -> bool {
    let (sender, receiver) = mpsc::channel();
    let done = Box::new(move |is_durable| sender.send(is_durable).unwrap());
    pipeline.submit(Batch { done: Some(done), ..batch.into() });
    receiver.recv().unwrap()
}

/// The file whose name is the log's and then `suffix`.
fn beside(config: &Config, suffix: &str) -> PathBuf {
    config.log.with_file_name(format!("events.db{suffix}"))
}

/// Cuts a file to `length` bytes from another process, as closing it here would drop SQLite's locks.
fn truncate(file: &Path, length: u64) {
    fs_tests::sh("/".as_ref(), &format!("truncate -s {length} '{}'", file.display()));
}

fn logged(config: &Config) -> Vec<Event> {
    let mut reader = LogReader::open(&config.log, Filter::default()).unwrap();
    let pages = std::iter::repeat_with(|| reader.next_events(|event| event).unwrap());
    pages.take_while(|page| !page.is_empty()).flatten().collect()
}

/// The refusals that `events` record, and those that they report as lost.
fn recorded_and_lost(events: &[Event]) -> (u64, u64) {
    let sum = |kind| events.iter().filter(|e| e.kind() == kind).map(|e| e.tally().refusals).sum();
    (sum(kind::DENIED), sum(kind::EVENTS_LOST))
}

fn metric(pipeline: &Pipeline, name: &str) -> u64 {
    let (text, start) = (pipeline.metrics(), format!("fs_agent_{name} "));
    text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
}
