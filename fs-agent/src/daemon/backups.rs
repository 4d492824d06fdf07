//! A second copy of each registered run's row, in a file of its own beside the registry.
//!
//! The copies show which runs a damaged registry has lost, also after a reboot. They hold no policy.
//! A file without write permission is a revoked run's: changing the mode needs no disk space.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::run::RunId;

const ACTIVE: u32 = 0o600;
const REVOKED: u32 = 0o400;
const EXTENSION: &str = "json";

pub struct Backups(PathBuf);

pub struct Backup {
    pub text: String,
    pub is_revoked: bool,
}

/// A change that needs only a rename or a removal to be finished, or to be undone.
pub struct Staged {
    path: PathBuf,
    is_removal: bool,
}

impl Backups {
    pub fn beside(registry: &Path) -> Self {
        Self(registry.with_added_extension("d"))
    }

    pub fn path(&self, id: &RunId) -> PathBuf {
        let name = faster_hex::hex_string(&Sha256::digest(id.key())[..16]);
        self.0.join(name).with_extension(EXTENSION)
    }

    /// Reads them all, and removes what a crash left half done.
    pub fn read(&self) -> HashMap<PathBuf, Backup> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let backups = entries.filter_map(|entry| {
            let path = entry.path();
            if path == draft(&path) {
                _ = fs::remove_file(&path);
            }
            path.extension().filter(|it| *it == EXTENSION)?;
            let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into();
            let is_revoked = entry.metadata().is_ok_and(|file| file.permissions().readonly());
            Some((path, Backup { text, is_revoked }))
        });
        backups.collect()
    }

    pub fn stage(
        &self,
        id: &RunId,
        text: &str,
        is_revoked: bool,
        syncs: bool,
    ) -> io::Result<Staged> {
        let (path, mode) = (self.path(id), if is_revoked { REVOKED } else { ACTIVE });
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        _ = fs::remove_file(draft(&path));
        let write = || {
            let mut file =
                File::options().write(true).create_new(true).mode(mode).open(draft(&path))?;
            file.write_all(text.as_bytes())?;
            if syncs { file.sync_all() } else { Ok(()) }
        };
        write().inspect_err(|_| _ = fs::remove_file(draft(&path)))?;
        Ok(Staged { path, is_removal: false })
    }

    /// The copy goes before the row does, since a copy without a row means a lost run.
    pub fn stage_removal(&self, id: &RunId) -> io::Result<Option<Staged>> {
        let path = self.path(id);
        match fs::rename(&path, draft(&path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            renamed => renamed.map(|()| Some(Staged { path, is_removal: true })),
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    pub fn mark_revoked(&self, id: &RunId) -> io::Result<()> {
        let file = File::open(self.path(id))?;
        file.set_permissions(Permissions::from_mode(REVOKED))?;
        file.sync_all()
    }
}

impl Staged {
    /// Finishes the change if the row has been written, and undoes it otherwise.
    pub fn settle(self, is_written: bool) -> io::Result<()> {
        if is_written == self.is_removal {
            fs::remove_file(draft(&self.path))
        } else {
            fs::rename(draft(&self.path), &self.path)
        }
    }
}

fn draft(path: &Path) -> PathBuf {
    path.with_extension("tmp")
}
