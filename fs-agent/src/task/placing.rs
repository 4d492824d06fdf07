//! Puts a commit's files into a checkout, each in one step.
//!
//! Git writes a file where it belongs, and on a full disk leaves it cut off. Here git writes all of
//! them beside the worktrees first, and then each is renamed into place, which needs no room.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::TaskError;
use super::commits::{Change, Kind};
use super::error::at;
use super::git::Git;
use super::store::{erase, optional};

impl Git {
    /// Gives the disk and the index the new side of `changes`. Nothing else may be in their way.
    pub fn place(&self, changes: &[Change]) -> Result<(), TaskError> {
        let placed = if changes.is_empty() { Ok(()) } else { self.place_by_spool(changes) };
        placed.and(erase(&self.spool))
    }

    fn place_by_spool(&self, changes: &[Change]) -> Result<(), TaskError> {
        let (arriving, leaving): (Vec<_>, Vec<_>) = changes.iter().partition(|it| it.new.is_some());
        erase(&self.spool)?;
        let scratch = self.scratch();
        scratch.enter(&arriving)?;
        scratch.write_out(&self.spool)?;
        // If the index is locked or has no room, that shows before a file has moved.
        self.line(&["update-index", "--force-write-index"])?;
        for change in leaving.iter().filter(|it| self.is_reached(&it.path)) {
            self.remove(&change.path).map_err(at(self.path(&change.path)))?;
        }
        let spool = Self { top: self.spool.clone(), ..self.clone() };
        for Change { path, new, .. } in &arriving {
            let (is_gitlink, target) =
                (new.as_ref().is_some_and(|it| it.kind == Kind::Gitlink), self.path(path));
            let put =
                if is_gitlink { make_folder(&target) } else { replace(&spool.path(path), &target) };
            put.map_err(at(target))?;
        }
        self.enter(&[leaving, arriving].concat())?;
        self.attempt(&["update-index", "-q", "--ignore-submodules", "--refresh"], b"").map(drop)
    }

    /// Gives the index the new side of `changes`.
    fn enter(&self, changes: &[&Change]) -> Result<(), TaskError> {
        let line = |Change { path, old, new }: &Change| {
            let mode = new.as_ref().map_or(&b"0"[..], |new| &new.mode);
            Some([mode, b" ", &new.as_ref().or(old.as_ref())?.id, b"\t", path, b"\0"].concat())
        };
        let lines = bstr::concat(changes.iter().filter_map(|change| line(change)));
        self.feed(&["update-index", "-z", "--index-info"], &lines).map(drop)
    }

    /// Removes a file, and the folders that this leaves empty. A folder with files in it stays.
    fn remove(&self, name: &[u8]) -> io::Result<()> {
        let path = self.path(name);
        if !path.symlink_metadata()?.is_dir() {
            fs::remove_file(&path)?;
        }
        let mut folders = path.ancestors().take_while(|folder| *folder != self.top);
        _ = folders.try_for_each(|folder| optional(fs::remove_dir(folder)).map(drop));
        Ok(())
    }

    /// Writes the files of the index into `folder`, which is in the project.
    fn write_out(&self, folder: &Path) -> Result<(), TaskError> {
        // The way there holds only names of ours, so it is text whatever the project's path is.
        let shared = folder.components().zip(self.top.components()).take_while(|(a, b)| a == b);
        let shared = shared.count();
        let up = "../".repeat(self.top.components().count() - shared);
        let down: std::path::PathBuf = folder.components().skip(shared).collect();
        self.line(&["checkout-index", "-a", &format!("--prefix={up}{}/", down.display())]).map(drop)
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
        fs::remove_file(path)?;
    }
    fs::create_dir_all(path)
}

fn replace(file: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target.with_file_name(""))?;
    remove_empty_folders(target)?;
    match fs::rename(file, target) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            // A folder of the checkout is a mount. The file goes there under another name first.
            let draft = target.with_file_name(".fs-agent-draft");
            optional(fs::remove_file(&draft))?;
            let copied = match file.read_link() {
                Ok(link) => std::os::unix::fs::symlink(link, &draft),
                Err(_) => fs::copy(file, &draft).map(drop),
            };
            copied
                .and_then(|()| fs::rename(&draft, target))
                .inspect_err(|_| _ = fs::remove_file(draft))
        }
        result => result,
    }
}

fn remove_empty_folders(path: &Path) -> io::Result<()> {
    if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    path.read_dir()?.try_for_each(|entry| remove_empty_folders(&entry?.path()))?;
    fs::remove_dir(path)
}
