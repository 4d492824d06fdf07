//! `fs-agent events`: prints the daemon's log.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};

use crate::events::{Filter, LOG_PATH, Label, LogReader};
use crate::text::quoted;

const POLL: Duration = Duration::from_millis(100);

/// Print the daemon's event log, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fs-agent events --run run-9 --since 2h
  fs-agent events --follow --json | jq .data.path")]
pub(super) struct EventsArgs {
    /// Only the events of this run
    #[arg(long, value_name = "ID")]
    run: Option<Label>,
    /// Only events since a while ago (10m, 2h, 7d) or since a time (2026-03-01T08:00:00Z)
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Timestamp>,
    /// Keep printing events as they are stored
    #[arg(long, short)]
    follow: bool,
    /// Print JSON Lines in the Journal's envelope
    #[arg(long)]
    json: bool,
    /// The log's file
    #[arg(long, value_name = "FILE", env = "FS_AGENT_LOG", default_value = LOG_PATH)]
    log: PathBuf,
}

impl EventsArgs {
    pub(super) fn run(self) -> ExitCode {
        if let Err(error) = print(self) {
            eprintln!("fs-agent: {error:#}");
            return ExitCode::from(2);
        }
        ExitCode::SUCCESS
    }
}

fn print(arguments: EventsArgs) -> anyhow::Result<()> {
    let EventsArgs { run, since, follow, json, log } = arguments;
    let mut reader = LogReader::open(&log, Filter { run, since })?;
    let mut stdout = io::stdout().lock();
    loop {
        let page = if json { reader.next_lines()? } else { in_words(&mut reader)? };
        match stdout.write_all(&page) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        match (page.is_empty(), follow) {
            (true, true) => std::thread::sleep(POLL),
            (true, false) => break,
            (false, _) => {}
        }
    }
    Ok(())
}

fn in_words(reader: &mut LogReader) -> anyhow::Result<Vec<u8>> {
    let mut page = Vec::new();
    let written = reader.next_events(|event| {
        let run = event.scope().run.as_ref().map_or("-", Label::as_str);
        writeln!(page, "{:.3} {} {}", event.occurred_at(), quoted(run), event.summary())
    })?;
    written.into_iter().collect::<io::Result<()>>()?;
    Ok(page)
}

fn since(text: &str) -> Result<Timestamp, &'static str> {
    let ago = |span: Span| {
        let duration = span.abs().to_duration(SpanRelativeTo::days_are_24_hours())?;
        Timestamp::now().checked_sub(duration)
    };
    text.parse().or_else(|_| text.parse().and_then(ago)).map_err(|_| {
        "give a duration such as 10m, 2h or 7d, or a time with its zone such as 2026-03-01T08:00:00Z"
    })
}
