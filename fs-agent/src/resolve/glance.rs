//! Judges many names in one folder, with no system call for each.

use fs_common::PATH_MAX;
use fs_common::automaton::{Rights, State, Table};
use fs_common::rules::Operation;
use rustix::fs::Mode;

use super::folder_set::parent;
use super::{Found, Proxy};
use crate::layout::Place;
use crate::policy::Automaton;

/// The longest name on Linux's filesystems, and its slashes.
const ROOM: usize = 255 + 2;

/// Where each ward's automaton stands at a folder.
#[derive(Debug)]
pub struct Glance<'a>(Vec<(&'a Automaton, State)>);

impl Glance<'_> {
    /// Whether every ward grants what `operation` needs on `name`. That is the whole verdict for
    /// opening an existing folder or a file with one name, and says nothing about where a symlink leads.
    pub fn grants(&self, operation: Operation, name: &[u8]) -> bool {
        let Some(needed) = operation.needs() else { return false };
        let needed =
            if operation.is_change() { needed.with(Rights::CHANGE_EXISTING) } else { needed };
        self.0.iter().all(|&(rules, at)| rules.rights(rules.descend(at, name)).contains(needed))
    }
}

impl<'a> Proxy<'a> {
    /// `None` if a name in `folder` could be judged by anything but the folder's path and itself.
    pub fn glance(self, folder: &Found) -> Option<Glance<'a>> {
        let path: &[u8] = folder.name.path()?;
        let mut points = self.resolver.mounts.values().map(|mount| &mount.point);
        if folder.status.mode.contains(Mode::SVTX)
            || folder.in_procfs().is_some()
            || points.any(|point| point.starts_with(path) && parent(point) == Some(path))
        {
            return None;
        }
        let subject = folder.subject().with_contents(true);
        let sights = self.look(&subject, Rights::NONE);
        let states = sights.map(|(ward, sight)| {
            let (Some(Place::Workspace(path)), Ok(_)) = (sight.place, sight.standing) else {
                return None;
            };
            let rules = ward.confinement().inside();
            (path.len() + ROOM <= PATH_MAX).then(|| (rules, rules.state_of(&path)))
        });
        states.collect::<Option<_>>().map(Glance)
    }
}
