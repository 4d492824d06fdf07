//! `fs-agent events`: prints the daemon's log.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};

use crate::events::{Filter, LOG_PATH, Label, LogError, LogReader};
use crate::launch::describe;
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
    let mut reader = LogReader::open(&log, Filter { run, since }).map_err(with_remedy)?;
    let (mut stdout, mut is_failing) = (io::stdout().lock(), false);
    loop {
        let replaced = if follow { reader.follow_replacement() } else { Ok(()) };
        let page =
            replaced.and_then(|()| if json { reader.next_lines() } else { in_words(&mut reader) });
        let was_failing = std::mem::replace(&mut is_failing, page.is_err());
        let page = match page.map_err(with_remedy) {
            Err(error) if !follow => return Err(error),
            Err(error) if !was_failing => {
                eprintln!("fs-agent: {error:#}");
                Vec::new()
            }
            page => page.unwrap_or_default(),
        };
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
    let damaged = reader.damaged_lines();
    anyhow::ensure!(
        damaged == 0,
        "{damaged} damaged lines of the log were left out; check the disk"
    );
    Ok(())
}

fn with_remedy(error: LogError) -> anyhow::Error {
    if error.is_damage() {
        anyhow::anyhow!("{}; restart the daemon, which saves what can be read", describe(&error))
    } else {
        error.into()
    }
}

fn in_words(reader: &mut LogReader) -> Result<Vec<u8>, LogError> {
    let mut page = Vec::new();
    reader.next_events(|event| {
        let run = event.scope().run.as_ref().map_or("-", Label::as_str);
        // A Vec takes everything.
        _ = writeln!(page, "{:.3} {} {}", event.occurred_at(), quoted(run), event.summary());
    })?;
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
