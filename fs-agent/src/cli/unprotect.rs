//! `run --unprotect`: lifts the policy's `protect` rules for one command, and records that.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::policy_args::{PolicyArgs, Purpose};
use crate::client::enclosing;
use crate::confinement::{Survey, Terms, state_folder};
use crate::events::{Context, Event, Label, LineFile, kind};
use crate::layout::Layout;
use crate::policy::Policy;

/// In the user's state folder, which no run can write.
const RECORD: &str = "unprotected.jsonl";

/// As [`PolicyArgs::load`], without the `protect` rules. The guards on policy files are not rules
/// of the policy, so they stay.
pub(super) fn load(options: &PolicyArgs) -> Result<(Terms, Layout)> {
    ensure!(enclosing()?.is_empty(), "--unprotect cannot be used inside a run; ask the user");
    options.load_for(Purpose::Launch, Policy::unprotected, Survey::current)
}

/// The event for this escalation. It is on disk already, as there may be no daemon to log it.
pub(super) fn record(
    reason: &Label,
    program: &OsStr,
    workspace: &Path,
    context: &Context,
) -> Result<Event> {
    let event = Event::new(kind::UNPROTECTED, context)
        .with("reason", reason.as_str())
        .with_name("program", program.as_encoded_bytes())
        .with_name("workspace", workspace.as_os_str().as_encoded_bytes());
    let folder = state_folder().context("--unprotect must be recorded; set HOME")?;
    append(&folder, &event).with_context(|| format!("cannot record --unprotect in {RECORD}"))?;
    Ok(event)
}

fn append(folder: &Path, event: &Event) -> io::Result<()> {
    let mut line = Vec::new();
    event.write_line(&mut line);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file =
        LineFile::new(File::options().append(true).create(true).open(folder.join(RECORD))?);
    file.append(&line)?;
    file.sync()
}
