//! Mounts that belong to one test.

#![expect(unsafe_code, reason = "`unshare` is unsafe for flags that are not used here")]

use std::path::{Path, PathBuf};

use fs_tests::{Backend, Project, Refusal, areas, denied, require_guest, sh};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// A refused change to the cgroup or BPF filesystem. The kernel programs know these by their type,
/// and the broker by a host rule.
pub fn sealed(operation: &str, path: &str) -> Refusal {
    match Backend::current() {
        Backend::Bpf => denied(operation, path).because("escape"),
        Backend::Landlock => denied(operation, path),
    }
}

/// A project whose mounts are removed before it is.
pub struct Stage {
    pub project: Project,
    points: Vec<PathBuf>,
}

impl Stage {
    /// An empty project. The test's thread gets a mount table of its own, so that its mounts do
    /// not come and go while another test's launcher reads them.
    pub fn new() -> Self {
        require_guest();
        // SAFETY: only `CLONE_FILES` can break what other threads rely on.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        sh(Path::new("/"), "mount --make-rprivate /");
        Self { project: Project::with(&[]), points: Vec::new() }
    }

    /// The usual [`areas`] project.
    pub fn with_areas() -> Self {
        let stage = Self::new();
        areas::fill(&stage.project);
        stage
    }

    /// Runs `mount` with `arguments` in the workspace, onto the new folder or existing file
    /// `point`, and returns that point's absolute path.
    pub fn mount(&mut self, arguments: &str, point: impl AsRef<Path>) -> String {
        let point = self.project.root().join(point);
        let shown = point.display().to_string();
        self.project
            .sh(&format!("[ -e '{shown}' ] || mkdir -p '{shown}'; mount {arguments} '{shown}'"));
        self.points.push(point);
        shown
    }

    /// Takes over a mount that another command has made.
    pub fn unmount_at_end(&mut self, point: PathBuf) {
        self.points.push(point);
    }

    /// Makes a filesystem with the command `mkfs` and mounts it outside the workspace.
    pub fn format(&mut self, mkfs: &str, name: &str) -> String {
        let image = self.project.beside(&format!("{name}.img")).display().to_string();
        self.project.sh(&format!("truncate -s 320M '{image}'; {mkfs} '{image}'"));
        self.mount(&format!("-o loop '{image}'"), self.project.beside(name))
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        for point in self.points.iter().rev() {
            rustix::mount::unmount(point, rustix::mount::UnmountFlags::DETACH).ok();
        }
    }
}
