//! Gathers what a run might be granted, from its policy and for its workspace.

use bstr::ByteSlice;

use super::{Builder, Candidate, absolute};
use crate::confinement::caches::Exposure;
use crate::confinement::paths::{self, holds};
use crate::confinement::{Access, TermsError, defaults, settings};
use crate::policy::Host;

impl<'a> Builder<'a, '_> {
    fn propose_file(&mut self, path: &[u8]) {
        self.candidates.extend(Candidate::existing(self.links, Access::Read, path, b""));
    }

    /// Proposes the settings that tools look for above the workspace.
    pub(super) fn propose_above(&mut self) {
        for folder in self.layout.workspace().ancestors().skip(1) {
            for name in defaults::ABOVE_WORKSPACE {
                let path = paths::join(paths::bytes(folder), name);
                if self.links.route(&path).is_ok_and(|route| route.exists)
                    && !settings::holds_secrets(&settings::read(paths::path(&path)))
                {
                    self.propose_file(&path);
                }
            }
        }
    }

    /// Finds the user's own folders that a default would open by accident: any of them in a
    /// temporary folder, and the home folder in a system one.
    pub(super) fn find_exposed(&mut self, caches: &[u8]) -> Result<(), TermsError> {
        for &entry in defaults::PERSONAL {
            let Some((path, _)) = self.user.entry(entry) else { continue };
            let folder = self.links.route(&path)?.end;
            if holds(caches, &folder) {
                continue;
            }
            let opens = |c: &Candidate| {
                let is_wide = c.access == Access::Write || c.access == Access::Read && entry == "~";
                is_wide && c.rule.is_none() && c.route.end != folder && holds(&c.route.end, &folder)
            };
            if self.candidates.iter().any(opens) && !self.exposed.iter().any(|f| holds(f, &folder))
            {
                self.exposed.push(folder);
            }
        }
        for folder in self.private_ancestors() {
            if !self.exposed.iter().any(|known| holds(known, &folder)) {
                self.exposed.retain(|known| !holds(&folder, known));
                self.exposed.push(folder);
            }
        }
        Ok(())
    }

    /// Proposes the files that the user's git settings name, unless a run could have written those.
    pub(super) fn propose_git_files(&mut self) {
        let user = self.user;
        for (path, _) in defaults::GIT_SETTINGS.iter().filter_map(|entry| user.entry(entry)) {
            if self.exposure(&path) != Exposure::Sound {
                continue;
            }
            let folder = path.rsplit_once_str("/").unwrap_or_default().0;
            for value in settings::values(&settings::read(paths::path(&path)), defaults::GIT_KEYS) {
                let is_relative = !matches!(value, [b'/' | b'~', ..]);
                let file =
                    if is_relative { Some(paths::join(folder, value)) } else { user.expand(value) };
                if let Some(file) = file {
                    self.propose_file(&file);
                }
            }
        }
    }

    pub(super) fn propose_policy(&mut self, host: &'a Host) -> Result<(), TermsError> {
        let lists = [
            (Access::Read, &host.read),
            (Access::Write, &host.write),
            (Access::Connect, &host.connect),
        ];
        for (access, rules) in lists {
            for rule in rules {
                let pattern = absolute(&rule.pattern, self.home.as_ref(), rule)?;
                let (folder, tail) = pattern.split_literal();
                let route = self.links.route(&folder)?;
                self.candidates.push(Candidate {
                    access,
                    route,
                    tail: tail.into(),
                    rule: Some(rule),
                    is_shared: false,
                });
            }
        }
        Ok(())
    }
}
