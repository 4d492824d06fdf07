//! Gives a private `CARGO_HOME` the user's settings and downloads, so that builds work offline.
//!
//! Cargo never changes a `.crate` file, so those are links to the user's, which the run can read.
//! It rewrites index files and git databases in place, so those that the workspace uses are copied.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rustc_hash::FxHashSet;
use rustix::fs::FileType;

use super::folder::Folder;
use crate::confinement::{paths, settings};

/// All that [`fill`] reads in the user's `CARGO_HOME`.
pub(super) const SOURCES: &[&str] =
    &["config.toml", "config", "registry/cache", "registry/index", "git/db"];
/// How many of the workspace's top entries are tried as Rust projects.
const PROJECTS_MAX: usize = 64;
/// A link whose text says what the folder was last filled from.
const STAMP: &str = ".filled-from";

pub(super) fn fill(caches: &Folder, home: &Path, workspace: &Path) -> io::Result<()> {
    if !home.is_dir() {
        return Ok(());
    }
    let private = caches.enter("cargo")?;
    for name in ["config.toml", "config"].map(OsStr::new) {
        // Cargo also reads the `.cargo` of each folder above a project, and would get it twice.
        let is_above =
            home.ends_with(".cargo") && home.parent().is_some_and(|p| workspace.starts_with(p));
        match settings::read(&home.join(name)) {
            text if text.is_empty() || is_above => private.remove(name),
            text => private.ensure(name, &settings::without_secrets(&text))?,
        }
    }
    let locks = lock_files(workspace);
    if locks.is_empty() {
        return Ok(());
    }
    let registries: Vec<PathBuf> =
        entries(&home.join("registry/cache")).map(|e| e.path()).collect();
    let databases = home.join("git/db");
    let changed =
        |path: &PathBuf| path.metadata().ok().map(|m| (m.ino(), m.mtime(), m.mtime_nsec()));
    let times: Vec<_> = locks.iter().chain(&registries).chain([&databases]).map(changed).collect();
    let stamp = paths::digest(format!("{times:?}").as_bytes());
    if private.target(STAMP.as_ref()).is_some_and(|known| known == *stamp) {
        return Ok(());
    }

    // A project that has no lock file yet may need anything.
    let locked: Vec<Vec<u8>> = locks.iter().map(|lock| settings::read(lock)).collect();
    let is_open = locked.iter().all(Vec::is_empty);
    let locked = locked.concat().to_ascii_lowercase();
    let packages: FxHashSet<&[u8]> = settings::values(&locked, &["name"]).collect();
    let is_used = |name: &OsStr| {
        is_open || name == "config.json" || packages.contains(name.as_encoded_bytes())
    };
    let registry = private.enter("registry")?;
    mirror(&home.join("registry/cache"), &registry.enter("cache")?, &|_| false)?;
    mirror(&home.join("registry/index"), &registry.enter("index")?, &is_used)?;
    for database in entries(&databases).filter(is_folder) {
        let name = database.file_name();
        let project = name.as_encoded_bytes().rsplit_once_str("-").unwrap_or_default().0;
        if is_open || locked.contains_str([b"/", project].concat().to_ascii_lowercase()) {
            mirror(&database.path(), &private.enter("git")?.enter("db")?.enter(name)?, &|_| true)?;
        }
    }
    private.link(STAMP.as_ref(), stamp.as_ref())
}

/// Where the lock file is or would be, for each Rust project at or just below the workspace root.
fn lock_files(workspace: &Path) -> Vec<PathBuf> {
    let lock =
        |project: &Path| project.join("Cargo.toml").is_file().then(|| project.join("Cargo.lock"));
    if let Some(lock) = lock(workspace) {
        return vec![lock];
    }
    let folders = entries(workspace).take(PROJECTS_MAX).filter(is_folder);
    folders.filter_map(|folder| lock(&folder.path())).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().map_while(Result::ok)
}

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// Gives `to` the files of `from`: as copies if `is_copied` says so of their name, else as links.
fn mirror(from: &Path, to: &Folder, is_copied: &dyn Fn(&OsStr) -> bool) -> io::Result<()> {
    // Cargo would try to download through a link whose file has been cleaned away.
    to.prune()?;
    for entry in entries(from) {
        let name = entry.file_name();
        let present = to.status(&name);
        if is_folder(&entry) {
            // The index of a registry that is kept in git is far too large.
            if name != ".git" {
                mirror(&entry.path(), &to.enter(&name)?, is_copied)?;
            }
        } else if is_copied(&name) && entry.file_type()?.is_file() {
            let own = present.filter(|own| FileType::from_raw_mode(own.st_mode).is_file());
            let changed = entry.metadata()?.mtime();
            if own.is_none_or(|own| own.st_mtime < changed) {
                to.write(&name, File::open(entry.path())?)?;
            }
        } else if present.is_none() {
            to.link(&name, entry.path().as_os_str())?;
        }
    }
    Ok(())
}
