//! Looks up the host defaults for one user, which needs neither a workspace nor a policy.

use bstr::{BString, ByteSlice};

use super::Candidate;
use crate::confinement::links::Links;
use crate::confinement::paths::{self, holds};
use crate::confinement::{Access, TermsError, User, defaults};
use crate::policy::pattern::GLOBSTAR;

/// Where the host defaults lead for a user. It is for one launch, since links change.
pub struct Survey {
    pub(super) user: User,
    pub(in crate::confinement) links: Links<'static>,
    pub(super) home: Option<BString>,
    pub(super) candidates: Vec<Candidate<'static>>,
}

impl Survey {
    /// [`Self::of`] this process's user.
    ///
    /// # Errors
    /// The same.
    pub fn current() -> Result<Self, TermsError> {
        Self::of(User::current())
    }

    /// Follows each default's links.
    ///
    /// # Errors
    /// If the home folder cannot be looked up.
    pub fn of(user: User) -> Result<Self, TermsError> {
        let mut links = Links::for_many();
        let home = user.expand(b"~").map(|home| links.route(&home)).transpose()?;
        let home = home.map(|route| route.end);
        let mut survey = Self { user, links, home, candidates: Vec::new() };
        survey.propose_defaults();
        Ok(survey)
    }

    /// Whom it is for.
    pub fn user(&self) -> &User {
        &self.user
    }

    fn holds_home(&self, folder: &[u8]) -> bool {
        folder == b"/" || self.home.as_ref().is_some_and(|home| holds(folder, home))
    }

    fn propose(&mut self, access: Access, path: &[u8], tail: &[u8]) {
        self.candidates.extend(Candidate::existing(&mut self.links, access, path, tail));
    }

    /// Proposes a folder that the environment names, unless the home folder would open with it.
    fn propose_named(&mut self, access: Access, path: &[u8]) {
        let Some(named) = Candidate::existing(&mut self.links, access, path, GLOBSTAR) else {
            return;
        };
        let end = &named.route.end;
        // A home folder inside a temporary one is closed again later.
        let is_temporary = access == Access::Write && end != "/" && self.home.as_ref() != Some(end);
        if is_temporary || !self.holds_home(end) {
            self.candidates.push(named);
        }
    }

    fn propose_defaults(&mut self) {
        for &(access, entries) in defaults::GRANTS {
            for &entry in entries {
                let Some((path, tail)) = self.user.entry(entry) else { continue };
                let (is_tree, before) =
                    (matches!(access, Access::Read | Access::Write), self.candidates.len());
                if entry.starts_with('/') {
                    self.propose(access, &path, if is_tree { GLOBSTAR } else { tail });
                } else {
                    self.propose_named(access, &path);
                }
                if let Some(added) = self.candidates.get_mut(before) {
                    added.is_shared = defaults::is_shared(entry);
                }
            }
        }
        let search_path = self.user.variable("PATH").unwrap_or_default().to_owned();
        for folder in search_path.split_str(":").filter(|folder| folder.starts_with(b"/")) {
            self.propose_installation(folder);
        }
        if let Ok(program) = std::env::current_exe() {
            self.propose(Access::Read, paths::bytes(&program), b"");
        }
    }

    /// Proposes a folder on `PATH`, and what its programs need from beside it.
    fn propose_installation(&mut self, folder: &[u8]) {
        let Ok(route) = self.links.route(folder) else { return };
        let is_known = |c: &Candidate| {
            c.access == Access::Read
                && holds(&c.route.end, &route.end)
                && !self.holds_home(&c.route.end)
        };
        if !route.exists || self.candidates.iter().any(is_known) {
            return;
        }
        self.propose_named(Access::Read, folder);
        let Some(prefix) = route.end.strip_suffix(b"/bin") else { return };
        if self.holds_home(prefix) || prefix.ends_with(b"/.local") {
            return;
        }
        // By way of `folder`, so that the links on the way to it are vetted for these as well.
        let beside = |name| paths::join(&paths::join(folder, ".."), name);
        let mut marks = defaults::INSTALLATION_MARKS.iter();
        let is_whole = marks.any(|mark| self.links.route(&beside(mark)).is_ok_and(|r| r.exists));
        for name in if is_whole { &[""] } else { defaults::BESIDE_BIN } {
            self.propose_named(Access::Read, &beside(name));
        }
    }
}
