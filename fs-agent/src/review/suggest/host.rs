//! What to propose outside the workspace, where a grant that is too wide opens other projects.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use fs_common::rules::Operation;

use super::{Suggester, Target, as_text, parent};
use crate::layout::below;
use crate::policy::Pattern;
use crate::policy::pattern::names;
use crate::policy::secrets::SecretPatterns;

/// With this many refused files in one folder, all the files directly in it are proposed.
const MANY_FILES: usize = 20;

impl Suggester<'_> {
    /// Why nothing is proposed for `operation` on the absolute `path`, if nothing is.
    pub(super) fn why_not(
        &self,
        operation: Operation,
        right: Rights,
        path: &[u8],
    ) -> Option<&'static str> {
        let changes = !matches!(right, Rights::READ | Rights::CONNECT);
        let is_folder = path.to_path_lossy().is_dir();
        let is_scratch = || match temporary_prefix(name(path)) {
            Some(prefix) => prefix.is_empty() || self.holds_projects(parent(path)),
            None => false,
        };
        if self.user.is_off_limits(path, right) {
            Some("a grant would open credentials or let the run shed its policy")
        } else if names(path).any(|name| SecretPatterns::get().matches(name)) {
            Some("it has the name of a secret")
        } else if self.holds_projects(path)
            || is_folder && !matches!(operation, Operation::List | Operation::Mkdir)
        {
            Some("only a probe, and a grant would open all that the folder holds")
        } else if changes && is_scratch() {
            Some("only a probe with a temporary name, which no narrow grant can match")
        } else if changes && names(path).any(|name| name == b".git") {
            Some("it belongs to another repository, where git runs what it finds")
        } else {
            None
        }
    }

    /// Whether `folder` holds the workspace or the home folder, and so much else.
    fn holds_projects(&self, folder: &[u8]) -> bool {
        let workspace = self.confinement.layout().workspace().as_os_str().as_encoded_bytes();
        folder.is_empty()
            || below(folder, workspace).is_some()
            || self.user.is_at_or_above_home(folder)
    }

    /// The patterns for `paths`. `siblings` counts those in each folder.
    pub(super) fn cover_outside(
        &self,
        target: Target,
        paths: &BTreeMap<BString, bool>,
        siblings: &BTreeMap<&[u8], usize>,
    ) -> BTreeSet<String> {
        let literal = |path: &[u8]| Pattern::literal(&self.user.abbreviate(path));
        let narrowest = |(path, &is_new): (&BString, &bool)| {
            let (folder, on_disk) = (parent(path), path.to_path_lossy());
            let is_busy = siblings[folder] >= MANY_FILES
                && !self.holds_projects(folder)
                && !self.user.is_off_limits(folder, Rights::WRITE);
            match (target, temporary_prefix(name(path))) {
                (Target::HostRead, _) if self.listed.contains(path) => only(&literal(path)),
                (Target::HostRead, _) if is_busy => Some(literal(folder).join(b"*")),
                (Target::HostWrite, Some(prefix)) if !on_disk.is_file() => {
                    let start = Pattern::literal(prefix);
                    let any = literal(folder).join(&[start.as_bstr(), &b"*"[..]].concat());
                    Some(if is_new { any } else { any.subtree() })
                }
                // A folder that the run wanted to make.
                (Target::HostWrite, _) if !is_new && !on_disk.is_file() => {
                    Some(literal(path).subtree())
                }
                _ => Some(literal(path)),
            }
        };
        paths.iter().filter_map(narrowest).map(|pattern| as_text(&pattern)).collect()
    }
}

fn name(path: &[u8]) -> &[u8] {
    names(path).next_back().unwrap_or_default()
}

/// The pattern for a folder without its contents. In TOML a plain last name would cover those, so
/// one character of the name becomes a class.
fn only(folder: &Pattern) -> Option<Pattern> {
    let text = folder.as_bstr().as_bytes();
    let is_fit = |char: char| char.is_alphanumeric() || "/._".contains(char);
    let (start, end, _) = text.char_indices().rfind(|it| is_fit(it.2)).filter(|it| it.2 != '/')?;
    Pattern::new([&text[..start], b"[", &text[start..end], b"]", &text[end..]].concat().into()).ok()
}

/// If `name` has a part that looks random, and so will differ in the next run, what stands before it.
fn temporary_prefix(name: &[u8]) -> Option<&[u8]> {
    let says_so = name.to_ascii_lowercase().contains_str("tmp");
    let mut start = 0;
    for word in name.split(|byte| !byte.is_ascii_alphanumeric()) {
        let digits = word.iter().filter(|byte| byte.is_ascii_digit()).count();
        let capitals = word.iter().skip(1).filter(|byte| byte.is_ascii_uppercase()).count();
        let is_mixed =
            capitals >= 2 && word.iter().any(u8::is_ascii_lowercase) && digits + capitals >= 3;
        if digits >= 4 || says_so && digits > 0 || word.len() >= 6 && is_mixed {
            return Some(&name[..start]);
        }
        start += word.len() + 1;
    }
    None
}
