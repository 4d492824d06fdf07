//! The policy holds at the root of every worktree, and a task's run is kept to its own.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use bstr::ByteSlice;
use fs_common::automaton::Rights;
use serde::{Deserialize, Serialize};

use crate::policy::pattern::GLOBSTAR;
use crate::policy::rulebook::{Bar, CHANGE, Layer, PROTECT, Rulebook, USE};
use crate::policy::{Pattern, Roots};

/// The folder, at the top of the workspace, that holds the worktrees.
pub const WORKTREES: &str = ".worktrees";
const ID_MAX: usize = 100;
/// Cargo reads these in every folder above a package, and stops if it finds one closed.
const LOOKED_UP: [&str; 3] = ["Cargo.toml", ".cargo/config", ".cargo/config.toml"];

/// The name of a task, which is also a file name and the end of a branch name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TaskId(String);

/// Some text that cannot be a [`TaskId`].
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} cannot name a task: use up to {ID_MAX} letters, digits, `_`, `-` and inner dots, with \
     no `-` first and no `.lock` or `.trial` last"
)]
pub struct BadTaskId(String);

impl TryFrom<String> for TaskId {
    type Error = BadTaskId;

    fn try_from(text: String) -> Result<Self, BadTaskId> {
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        };
        let is_reserved = matches!(text.rsplit_once('.'), Some((_, "lock" | "trial")));
        let is_valid = text.len() <= ID_MAX && !text.starts_with('-') && !is_reserved;
        if is_valid && text.split('.').all(is_word) { Ok(Self(text)) } else { Err(BadTaskId(text)) }
    }
}

impl FromStr for TaskId {
    type Err = BadTaskId;

    fn from_str(text: &str) -> Result<Self, BadTaskId> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// One of the two worktrees that a task can have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worktree {
    /// The task.
    pub task: TaskId,
    /// Whether it is the one in which a merge is tested, rather than the one in which work is done.
    pub is_trial: bool,
}

impl Worktree {
    /// The one in which `task` works.
    pub fn of(task: &TaskId) -> Self {
        Self { task: task.clone(), is_trial: false }
    }

    /// Its root in `workspace`.
    pub fn path(&self, workspace: &Path) -> PathBuf {
        workspace.join(WORKTREES).join(self.to_string())
    }
}

impl FromStr for Worktree {
    type Err = BadTaskId;

    fn from_str(name: &str) -> Result<Self, BadTaskId> {
        let task = name.strip_suffix(".trial");
        Ok(Self { task: task.unwrap_or(name).parse()?, is_trial: task.is_some() })
    }
}

/// The name of its folder.
impl fmt::Display for Worktree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.task, if self.is_trial { ".trial" } else { "" })
    }
}

/// What keeps a run to one worktree, and to the parts of `.git` that a commit there changes.
#[derive(Debug)]
pub(super) struct Fence {
    pub task: TaskId,
    /// The worktree, then `.git`, then [`LOOKED_UP`].
    read: Vec<Pattern>,
    write: Vec<Pattern>,
    /// What leads git to its hooks and settings.
    pointers: [Pattern; 5],
}

impl Fence {
    pub fn new(worktree: &Worktree) -> Self {
        let pattern = |text: &str| Pattern::literal(b"").join(text.as_bytes());
        let (root, own) = (format!("{WORKTREES}/{worktree}"), format!(".git/worktrees/{worktree}"));
        let mut write = vec![pattern(&root).subtree(), pattern(&own).subtree()];
        if !worktree.is_trial {
            let branch = format!("refs/heads/agent/{worktree}");
            write.extend(
                [
                    // Loose objects only: the owner's are packed before a run starts.
                    ".git/objects/[0-9a-f][0-9a-f]/**",
                    ".git/objects/tmp_obj_*",
                    ".git/objects/maintenance.lock",
                    ".git/packed-refs.lock",
                    &format!(".git/{branch}"),
                    &format!(".git/{branch}.lock"),
                    &format!(".git/logs/{branch}"),
                ]
                .map(pattern),
            );
        }
        let mut read = vec![pattern(&root).subtree(), pattern(".git/**")];
        read.extend(LOOKED_UP.map(pattern));
        let pointer = |name| pattern(&format!("{own}/{name}"));
        let [a, b, c, d] = ["commondir", "gitdir", "config*", "modules"].map(pointer);
        Self {
            task: worktree.task.clone(),
            read,
            write,
            pointers: [pattern(&root).join(b".git"), a, b, c, d],
        }
    }

    fn layers(&self) -> [Layer<'_>; 2] {
        [(USE, &self.read[..]), (CHANGE, &self.write)]
            .map(|(withholds, patterns)| Layer { withholds, patterns: patterns.iter().collect() })
    }

    /// Git runs unconfined later, so nothing in `.git` may become a link.
    fn bars(&self) -> impl Iterator<Item = Bar<'_>> {
        let pointers = self.pointers.iter().map(|pattern| (PROTECT, pattern));
        let bars = pointers.chain([(Rights::SYMLINK, &self.read[1])]);
        bars.map(|(removes, pattern)| Bar { removes, pins_parents: false, pattern, except: &[] })
    }

    /// Whether it takes `right` from `path`.
    pub fn refuses(&self, right: Rights, path: &[u8]) -> bool {
        let right = if right == Rights::FOLDER { Rights::WRITE } else { right };
        let withholds = |layer: &Layer<'_>| {
            layer.withholds.contains(right) && !layer.patterns.iter().any(|it| it.matches(path))
        };
        self.layers().iter().any(withholds)
            || self.bars().any(|bar| bar.removes.contains(right) && bar.covers(path))
            || FIXED.contains(right) && from_root(path).is_some_and(<[u8]>::is_empty)
    }
}

/// What a task's run cannot do to the root of its worktree.
const FIXED: Rights = Rights::WRITE.with(Rights::FOLDER).with(Rights::SYMLINK);

/// The worktrees as further roots of `rules`.
pub(super) fn roots<'a>(rules: &Rulebook<'a>, fences: &'a [Fence]) -> Roots<'a> {
    let named = rules.bars.iter().copied().filter(names_worktrees);
    Roots {
        folder: WORKTREES,
        withheld: if fences.is_empty() { Rights::SYMLINK } else { FIXED },
        across: Rulebook {
            layers: fences.iter().flat_map(Fence::layers).collect(),
            bars: named.chain(fences.iter().flat_map(Fence::bars)).collect(),
        },
    }
}

/// Whether `bar` can match the folder of worktrees by name. It then holds from the top as well.
pub(super) fn names_worktrees(bar: &Bar<'_>) -> bool {
    let first = bar.pattern.segments().find(|&segment| segment != GLOBSTAR);
    first.is_some_and(|first| crate::policy::pattern::match_name(first, WORKTREES.as_bytes()))
}

/// `path` from the root of the worktree that holds it, if one does.
pub(super) fn from_root(path: &[u8]) -> Option<&[u8]> {
    let inside = path.strip_prefix(WORKTREES.as_bytes())?.strip_prefix(b"/")?;
    Some(inside.split_once_str("/").map_or(&[], |(_, rest)| rest))
}
