//! What the daemon knows about a run. The registry stores these types as JSON.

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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Its parent event is the one that the client named, or else that of the registration.
    pub context: Context,
    /// Outermost first. They may have ended.
    pub ancestors: Vec<Label>,
    /// The user who confined their own process, if that is how it began.
    pub owner: Option<u32>,
    /// The version of the policy that it was registered with, which must never change.
    pub snapshot: String,
    /// The policy in force, with its parent's layers and any tightening.
    pub policy: Blob,
    pub version: String,
    pub standing: Standing,
    pub since: Timestamp,
    pub members: Vec<Member>,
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
