//! Commits and branches. None of this touches a checkout.

use bstr::{BString, ByteSlice};

use super::TaskError;
use super::git::Git;

/// What one path holds before and after.
pub(super) struct Change {
    pub path: BString,
    pub old: Option<Content>,
    pub new: Option<Content>,
}

pub(super) struct Content {
    pub id: BString,
    pub mode: BString,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    File,
    Symlink,
    /// A submodule's commit. On the disk it is a folder, whose contents git leaves alone.
    Gitlink,
}

impl Content {
    fn new(mode: &[u8], id: &[u8]) -> Option<Self> {
        let kind = match mode {
            b"000000" => return None,
            b"120000" => Kind::Symlink,
            b"160000" => Kind::Gitlink,
            _ => Kind::File,
        };
        Some(Self { id: id.into(), mode: mode.into(), kind })
    }
}

impl Change {
    /// The ids before and after, as the index has them.
    pub fn ids(&self) -> [Option<&BString>; 2] {
        [&self.old, &self.new].map(|side| side.as_ref().map(|it| &it.id))
    }

    /// The same for what is on the disk, where a gitlink is no file.
    pub fn blobs(&self) -> [Option<&BString>; 2] {
        let sides = [&self.old, &self.new].map(Option::as_ref);
        sides.map(|side| side.filter(|it| it.kind != Kind::Gitlink).map(|it| &it.id))
    }

    /// Whether it decides what the names beneath its path hold, as making a symlink does.
    pub fn redirects(&self) -> bool {
        let [old, new] = [&self.old, &self.new].map(|side| side.as_ref().map(|it| it.kind));
        matches!((old, new), (Some(Kind::Gitlink), _) | (_, Some(Kind::Gitlink | Kind::Symlink)))
    }
}

impl Git {
    pub fn tip(&self, branch: &str) -> Result<Option<String>, TaskError> {
        self.ask(&["rev-parse", "-q", "--verify", &format!("refs/heads/{branch}^{{commit}}")])
    }

    /// The branch that is checked out.
    pub fn branch(&self) -> Result<Option<String>, TaskError> {
        let head = self.ask(&["symbolic-ref", "-q", "--no-recurse", "HEAD"])?;
        Ok(head.and_then(|head| head.strip_prefix("refs/heads/").map(Into::into)))
    }

    /// Moves `branch` if it is still at `from`, or with an empty `from`, makes it.
    pub fn set(&self, branch: &str, from: &str, to: &str) -> Result<(), TaskError> {
        // A task can turn its branch into a pointer to another.
        let name = format!("refs/heads/{branch}");
        self.line(&["update-ref", "--no-deref", "-m", "fs-agent task", &name, to, from]).map(drop)
    }

    pub fn holds(&self, commit: &str, ancestor: &str) -> Result<bool, TaskError> {
        let question = ["merge-base", "--is-ancestor", ancestor, commit];
        Ok(commit == ancestor || self.ask(&question)?.is_some())
    }

    pub fn commit(&self, tree: &str, parents: &[&str], message: &str) -> Result<String, TaskError> {
        let parents = parents.iter().flat_map(|parent| ["-p", parent]);
        let words: Vec<&str> =
            ["commit-tree", tree, "-m", message].into_iter().chain(parents).collect();
        self.line(&words)
    }

    pub fn changes(&self, from: &str, to: &str) -> Result<Vec<Change>, TaskError> {
        let words = ["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", from, to];
        let output = self.names(&words)?;
        let change = |[summary, path]: &[BString; 2]| {
            let parts: Vec<&[u8]> =
                summary.trim_start_with(|it| it == ':').split_str(" ").collect();
            let &[old_mode, new_mode, old, new, _] = &parts[..] else {
                return Err(TaskError::Git(words[0].into(), summary.to_vec()));
            };
            let (old, new) = (Content::new(old_mode, old), Content::new(new_mode, new));
            Ok(Change { path: path.clone(), old, new })
        };
        output.as_chunks().0.iter().map(change).collect()
    }

    /// The paths in `commit`, each with its mode, type and id.
    pub fn files(&self, commit: &str) -> Result<Vec<(BString, String)>, TaskError> {
        let lines = self.names(&["ls-tree", "-r", "-z", commit])?;
        let pairs = lines.iter().filter_map(|line| line.split_once_str("\t"));
        Ok(pairs.map(|(entry, path)| (path.into(), entry.to_str_lossy().into())).collect())
    }
}
