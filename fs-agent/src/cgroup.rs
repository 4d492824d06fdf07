//! The cgroup v2 tree.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, LayoutError};
use crate::text::quoted;

/// A cgroup's path from the root of the tree, such as `/system.slice/docker.service`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CgroupName(String);

/// Why a cgroup could not be found or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CgroupError {
    /// The mount table could not be read.
    #[error(transparent)]
    Mounts(#[from] LayoutError),
    /// There is no usable mount.
    #[error("the host's whole cgroup v2 tree is not mounted here")]
    NoTree,
    /// It is not a [`CgroupName`].
    #[error("{} is not a cgroup's path from the root, such as /system.slice/a.service", quoted(.0))]
    BadName(BString),
    /// The process is gone, or hidden.
    #[error("cannot find the cgroup of process {0}")]
    Process(u32, #[source] io::Error),
    /// A file of the cgroup could not be used.
    #[error("cannot {action} the cgroup {name}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// On which cgroup.
        name: CgroupName,
        /// What the kernel said.
        source: io::Error,
    },
}

impl TryFrom<String> for CgroupName {
    type Error = CgroupError;

    fn try_from(text: String) -> Result<Self, CgroupError> {
        let names = text.split('/').filter(|name| !name.is_empty());
        if !text.starts_with('/')
            || text.contains(['\0', '\n'])
            || names.clone().any(|name| matches!(name, "." | ".."))
        {
            return Err(CgroupError::BadName(text.into()));
        }
        Ok(Self(format!("/{}", names.collect::<Vec<_>>().join("/"))))
    }
}

impl fmt::Display for CgroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        quoted(self.0.as_bytes()).fmt(f)
    }
}

impl CgroupName {
    /// The cgroup of a process.
    ///
    /// # Errors
    /// If the process is gone, or its cgroup's name is not UTF-8.
    pub fn of(pid: u32) -> Result<Self, CgroupError> {
        let failed = |error| CgroupError::Process(pid, error);
        let table = fs::read_to_string(format!("/proc/{pid}/cgroup")).map_err(failed)?;
        // The kernel allows no newline in a cgroup's name.
        let name = table.split('\n').find_map(|line| line.strip_prefix("0::"));
        name.ok_or(CgroupError::NoTree)?.to_owned().try_into()
    }

    /// Whether `name`, one part of a path, is that of a cgroup which the daemon made for a launcher.
    pub fn is_launchers(name: &str) -> bool {
        let unique = name.strip_prefix("fs-agent-").filter(|unique| unique.len() == 16);
        unique.is_some_and(|unique| unique.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }

    /// The path.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The cgroup `name` inside this one.
    #[must_use]
    pub fn child(&self, name: &str) -> Self {
        Self(format!("{}/{name}", self.0.trim_end_matches('/')))
    }

    /// How far below the root it is.
    pub fn level(&self) -> usize {
        self.0.split('/').filter(|name| !name.is_empty()).count()
    }

    /// This cgroup and those above it, innermost first.
    pub fn lineage(&self) -> impl Iterator<Item = Self> {
        Path::new(&self.0).ancestors().map(|path| Self(path.to_string_lossy().into_owned()))
    }

    /// Whether `other` is this cgroup or is inside it.
    pub fn contains(&self, other: &Self) -> bool {
        Path::new(&other.0).starts_with(&self.0)
    }
}

/// The mounted tree.
#[derive(Clone, Debug)]
pub struct Cgroups {
    mount: PathBuf,
}

impl Cgroups {
    /// Finds the mount, which in the hybrid layout is not at `/sys/fs/cgroup`.
    ///
    /// # Errors
    /// If there is none, or it shows only a cgroup namespace's part of the tree.
    pub fn find() -> Result<Self, CgroupError> {
        let layout = Layout::here(Path::new("/proc"))?;
        let mounts = layout.mounts().iter().rev().filter(|mount| mount.kind == "cgroup2");
        let mut points = mounts.map(|mount| mount.point.to_path_lossy().into_owned());
        // Levels count from the real root, whose id is 1.
        let mount = points.find(|point| point.metadata().is_ok_and(|root| root.ino() == 1));
        mount.map(|mount| Self { mount }).ok_or(CgroupError::NoTree)
    }

    /// The name for a path that may begin with the mount point.
    pub fn without_mount(&self, name: CgroupName) -> CgroupName {
        let rest = Path::new(&name.0).strip_prefix(&self.mount).map(|rest| rest.to_string_lossy());
        rest.map(|rest| CgroupName(format!("/{rest}"))).unwrap_or(name)
    }

