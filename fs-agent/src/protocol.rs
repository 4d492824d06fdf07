//! What clients and the daemon say to each other: one JSON object per line, each way.

#![forbid(unsafe_code)]

mod gateway;

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::gateway::{Batch, CHECKS_MAX, Checked, Described, Listed, Listing, Open, Opened};
use crate::cgroup::CgroupName;
use crate::confinement::Terms;
use crate::events::{Context, Event, Label};
use crate::observation::Backend;
use crate::policy::Policy;
pub use crate::text::Bytes;

/// Every request names it.
pub const VERSION: u32 = 1;
/// The longest request, in bytes.
pub const REQUEST_MAX: usize = 16 << 20;

/// The daemon's settings. They are read if the file exists and no other is named.
pub const CONFIG_PATH: &str = "/etc/fs-agent/daemon.toml";

/// A file beside `socket` that exists if the daemon last started with `require_bpf`.
pub fn bpf_marker(socket: &Path) -> PathBuf {
    socket.with_file_name("require-bpf")
}

/// The daemon's socket: `$FS_AGENT_SOCKET`, or the usual place.
pub fn socket() -> PathBuf {
    let named = std::env::var_os("FS_AGENT_SOCKET").filter(|path| !path.is_empty());
    named.map_or_else(|| "/run/fs-agent/agent.sock".into(), PathBuf::from)
}

/// The socket that takes only [`Request::Report`], and so may be mounted into a sandbox. It has a
/// folder of its own beside `socket`, since a mounted socket would not survive a restart.
pub fn events_socket(socket: &Path) -> PathBuf {
    socket.with_file_name("events/events.sock")
}

/// A new name for a run that the user `uid` starts. No registered run may have such a name.
#[expect(clippy::missing_panics_doc, reason = "digits and dashes are a valid label")]
pub fn local_run(uid: u32) -> Label {
    let name = format!("{}{}", local_prefix(Some(uid)), &Label::random().as_str()[..16]);
    name.parse().expect("a short line of text")
}

/// How the names of local runs begin: those of one user, or of any.
pub(crate) fn local_prefix(uid: Option<u32>) -> String {
    uid.map_or_else(|| "local-".into(), |uid| format!("local-{uid}-"))
}

/// A request, without its `version`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", content = "params", rename_all = "snake_case")]
pub enum Request {
    /// Asks what enforces. Gives a [`Status`].
    Status,
    /// Puts a cgroup under a run's policy. Gives a [`Registered`].
    Register(Box<Register>),
    /// Puts the calling process under a policy. Gives a [`Registered`], then the run's events.
    Confine(Box<Confine>),
    /// After `Confine`: answered once all events so far have been sent.
    Flush,
    /// Narrows a run and its descendants. Gives a [`Tightened`].
    Tighten(Box<Tighten>),
    /// Refuses everything to a run and its descendants, and kills them.
    Revoke(Named),
    /// Forgets a run.
    Release(Named),
    /// Gives the [`RunSummary`] of each run that the caller may know about.
    Runs,
    /// Hands over the events of a Landlock launcher.
    Report(Reported),
    /// Gives a [`Described`] for each run around the caller, outermost first.
    Describe,
    /// Tells whether the run around the caller may read git's copies of denied files.
    GitHistory,
    /// Judges operations in a run's workspace. Gives a [`Checked`].
    Check(Batch),
    /// Lists what a run may read in a folder. Gives a [`Listed`].
    List(Listing),
    /// Opens a file as a run may. Gives an [`Opened`], and with it the descriptor.
    Open(Open),
}

/// The parameters of [`Request::Register`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Register {
    /// What to govern.
    pub target: Target,
    /// The workspace as the target's processes see it, or as the host does if there are none yet.
    /// `/workspace` by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<Bytes>,
    /// The run's snapshot, or the layers that a child adds to its parent's.
    #[serde(serialize_with = "Policy::serialize_sourced")]
    pub policy: Policy,
    /// The version that the client has for `policy`. Another is an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy_version: Option<String>,
    /// It must name the run.
    pub context: Context,
    /// The run whose actor and policy this one inherits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Label>,
    /// Go on although git holds copies of denied files.
    #[serde(default)]
    pub allow_git_history: bool,
}

