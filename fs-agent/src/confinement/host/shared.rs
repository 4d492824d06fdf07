//! System and temporary folders hold other programs' files. The defaults open only those that are
//! not private to their owner.

use std::os::unix::fs::MetadataExt;

use bstr::BString;
use fs_common::ownership::{OTHERS_SEARCH, is_private};

use super::{Builder, placed};
use crate::confinement::paths::{self, holds};
use crate::confinement::temporary::Temporary;
use crate::confinement::terms::{Clause, Effect};
use crate::confinement::{Access, Grant, TermsError};
use crate::layout::Place;
use crate::policy::Pattern;

impl Builder<'_, '_> {
    /// Adds a clause for each shared folder. A grant of the policy at or beneath the folder opens
    /// private files, and so does a default beneath it, such as a toolchain.
    pub(super) fn close_private_files(&mut self) {
        for (folder, access) in &self.shared {
            let is_meant = |(root, grant): &&(BString, Grant)| {
                let is_shared = || self.shared.iter().any(|(other, _)| other == root);
                holds(folder, root) && (grant.source.is_some() || !is_shared())
            };
            let clause = |effect, opening: &[Access]| {
                let grants = self.grants.iter().filter(is_meant).map(|(_, grant)| grant);
                let grants = grants.filter(|grant| opening.contains(&grant.access));
                Clause {
                    except: grants.map(|grant| grant.pattern.clone()).collect(),
                    ..Clause::new(effect, Pattern::literal(folder), self.source.clone())
                }
            };
            let closed = clause(Effect::ClosePrivate, &[Access::Read, Access::Write]);
            let sealed = clause(Effect::SealPrivate, &[Access::Write]);
            let differs = *access == Access::Write && sealed.except.len() != closed.except.len();
            self.clauses.push(closed);
            self.clauses.extend(differs.then_some(sealed));
        }
    }

    /// Closes the temporary folders of other workspaces, so that none can be made in advance.
    pub(super) fn close_other_workspaces(&mut self, own: &Temporary) -> Result<(), TermsError> {
        let clause = Clause {
            except: vec![Pattern::literal(&own.folder).subtree()],
            ..Clause::new(Effect::Close, Pattern::literal(&own.parent), self.source.clone())
        };
        self.clauses.extend(placed(&clause, self.layout, self.links)?);
        Ok(())
    }

    /// Closes the layers of a workspace on overlayfs, where its denied files have other names.
    pub(super) fn close_layers(&mut self) -> Result<(), TermsError> {
        for layer in self.layout.workspace_layers() {
            let source = "a layer of the workspace's overlay".into();
            let clause = Clause::new(Effect::Close, Pattern::literal(&layer), source);
            let clauses = placed(&clause, self.layout, self.links)?.into_iter();
            self.clauses.extend(clauses.filter(|clause| clause.pattern.is_absolute()));
        }
        Ok(())
    }

    /// The private folders in a temporary one that lie above the workspace or a mount. A backend
    /// looks for private folders only as far up as one of those.
    pub(super) fn private_ancestors(&self) -> Vec<BString> {
        let temporary =
            self.candidates.iter().filter(|it| it.is_shared && it.access == Access::Write);
        let is_temporary = |path: &&[u8]| {
            temporary.clone().any(|it| it.route.end != *path && holds(&it.route.end, path))
        };
        let is_host = |path: &&[u8]| matches!(self.layout.locate(path), Some(Place::Host(_)));
        let is_closed = |path: &&[u8]| {
            paths::path(path).metadata().is_ok_and(|folder| {
                let is_owner = folder.uid() == rustix::process::geteuid().as_raw();
                folder.is_dir() && is_private(folder.mode(), OTHERS_SEARCH, is_owner)
            })
        };
        let above = self.layout.fixed_paths().filter(is_temporary).filter(is_host);
        above.filter(is_closed).map(BString::from).collect()
    }
}