    fn path(&self, name: &CgroupName) -> PathBuf {
        self.mount.join(&name.0[1..])
    }

    /// The id of the cgroup that has this name now, if one has.
    ///
    /// # Errors
    /// If that cannot be told.
    pub fn id(&self, name: &CgroupName) -> Result<Option<u64>, CgroupError> {
        match self.path(name).symlink_metadata() {
            Ok(folder) => Ok(folder.is_dir().then(|| folder.ino())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed("find", name)(error)),
        }
    }

    /// Makes a cgroup and those above it, unless they exist.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn create(&self, name: &CgroupName) -> Result<(), CgroupError> {
        fs::create_dir_all(self.path(name)).map_err(failed("make", name))
    }

    /// Moves a process, with all its threads.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn enter(&self, name: &CgroupName, pid: u32) -> Result<(), CgroupError> {
        fs::write(self.path(name).join("cgroup.procs"), pid.to_string())
            .map_err(failed("enter", name))
    }

    /// Kills every process in a cgroup and in those inside it.
    ///
    /// # Errors
    /// If the cgroup exists and the kernel refuses.
    pub fn kill(&self, name: &CgroupName) -> Result<(), CgroupError> {
        match fs::write(self.path(name).join("cgroup.kill"), "1") {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(failed("kill", name)(error))
            }
            _ => Ok(()),
        }
    }

    /// Removes a cgroup and those inside it if no process is in any of them.
    pub fn remove_if_empty(&self, name: &CgroupName) {
        let state = fs::read_to_string(self.path(name).join("cgroup.events"));
        if state.is_ok_and(|state| state.contains("populated 0")) {
            // A process that arrives meanwhile makes the kernel refuse, which is right.
            subtree(self.path(name)).iter().rev().for_each(|folder| _ = fs::remove_dir(folder));
        }
    }

    /// The cgroups directly inside one.
    pub fn children(&self, name: &CgroupName) -> Vec<CgroupName> {
        let folders = folders_in(&self.path(name));
        folders.filter_map(|folder| Some(name.child(folder.file_name()?.to_str()?))).collect()
    }

    /// A process in a cgroup or in one inside it.
    pub fn any_process(&self, name: &CgroupName) -> Option<u32> {
        subtree(self.path(name)).iter().find_map(|folder| {
            fs::read_to_string(folder.join("cgroup.procs")).ok()?.lines().next()?.parse().ok()
        })
    }

    /// Every cgroup by its id, with its name if that is UTF-8. It reads the whole tree.
    pub fn by_id(&self) -> HashMap<u64, Option<CgroupName>> {
        let entry = |folder: &PathBuf| {
            let rest = folder.strip_prefix(&self.mount).ok()?.to_str();
            Some((folder.metadata().ok()?.ino(), rest.map(|rest| CgroupName(format!("/{rest}")))))
        };
        subtree(self.mount.clone()).iter().filter_map(entry).collect()
    }
}

fn failed(action: &'static str, name: &CgroupName) -> impl FnOnce(io::Error) -> CgroupError {
    move |source| CgroupError::Io { action, name: name.clone(), source }
}

/// `top` and the folders beneath it, parents first.
fn subtree(top: PathBuf) -> Vec<PathBuf> {
    let mut folders = vec![top];
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        folders.extend(folders_in(folder));
        next += 1;
    }
    folders
}

fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Result<CgroupName, CgroupError> {
        text.to_owned().try_into()
    }

    #[test]
    fn a_name_is_made_regular_and_cannot_leave_the_tree() {
        assert_eq!(name("//a//b/").unwrap().as_str(), "/a/b");
        assert_eq!(name("/").unwrap().child("a").as_str(), "/a");
        assert_eq!((name("/").unwrap().level(), name("/a/b").unwrap().level()), (0, 2));
        for bad in ["", "a", "/a/../b", "/a/.", "/a\0"] {
            assert!(matches!(name(bad), Err(CgroupError::BadName(_))), "{bad:?}");
        }
    }

    #[test]
    fn containment_goes_by_whole_names() {
        let outer = name("/a/b").unwrap();
        assert!(outer.contains(&outer) && outer.contains(&outer.child("c")));
        assert!(!outer.contains(&name("/a/bc").unwrap()));
    }
}
