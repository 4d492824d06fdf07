//! What the daemon knows about a run. The registry stores these types as JSON.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::blobs::Blob;
use super::view::View;
use super::volumes::Volume;
use crate::backend::bpf::Serial;
use crate::cgroup::CgroupName;
use crate::events::{Context, Event, Label};
use crate::layout::{Layout, Place};
use crate::protocol::{Bytes, Code, Failure, Standing};

/// A run's name is unique only within its project.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId {
    pub name: Label,
    pub project: Option<Label>,
}

impl RunId {
    /// The id of the run `name` in `project`, or else in the only one of the projects that have it.
    /// A run with no project has no other way to be named, so it comes first.
    pub fn choose<'a>(
        name: &Label,
        project: Option<&'a Label>,
        known: impl Iterator<Item = Option<&'a Label>>,
    ) -> Result<Self, Failure> {
        let known: std::collections::BTreeSet<_> = known.collect();
        if project.is_none() && known.len() > 1 && !known.contains(&None) {
            return Err(Code::Conflict
                .saying(format!("several projects have a run {name}; name the project too")));
        }
        let project = project.or(known.first().copied().flatten());
        Ok(Self { name: name.clone(), project: project.cloned() })
    }

    /// The key of its row. No label holds a newline.
    pub fn key(&self) -> String {
        let project = self.project.as_ref().map(|project| format!("\n{project}"));
        format!("{}{}", self.name, project.unwrap_or_default())
    }

    /// The reverse, with a new name if `key` is damaged.
    pub fn from_key(key: &str) -> Self {
        let (name, project) = key.split_once('\n').unwrap_or((key, ""));
        Self {
            name: name.parse().unwrap_or_else(|_| Label::random()),
            project: project.parse().ok(),
        }
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Its parent event is the one that the client named, or else that of the registration.
    pub context: Context,
    /// Outermost first. They are of the same project, and need not be registered.
    pub ancestors: Vec<Label>,
    /// The user who confined their own process, if that is how it began.
    pub owner: Option<u32>,
    /// The version of the policy that it was registered with, which must never change. Empty if
    /// it has not been registered itself.
    pub snapshot: String,
    /// The policy in force, with its parent's layers and any tightening.
    pub policy: Blob,
    pub version: String,
    pub standing: Standing,
    pub since: Timestamp,
    pub members: Vec<Member>,
    /// It was first registered with `allow_git_history`.
    #[serde(default)]
    pub allows_git_history: bool,
    /// Its blobs are empty, since the registry was damaged.
    #[serde(default)]
    pub is_lost: bool,
    /// A tightening is stored that the kernel may not have yet.
    #[serde(default)]
    pub is_narrowing: bool,
    /// Grows with each change, so that a row that is older than its backup shows.
    #[serde(default)]
    pub revision: u64,
    /// Names the boot and the kernel's maps that its cgroup ids and serials belong to. In format 1
    /// the registry had one for all runs.
    #[serde(default)]
    pub epoch: Option<Arc<str>>,
}

/// One cgroup of a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub cgroup: CgroupName,
    pub kind: Kind,
    /// The id that the cgroup had when its workspace was looked at. `None` if there was none.
    pub id: Option<u64>,
    /// Its scope in the kernel. `None` without BPF-LSM.
    pub serial: Option<Serial>,
    /// The process that was looked through.
    pub viewer: u32,
    pub workspace: Bytes,
    /// The number of the workspace's root.
    pub inode: u64,
    pub mount_table: Blob,
    pub terms: Blob,
    /// The anchors that its records refer to. Relative paths are in the workspace.
    pub anchors: Vec<Bytes>,
}

/// How a cgroup came to be governed, which decides when that ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Made for a process that confined itself. Removed once it is empty.
    Own,
    /// Somebody else's. Forgotten once it is gone.
    Cgroup,
    /// A container's. Governed through restarts until Docker has removed the container.
    Container {
        id: String,
        /// The workspace in the container, and on the host.
        inside: Bytes,
        outside: Bytes,
        /// The one that holds the workspace, and then those inside that one.
        volumes: Vec<Volume>,
    },
    /// Handed out as a parent for containers. Governed until the run is released.
    Parent {
        /// The value for `--cgroup-parent`.
        flag: String,
        workspace: Bytes,
    },
}

