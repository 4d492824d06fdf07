//! Runs whose policy the registry has lost. They can be listed, revoked and released.
//!
//! What is running stays under the rules that the kernel has. Their containers do not start again.

use std::collections::HashSet;

use super::blobs::Blob;
use super::docker::container_of;
use super::run::{Kind, Member, Run, RunId};
use super::service::{Service, State};
use super::view::HOST;
use crate::cgroup::CgroupName;
use crate::events::Label;
use crate::protocol::{Bytes, Code, Failure, Standing};

impl Run {
    /// The same run, without the policy that is missing or out of date.
    pub fn into_lost(mut self) -> Self {
        self.blobs().for_each(|blob| *blob = Blob::new(b""));
        Self { is_lost: true, ..self }
    }

    /// What is left of a run whose `text` cannot be parsed: the cgroups that can be found in it.
    pub fn salvaged(id: &RunId, text: &str) -> Self {
        let names = text.split("\"cgroup\":\"").skip(1).filter_map(|rest| rest.split_once('"'));
        let cgroups = names.filter_map(|(name, _)| CgroupName::try_from(name.to_owned()).ok());
        let members = cgroups.map(|cgroup| unknown_member(cgroup, true)).collect();
        // It may have been tightened, so it stays until it is released.
        Self { members, standing: Standing::Tightened, ..Self::empty(id) }.into_lost()
    }

    /// Whether it only stands for a scope that was found in the kernel. A crash in the middle of a
    /// registration leaves one, so a registration may take its cgroup.
    pub fn is_adopted(&self) -> bool {
        self.is_lost && self.snapshot.is_empty() && self.standing == Standing::Active
    }

    /// Fails if the run `id` is lost.
    pub fn require_policy(&self, id: &RunId) -> Result<(), Failure> {
        if self.is_lost { Err(Code::Conflict.saying(explanation(id))) } else { Ok(()) }
    }
}

pub fn explanation(id: &RunId) -> String {
    format!(
        "the registry has lost the policy of the run {id}, so its containers cannot start; stop \
         them, `fs-agent release` it and register it again"
    )
}

/// The kind goes by the cgroup's name. `may_last` says that it can be a container or a parent.
fn unknown_member(cgroup: CgroupName, may_last: bool) -> Member {
    let (root, name) = (|| Bytes("/".into()), cgroup.as_str());
    let kind = match container_of(&cgroup).filter(|(_, own)| may_last && *own == cgroup) {
        Some((id, _)) => {
            Kind::Container { id, inside: root(), outside: root(), volumes: Vec::new() }
        }
        None if may_last && name.starts_with("/fsagent") => {
            Kind::Parent { flag: name.into(), workspace: root() }
        }
        None if name.rsplit('/').next().is_some_and(CgroupName::is_launchers) => Kind::Own,
        None => Kind::Cgroup,
    };
    Member {
        cgroup,
        kind,
        id: None,
        serial: None,
        viewer: HOST,
        workspace: root(),
        inode: 0,
        mount_table: Blob::new(b""),
        terms: Blob::new(b""),
        anchors: Vec::new(),
    }
}

impl Service {
    /// Makes a lost run of each scope in the kernel that no run has, or removes the scope if its
    /// cgroup is gone. A stopped container's scope stays, and is adopted once the container starts.
    /// `absent` keeps the ids of such containers' cgroups, so that the tree is not searched again.
    pub fn adopt_scopes(&self, state: &mut State, absent: &mut HashSet<u64>) {
        let Some(scopes) = state.kernel.as_mut().map(|kernel| &mut kernel.scopes) else { return };
        let unknown = scopes.serials().filter(|&serial| state.registry.by_serial(serial).is_none());
        let unknown = unknown.filter_map(|serial| Some((serial, scopes.cgroup(serial)?)));
        let unknown: Vec<_> = unknown.filter(|(_, id)| !absent.contains(id)).collect();
        if unknown.is_empty() {
            return;
        }
        let mut names = self.cgroups.by_id();
        for (serial, cgroup_id) in unknown {
            match names.remove(&cgroup_id) {
                Some(Some(cgroup)) if state.registry.holder(&cgroup).is_none() => {
                    let name = format!("lost-{}", &Label::random().as_str()[..16]);
                    let Ok(name) = name.parse() else { continue };
                    let id = RunId { name, project: None };
                    tracing::error!("the kernel governs {cgroup}: {}", explanation(&id));
                    let mut member = unknown_member(cgroup, scopes.is_by_name(serial));
                    (member.id, member.serial) = (Some(cgroup_id), Some(serial));
                    let run = Run { members: vec![member], ..Run::empty(&id) };
                    state.registry.put(id, run.into_lost());
                }
                Some(_) => {}
                None if scopes.is_by_name(serial) => _ = absent.insert(cgroup_id),
                None => scopes.remove(serial),
            }
        }
    }
}
