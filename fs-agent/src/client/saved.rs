//! Events that the daemon could not take. They wait in the user's state folder for a later run.
//!
//! Each file holds one report, so that it is delivered whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::IgnoredAny;

use super::ClientError;
use super::enclosing::is_in_daemons_cgroup;
use super::link::Link;
use crate::confinement::state_folder;
use crate::events::{Context, Event, Label, Tally, kind};
use crate::launch::describe;
use crate::protocol::{self, Code, Failure, Reported, Request};

/// Past half of this, changes are only counted, so that they cannot crowd out refusals.
const FILES_MAX: usize = 1024;
/// How long delivering may hold up a launch. The rest waits for the next one.
const DELIVERY_TIME: Duration = Duration::from_millis(750);
const EXTENSION: &str = "json";

fn folder() -> Option<PathBuf> {
    Some(state_folder()?.join("undelivered-v1"))
}

/// Saves one report's `events`, which belong to the run with `context`.
pub(super) fn save(events: &[Event], context: &Context) -> io::Result<()> {
    let folder = folder().ok_or_else(|| io::Error::other("there is no home folder"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let (files, mut events) = (fs::read_dir(&folder)?.count(), events.to_vec());
    if files >= FILES_MAX {
        return Err(io::Error::other(format!("{} is full", folder.display())));
    }
    if files >= FILES_MAX / 2 {
        let mut lost = Tally::default();
        events.extract_if(.., |it| it.kind() == kind::CHANGED).for_each(|it| lost += it.tally());
        events.extend((lost.total() > 0).then(|| Event::lost(context, lost, "daemon_unreachable")));
    }
    let time = jiff::Timestamp::now().as_microsecond();
    let draft = folder.join(format!("{time}-{}", Label::random()));
    let write = || {
        let mut file = File::create_new(&draft)?;
        file.write_all(&serde_json::to_vec(&Reported { events })?)?;
        fs::rename(&draft, draft.with_extension(EXTENSION))
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Gives the daemon the events that earlier runs of this user saved, oldest first.
pub fn deliver_saved() {
    // The folder is closed to a run, which would be refused.
    let Some(folder) = folder().filter(|it| it.exists() && !is_in_daemons_cgroup()) else { return };
    let Ok(mut link) = Link::connect(&protocol::events_socket(&protocol::socket())) else { return };
    let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|it| it == EXTENSION));
    files.sort();
    let start = Instant::now();
    for file in files.iter().take_while(|_| start.elapsed() < DELIVERY_TIME) {
        match deliver(&mut link, file) {
            Ok(()) => {}
            Err(
                error @ (ClientError::Garbled(_)
                | ClientError::Refused(Failure { code: Code::Invalid, .. })),
            ) => {
                let aside = file.with_extension("damaged");
                let cause = std::error::Error::source(&error).map_or(describe(&error), describe);
                eprintln!("fs-agent: the events in {} are damaged: {cause}", aside.display());
                _ = fs::rename(file, aside);
            }
            Err(_) => return,
        }
    }
    _ = fs::remove_dir(folder);
}

fn deliver(link: &mut Link, path: &Path) -> Result<(), ClientError> {
    // Another launch may be delivering it, or may have just done so.
    let Ok(file) = File::open(path) else { return Ok(()) };
    if file.try_lock().is_ok() && path.exists() {
        let report = Request::Report(serde_json::from_slice(&fs::read(path)?)?);
        link.ask::<IgnoredAny>(&report, DELIVERY_TIME)?;
        fs::remove_file(path)?;
    }
    Ok(())
}