impl Kind {
    /// The workspace on the host, for a kind that is governed whenever its cgroup exists.
    pub fn lasting_workspace(&self) -> Option<&Bytes> {
        match self {
            Self::Own | Self::Cgroup => None,
            Self::Container { outside: workspace, .. } | Self::Parent { workspace, .. } => {
                Some(workspace)
            }
        }
    }
}

impl Run {
    /// A run with no cgroup and no rules.
    pub fn empty(id: &RunId) -> Self {
        let (run, project) = (Some(id.name.clone()), id.project.clone());
        Self::new(Context { project, run, ..Context::default() })
    }

    /// The same, for the run that `context` names.
    pub fn new(context: Context) -> Self {
        Self {
            context,
            ancestors: Vec::new(),
            owner: None,
            snapshot: String::new(),
            policy: Blob::new(b"{}"),
            version: String::new(),
            standing: Standing::Active,
            since: Timestamp::now(),
            members: Vec::new(),
            allows_git_history: false,
            is_lost: false,
            is_narrowing: false,
            revision: 0,
            epoch: None,
        }
    }

    /// What this run shows of its ancestor `id`, which has no record.
    pub fn unregistered_ancestor(&self, id: &RunId) -> Self {
        let above = self.ancestors.iter().take_while(|name| **name != id.name);
        let (run, task, parent_event) = (Some(id.name.clone()), None, None);
        Self {
            context: Context { run, task, parent_event, ..self.context.clone() },
            ancestors: above.cloned().collect(),
            since: self.since,
            ..Self::empty(id)
        }
    }

    pub fn parse(text: &str) -> Option<(RunId, Self)> {
        let run: Self = serde_json::from_str(text).ok()?;
        Some((RunId { name: run.context.run.clone()?, project: run.context.project.clone() }, run))
    }

    /// A launcher's run ends with its processes, so it needs none.
    pub fn needs_backup(&self) -> bool {
        self.owner.is_none()
    }

    /// Whether it matters after a reboot.
    pub fn is_lasting(&self) -> bool {
        self.needs_backup() && self.standing != Standing::Active
            || self.members.iter().any(|member| member.kind.lasting_workspace().is_some())
    }

    pub fn event(&self, kind: &'static str) -> Event {
        Event::new(kind, &self.context).with("policy_version", &*self.version)
    }

    pub fn blobs(&mut self) -> impl Iterator<Item = &mut Blob> {
        let members =
            self.members.iter_mut().flat_map(|member| [&mut member.mount_table, &mut member.terms]);
        members.chain([&mut self.policy])
    }
}

impl Member {
    pub fn new(
        cgroup: CgroupName,
        kind: Kind,
        id: Option<u64>,
        viewer: u32,
        view: &View,
        terms: Blob,
    ) -> Self {
        let (workspace, mount_table) =
            (view.layout.workspace().into(), Blob::new(&view.mount_table));
        Self {
            cgroup,
            kind,
            id,
            serial: None,
            viewer,
            workspace,
            inode: view.inode,
            mount_table,
            terms,
            anchors: Vec::new(),
        }
    }

    pub fn layout(&self) -> Result<Layout, Failure> {
        Layout::new(self.workspace.0.clone(), self.mount_table.bytes())
            .map_err(|error| Code::Internal.because(error))
    }

    pub fn places(&self) -> Vec<Place> {
        let place = |Bytes(path): &Bytes| if path.starts_with(b"/") { Place::Host } else { Place::Workspace }(path.clone());
        self.anchors.iter().map(place).collect()
    }

    pub fn set_places(&mut self, places: Vec<Place>) {
        let path = |(Place::Host(path) | Place::Workspace(path))| Bytes(path);
        self.anchors = places.into_iter().map(path).collect();
    }
}
