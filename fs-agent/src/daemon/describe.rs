//! Which runs hold a caller, and where it sees their workspaces.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use bstr::BString;

use super::caller::Caller;
use super::run::{Member, RunId};
use super::service::{Service, State};
use super::view::{self, path};
use crate::cgroup::CgroupName;
use crate::layout::{self, Mount};
use crate::protocol::{Bytes, Code, Described, Failure};

/// What a process has mounted.
pub struct Mounted {
    pub root: OwnedFd,
    pub table: Vec<u8>,
    mounts: Vec<Mount>,
}

impl Service {
    /// The runs around the caller, outermost first.
    pub fn describe(&self, caller: &Caller) -> Result<Vec<Described>, Failure> {
        let cgroup = caller.cgroup()?;
        if self.holders(&self.state(), &cgroup)?.is_empty() {
            return Ok(Vec::new());
        }
        let state = self.flushed(None);
        let holders = self.holders(&state, &cgroup)?;
        let recent = |member: &Member| member.serial.map(|serial| state.feed.recent.of(serial));
        let refusals: Vec<_> = holders.iter().map(|(_, member)| recent(member)).collect();
        drop(state);
        let view = caller.view()?;
        let describe = |((run, member), refusals): ((RunId, Member), Option<_>)| {
            Ok(Described {
                run: run.name,
                workspace: member.workspace_in(&view)?.unwrap_or_else(|| member.workspace.clone()),
                terms: member.terms.parse()?,
                refusals: refusals.unwrap_or_default(),
            })
        };
        holders.into_iter().zip(refusals).map(describe).collect()
    }

    /// The members that govern `cgroup`, outermost first.
    pub fn holders(
        &self,
        state: &State,
        cgroup: &CgroupName,
    ) -> Result<Vec<(RunId, Member)>, Failure> {
        let scopes = state.kernel.as_ref().map(|kernel| &kernel.scopes);
        let mut holders = Vec::new();
        for above in cgroup.lineage() {
            if let Some((name, member)) = state.registry.holder(&above) {
                state.registry.runs()[name].require_policy(name)?;
                holders.insert(0, (name.clone(), member.clone()));
            } else if scopes.is_some_and(|all| all.find(self.binding(&above, false)).is_some()) {
                let lost =
                    format!("the cgroup {above} is under a policy that the registry has lost");
                return Err(Code::Internal.saying(lost));
            }
        }
        Ok(holders)
    }
}

impl Caller {
    /// Its root and its mounts. Nothing beneath that root has been looked up.
    pub fn view(&self) -> Result<Mounted, Failure> {
        let (root, table) = view::mounted(self.pid)?;
        self.is_alive()?;
        let mounts = layout::mounts(&table).map_err(|error| Code::Invalid.because(error))?;
        Ok(Mounted { root, table, mounts })
    }
}

impl Member {
    /// Where the workspace is under another mount table, if it is mounted there at all.
    pub fn workspace_in(&self, view: &Mounted) -> Result<Option<Bytes>, Failure> {
        let own = self.layout()?;
        let Some(wanted) = source(own.mounts(), own.workspace()) else { return Ok(None) };
        let mounts = &view.mounts;
        let through = |mount: &Mount| {
            let rest = wanted.1.strip_prefix(path(&mount.root)).ok()?;
            Some(path(&mount.point).iter().chain(rest).collect::<PathBuf>())
        };
        let mut paths =
            std::iter::once(own.workspace().into()).chain(mounts.iter().filter_map(through));
        let found = paths.find(|path: &PathBuf| source(mounts, path).as_ref() == Some(&wanted));
        Ok(found.map(|path| path.as_path().into()))
    }
}

/// The filesystem that holds `folder`, and the folder's path from that filesystem's root.
fn source<'a>(mounts: &'a [Mount], folder: &Path) -> Option<(&'a BString, PathBuf)> {
    mounts.iter().find_map(|mount| {
        Some((&mount.device, path(&mount.root).join(folder.strip_prefix(path(&mount.point)).ok()?)))
    })
}
