//! `fs-agent run --image`: the command runs in a Docker container that is removed afterwards.
//!
//! The container's first program is this one. It confines itself there as it would on the host, and
//! only then starts the command. Its events come back through a FIFO.

mod docker;
mod launcher;
mod stage;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};

pub(super) use self::docker::Image;
use self::docker::{Docker, JOB, SOCKET, WORKSPACE};
use self::stage::{EVENTS, Stage, TERMS};
use super::policy_args::{PolicyArgs, Purpose, WORKSPACE_POLICY};
use crate::backend::landlock::Forwarding;
use crate::client::{self, Forwarder};
use crate::confinement::{Terms, User};
use crate::events::{Context, Event, Report};
use crate::layout::Layout;
use crate::policy::Policy;
use crate::protocol;

/// What the launcher in the container is told.
#[derive(Serialize, Deserialize)]
struct Job {
    #[serde(serialize_with = "Policy::serialize_sourced")]
    policy: Policy,
    /// Files that govern or record the run, from the workspace root.
    guarded: Vec<PathBuf>,
}

/// A command, and the container that it is to run in.
pub(super) struct Contained<'a> {
    pub image: &'a Image,
    pub policy: PolicyArgs,
    pub events: Option<&'a Path>,
    /// Whether the daemon confines it.
    pub uses_bpf: bool,
    /// The rest of the command line for the launcher in the container.
    pub words: Vec<OsString>,
}

impl Contained<'_> {
    pub(super) fn run(self, context: &Context) -> Result<ExitStatus> {
        let user = User::current();
        // Host grants mean nothing in a container, so they need no approval.
        let (loaded, layout) = self.policy.open(Purpose::Launch, &user)?;
        let workspace = layout.workspace();
        let mut report = Report::new(self.events)?;
        let files = self.policy.policies.iter().map(PathBuf::as_path).chain(self.events);
        let own = [user.state_folder(), user.baseline_file()];
        let files = files.chain(own.iter().flatten().map(PathBuf::as_path));
        let mut guarded: Vec<_> = files.flat_map(|file| names_within(workspace, file)).collect();
        guarded.extend((!loaded.is_kept).then(|| WORKSPACE_POLICY.into()));
        let job = Job { policy: loaded.policy, guarded };

        let stage = Stage::new(workspace, &serde_json::to_vec(&job)?)?;
        let (events, open_end) = stage.events()?;
        let mut docker = Docker::new(&stage, workspace)?;
        if self.uses_bpf {
            docker.mount(&protocol::socket(), SOCKET, true)?;
        }
        let mut words = launcher::lend(&mut docker)?;
        words.extend(["run", "--contained", &format!("--events={JOB}/{EVENTS}")].map(Into::into));
        words.extend(self.words);
        let running = docker.launch(self.image, words).spawn()?;

        // With BPF-LSM the events came from the daemon.
        let mut forwarder = Forwarder::find(context).filter(|_| !self.uses_bpf);
        let status = std::thread::scope(|scope| {
            let work = || relay(events, context, &mut report, forwarder.as_mut(), self.uses_bpf);
            std::thread::Builder::new()
                .spawn_scoped(scope, work)
                .context("cannot start a thread")?;
            let status = running.wait();
            // Once the container is gone too, the FIFO has no writer.
            drop((stage, open_end));
            anyhow::Ok(status?)
        });
        forwarder.as_mut().map(Forwarder::close);
        report.finish();
        status
    }
}

/// Passes the container's events on, as many at a time as have arrived.
fn relay(
    fifo: File,
    context: &Context,
    report: &mut Report,
    mut forwarder: Option<&mut Forwarder>,
    is_attributed: bool,
) {
    let (mut fifo, mut line, mut batch) = (BufReader::new(fifo), Vec::new(), Vec::new());
    while fifo.read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
        // Only a launcher that is killed leaves a broken line.
        if let Ok(event) = serde_json::from_slice::<Event>(&line) {
            let event = if is_attributed { event } else { event.attributed_to(context) };
            report.add(&event);
            batch.push(event);
        }
        line.clear();
        if fifo.buffer().is_empty() {
            if let Some(forwarder) = &mut forwarder {
                forwarder.forward(Forwarding::Events(&batch));
            }
            batch.clear();
        }
    }
}

/// The names that `file` has inside `workspace`: its own, and that of what it links to.
fn names_within(workspace: &Path, file: &Path) -> Vec<PathBuf> {
    let own = || {
        let file = std::path::absolute(file).ok()?;
        Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?))
    };
    let names = own().into_iter().chain(file.canonicalize());
    names.filter_map(|name| Some(name.strip_prefix(workspace).ok()?.into())).collect()
}

/// Whether the daemon is to enforce, with BPF-LSM.
pub(super) fn has_bpf() -> bool {
    client::is_bpf_required() || client::offers_bpf()
}

/// In the container, the terms of the run and its workspace.
pub(super) fn terms() -> Result<(Terms, Layout)> {
    let path = Path::new(JOB).join(TERMS);
    let job = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let Job { policy, guarded } = serde_json::from_slice(&job)?;
    let layout = Layout::here(WORKSPACE.as_ref())?;
    let mut terms = Terms::for_container(policy, &layout, File::open("/")?.as_fd())?;
    for file in guarded {
        terms.guard_file(&layout.workspace().join(file), &layout)?;
    }
    // The command must not make up events.
    let fifo = layout.locate(format!("{JOB}/{EVENTS}").as_bytes());
    terms.guard(&fifo.context("the container has no place for events")?);
    Ok((terms, layout))
}