/// What a registration governs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A cgroup that exists.
    Cgroup(CgroupName),
    /// The cgroup of a process, by its number on the host.
    Pid(u32),
    /// A running Docker container, by name or id.
    Container(String),
    /// A new cgroup, to give to `docker run --cgroup-parent`.
    CgroupParent,
}

/// The parameters of [`Request::Confine`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Confine {
    /// An absolute path with no links in it.
    pub workspace: Bytes,
    /// Worked out by the caller, with its own rights.
    pub terms: Terms,
    /// The run's name must come from [`local_run`]. Only a controller may say more than the task.
    pub context: Context,
    /// Send allowed changes too, not only refusals.
    pub changes: bool,
}

/// The parameters of [`Request::Tighten`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tighten {
    /// The run.
    pub run: Label,
    /// Its project, needed if several have a run of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<Label>,
    /// The layers to add.
    #[serde(serialize_with = "Policy::serialize_sourced")]
    pub policy: Policy,
}

/// Parameters that only name a run.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    /// The run.
    pub run: Label,
    /// Its project, needed if several have a run of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<Label>,
}

/// The parameters of [`Request::Report`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reported {
    /// The daemon decides whose they are.
    pub events: Vec<Event>,
}

/// One line from the daemon.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    /// The answer to the oldest open request.
    Ok(T),
    /// Its failure. Nothing has changed.
    Error(Failure),
    /// An event of the run that this connection confined.
    Event(Box<Event>),
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// For programs.
    pub code: Code,
    /// For people.
    pub message: String,
}

/// The kinds of [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// Malformed, of another version, or with a bad policy or workspace.
    Invalid,
    /// The caller may not ask this.
    Forbidden,
    /// There is no such run, cgroup, process or container.
    NotFound,
    /// It contradicts an earlier registration.
    Conflict,
    /// The run could get round the policy, through git's history or Docker's socket.
    Unsafe,
    /// This host's backend cannot do it.
    Unsupported,
    /// A limit is reached.
    Limit,
    /// The daemon, the kernel or Docker failed.
    Internal,
}

impl Code {
    /// A failure of this kind, with `error` and its causes as the message.
    pub fn because(self, error: impl std::error::Error) -> Failure {
        self.saying(crate::launch::describe(&error))
    }

    /// A failure of this kind.
    pub fn saying(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into() }
    }
}

/// The answer to [`Request::Status`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// `bpf`, or `landlock` where every command needs the launcher.
    pub backend: Backend,
    /// Why it is not `bpf`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The daemon's version.
    pub version: String,
    /// Its metrics, in Prometheus's text format.
    pub metrics: String,
}

/// The answer to [`Request::Register`] and [`Request::Confine`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registered {
    /// The run.
    pub run: Label,
    /// With `bpf` the policy is in force now. With `landlock` only the launcher enforces it.
    pub backend: Backend,
    /// The version of the policy in force, with a parent's layers and any tightening.
    pub policy_version: String,
    /// That policy, for the launcher.
    pub policy: serde_json::Value,
    /// The cgroup.
    pub cgroup: CgroupName,
    /// For [`Target::CgroupParent`], the value of `--cgroup-parent`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup_parent: Option<String>,
    /// Says so if the run's parent is not registered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// The answer to [`Request::Tighten`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tightened {
    /// The new version.
    pub policy_version: String,
    /// What tightening does not reach.
    pub note: String,
}

/// What has happened to a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Under the policy that it was registered with.
    Active,
    /// Under a narrower one.
    Tightened,
    /// Refused everything.
    Revoked,
    /// The registry was damaged, and no longer has its policy. Only in a [`RunSummary`].
    Lost,
}

/// One run in the answer to [`Request::Runs`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSummary {
    /// Its name, actor, project and task.
    pub context: Context,
    /// The run that started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Label>,
    /// What has happened to it.
    pub state: Standing,
    /// What enforces.
    pub backend: Backend,
    /// The version of the policy in force.
    pub policy_version: String,
    /// When it was registered.
    pub since: Timestamp,
    /// Its cgroups.
    pub cgroups: Vec<CgroupName>,
}
