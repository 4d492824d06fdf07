//! Temporality's launcher: its arguments, environment, messages and statuses, on our backend.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context as _, ensure};

use crate::backend::landlock::{Outlet, Run};
use crate::confinement::{self, Confinement, Terms};
use crate::events::{Context, Report};
use crate::history;
use crate::launch::{self, Launch};
use crate::layout::Layout;
use crate::policy::Policy;
use crate::protocol;

const NAME: &str = "landlock-launcher";
const POLICY: &str = "TEMPORALITY_FS_POLICY";
const TASK: &str = "FS_AGENT_TASK";
const NO_POLICY: &str = "refusing to run without enforcement";
const NO_ENFORCEMENT: &str = "refusing to run without filesystem enforcement";

/// Acts as that launcher, if the program was started under one of its names.
pub(super) fn main() -> Option<ExitCode> {
    let mut words = env::args_os().peekable();
    let called = words.next()?;
    let called = Path::new(&called).file_name()?;
    if called != NAME && called != "temporality-landlock" {
        return None;
    }
    words.next_if(|word| word == "--");
    Some(run(words).unwrap_or_else(|error| {
        eprintln!("{NAME}: {error:#}");
        launch::FAILED.into()
    }))
}

fn run(mut words: impl Iterator<Item = OsString>) -> anyhow::Result<ExitCode> {
    let program = words.next().context("no command to run")?;
    let launch = Launch::new(NAME, program, words.collect()).with_one_failure_status();
    let policy = policy().context(NO_POLICY)?;
    let status = confine(launch, policy).and_then(|run| Ok(run.brokered()?));
    Ok(launch::pass_on(status.context(NO_ENFORCEMENT)?))
}

fn policy() -> anyhow::Result<Policy> {
    let text = env::var(POLICY).context(POLICY)?;
    ensure!(!text.trim().is_empty(), "{POLICY} is empty");
    Ok(Policy::from_json(&text, POLICY)?)
}

/// Outside the workspace the container's own mounts decide, so `/cache` and `/scratch` work.
fn confine(launch: Launch, policy: Policy) -> anyhow::Result<Run> {
    let workspace = env::var_os("TEMPORALITY_FS_ROOT").filter(|root| !root.is_empty());
    let layout = Layout::here(workspace.as_ref().map_or(Path::new("/workspace"), Path::new))?;
    let root = File::open("/")?;
    let mut terms = Terms::for_container(policy, &layout, root.as_fd())?;
    // The daemon knows a run by its cgroup, so it would serve the command as it does our caller.
    if let Some(socket) = layout.locate(&confinement::resolve(&protocol::socket())?.end) {
        terms.close(&socket, "the daemon would act outside this policy");
    }
    if let Some(task) = env::var_os(TASK).filter(|task| !task.is_empty()) {
        terms.keep_to(
            &task.to_string_lossy().parse().context(TASK)?,
            &layout,
            Some(root.as_fd()),
        )?;
    }
    let launch = launch.with_environment(crate::git::prepare(&mut terms, &layout)?);
    let cache = history::container_cache(&mut terms, &layout);
    let accept = allows_git_history(&layout);
    if !accept {
        history::guard(&mut terms, &layout, None);
    }
    let (mut confinement, context) =
        (Arc::new(Confinement::new(terms, layout)?), Context::default());
    let closed = history::close_in_container(&confinement, cache.as_ref(), accept, &context)?;
    let accepted = closed.apply(NAME, &mut confinement)?;
    confinement.compile_outside()?;
    let outlet = Outlet { report: Report::default(), wants_changes: false, forward: None };
    let mut run = Run { launch, confinement, context, outlet };
    super::task::enter(&mut run)?;
    Ok(super::run::noted(run, accepted.as_slice()))
}

/// Whether the environment says so, or the daemon does for the run that this container belongs to.
fn allows_git_history(layout: &Layout) -> bool {
    let socket = protocol::events_socket(&protocol::socket());
    env::var_os("FS_AGENT_ALLOW_GIT_HISTORY").is_some_and(|value| value == "1")
        || layout.workspace().ancestors().any(|top| top.join(".git").exists())
            && crate::client::ask_briefly(&socket, &protocol::Request::GitHistory).unwrap_or(false)
}
