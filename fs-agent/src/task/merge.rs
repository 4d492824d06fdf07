//! Merges, in no checkout.

use std::fs;
use std::process::Output;

use bstr::{BString, ByteSlice};

use super::TaskError;
use super::error::at;
use super::git::{Git, fields};
use super::store::erase;

impl Git {
    /// The merged tree, and the files in conflict if there is a conflict. Those hold markers where
    /// they can. The attributes of `target`, which is one of the two, say how each file is merged.
    pub fn merge(
        &self,
        [ours, theirs]: [&str; 2],
        target: &str,
    ) -> Result<(String, Option<Vec<BString>>), TaskError> {
        let words =
            ["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs];
        let Output { status, stdout, stderr } = self.apart(target)?.attempt(&words, b"")?;
        let mut fields = fields(&stdout);
        match (status.code(), fields.next().map(|tree| tree.to_str_lossy().into())) {
            (Some(0), Some(tree)) => Ok((tree, None)),
            (Some(1), Some(tree)) => Ok((tree, Some(fields.map(BString::from).collect()))),
            _ => Err(TaskError::Git(words[0].into(), stderr)),
        }
    }

    /// A checkout of nothing but the attributes of `commit`. To merge a gitlink, git would open the
    /// repository behind it, whose settings an agent may have written. Here it finds none.
    fn apart(&self, commit: &str) -> Result<Self, TaskError> {
        let own = self.common.join("apart");
        let apart = Self { top: own.join("top"), own, ..self.clone() };
        erase(&apart.own)?;
        fs::create_dir_all(&apart.top).map_err(at(&apart.top))?;
        fs::write(apart.own.join("HEAD"), "ref: refs/unborn\n").map_err(at(&apart.own))?;
        let mut entries = Vec::new();
        for (path, entry) in self.files(commit)? {
            if path.rsplit_str("/").next() == Some(b".gitattributes") {
                entries.extend([entry.as_bytes(), b"\t", &path, b"\0"].concat());
            }
        }
        if !entries.is_empty() {
            apart.feed(&["update-index", "-z", "--index-info"], &entries)?;
            apart.line(&["checkout-index", "--all"])?;
        }
        Ok(apart)
    }

    /// The files of `commit` that hold a conflict marker of [`Self::merge`].
    pub fn marked(&self, commit: &str) -> Result<Vec<BString>, TaskError> {
        let words = ["grep", "-lzE", "^(<{7,}|>{7,}) [0-9a-f]{40}", commit];
        let Output { status, stdout, stderr } = self.attempt(&words, b"")?;
        if !matches!(status.code(), Some(0 | 1)) {
            return Err(TaskError::Git(words[0].into(), stderr));
        }
        Ok(fields(&stdout).filter_map(|it| it.get(commit.len() + 1..)).map(Into::into).collect())
    }
}
