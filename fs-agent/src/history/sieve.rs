//! Picks the paths that a run may not read out of a repository's.

use std::collections::BTreeSet;
use std::io;

use bstr::ByteSlice;
use fs_common::automaton::{State, Table};
use gix_hash::oid;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::disk::too_large;
use super::reach::{after, all_readable, is_readable};
use super::trees::{Entry, Visitor};
use crate::policy::Automaton;

const HIDDEN_MAX: usize = 200;
pub(super) const SUBMODULES_MAX: usize = 4096;

/// How a repository's paths map to the workspace's. Each part is empty or ends in `/`.
#[derive(Clone, Default)]
pub(super) struct Mapping {
    /// The workspace's path in a repository around it.
    pub(super) strip: Vec<u8>,
    /// A submodule's path in the workspace.
    pub(super) prepend: Vec<u8>,
}

impl Mapping {
    pub(super) fn overlaps(&self, folder: &[u8]) -> bool {
        folder.starts_with(&self.strip) || self.strip.starts_with(folder)
    }

    pub(super) fn to_workspace(&self, path: &[u8]) -> Option<Vec<u8>> {
        Some([&self.prepend, path.strip_prefix(&self.strip[..])?].concat())
    }
}

/// What an index or a commit holds that matters, by its path in the repository.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings {
    /// The first of the files that the run may not read.
    pub(super) hidden: BTreeSet<Vec<u8>>,
    /// Whether there are others.
    pub(super) more: bool,
    /// The submodules that may hold such files.
    pub(super) submodules: BTreeSet<Vec<u8>>,
}

impl Findings {
    pub(super) fn hide(&mut self, path: &[u8]) {
        if self.hidden.len() < HIDDEN_MAX {
            self.hidden.insert(path.into());
        } else if !self.more {
            self.more = !self.hidden.contains(path);
        }
    }
}

/// Judges the paths of a repository.
pub(super) struct Paths<'a> {
    automaton: &'a Automaton,
    pub(super) mapping: &'a Mapping,
    /// The state from which mapped paths are read.
    top: State,
    /// Paths come sorted, so most share the folder of the one before.
    last_folder: (Vec<u8>, State),
    is_open: FxHashMap<State, bool>,
}

impl<'a> Paths<'a> {
    pub(super) fn new(automaton: &'a Automaton, mapping: &'a Mapping) -> Self {
        let top = after(automaton, automaton.beneath(automaton.root()), &mapping.prepend);
        let (last_folder, is_open) = ((Vec::new(), top), FxHashMap::default());
        Self { automaton, mapping, top, last_folder, is_open }
    }

    /// `None` outside the workspace.
    pub(super) fn state(&mut self, path: &[u8]) -> Option<State> {
        let path = path.strip_prefix(&self.mapping.strip[..])?;
        let (folder, name) = path.split_at(path.rfind_byte(b'/').map_or(0, |slash| slash + 1));
        if folder != self.last_folder.0 {
            folder.clone_into(&mut self.last_folder.0);
            self.last_folder.1 = after(self.automaton, self.top, folder);
        }
        Some(after(self.automaton, self.last_folder.1, name))
    }

    /// `None` outside the workspace.
    pub(super) fn is_readable(&mut self, path: &[u8]) -> Option<bool> {
        self.state(path).map(|state| is_readable(self.automaton, state))
    }

    /// Whether a file of the workspace in `folder`, which ends in `/`, can be unreadable.
    pub(super) fn may_deny_in(&mut self, folder: &[u8]) -> bool {
        let Some(state) = self.state(folder) else { return self.mapping.overlaps(folder) };
        !*self.is_open.entry(state).or_insert_with(|| all_readable(self.automaton, state))
    }
}

pub(super) struct Sieve<'a> {
    paths: Paths<'a>,
    pub(super) visited: usize,
    pub(super) findings: Findings,
}

impl<'a> Sieve<'a> {
    pub(super) fn new(automaton: &'a Automaton, mapping: &'a Mapping) -> Self {
        Self { paths: Paths::new(automaton, mapping), visited: 0, findings: Findings::default() }
    }
}

impl Visitor for Sieve<'_> {
    fn enters(&mut self, folder: &[u8], _: &oid) -> bool {
        self.paths.may_deny_in(folder)
    }

    fn visit(&mut self, path: &[u8], entry: Entry) -> io::Result<()> {
        self.visited += 1;
        match (entry, self.paths.is_readable(path)) {
            (Entry::Contents(_), Some(false)) => self.findings.hide(path),
            (Entry::Submodule, Some(_)) if self.paths.may_deny_in(&[path, b"/"].concat()) => {
                self.findings.submodules.insert(path.into());
                if self.findings.submodules.len() > SUBMODULES_MAX {
                    return Err(too_large("it has more than 4,096 submodules"));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
