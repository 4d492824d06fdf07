//! Gives every file one name, however it was reached.
//!
//! A file is named from the nearest *anchor* above it in its own filesystem: the workspace root or
//! the root of a mount. A bind mount of a folder that already has a name is not an anchor, so it
//! cannot give a denied file a second, allowed name. The kernel finds the anchor by walking up
//! dentries; [`Layout::locate`] finds the same one from the mount table.

#![forbid(unsafe_code)]

mod case;
mod mounts;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use rustc_hash::FxHashSet;

pub use self::mounts::Mount;
pub(crate) use self::mounts::parse as mounts;

/// The name by which a file is judged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// Inside the workspace: a relative path, empty for the root.
    Workspace(BString),
    /// Outside it: an absolute path.
    Host(BString),
}

impl Place {
    /// The path, with `.` for the workspace root.
    pub fn path(&self) -> &BStr {
        match self {
            Self::Workspace(path) if path.is_empty() => b".".as_bstr(),
            Self::Workspace(path) | Self::Host(path) => path.as_bstr(),
        }
    }

    /// The place of the relative path `rest` inside this folder.
    #[must_use]
    pub fn join(&self, rest: &[u8]) -> Self {
        match self {
            Self::Workspace(path) => Self::Workspace(join(path, rest)),
            Self::Host(path) => Self::Host(join(path, rest)),
        }
    }
}

/// Why the layout of a workspace could not be worked out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// The workspace is missing or is not a folder.
    #[error("cannot use {0:?} as the workspace")]
    Workspace(PathBuf, #[source] io::Error),
    /// `/proc` is not there.
    #[error("cannot read the mount table in /proc")]
    MountTable(#[source] io::Error),
    /// The mount table is not in the kernel's format.
    #[error("the mount table has a malformed line: {0:?}")]
    BadMountLine(BString),
    /// The process has changed its root to a folder that is not a mount.
    #[error("no mount holds the workspace {0:?}; inside a chroot, bind-mount its root first")]
    NoMount(BString),
    /// Globs cannot cover every spelling of a name.
    #[error(
        "{point:?} is on a {kind} filesystem that ignores case, where `.ENV` would open a denied \
         `.env`; keep the project on one that does not, such as a Docker volume"
    )]
    CaseInsensitive {
        /// Where it is mounted.
        point: BString,
        /// Its type.
        kind: BString,
    },
    /// A filesystem of the workspace might ignore case.
    #[error("cannot tell whether the filesystem at {0:?} ignores case")]
    UnknownCase(BString, #[source] io::Error),
}

/// A folder from which the files beneath it in the same filesystem are named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Anchor {
    /// An absolute path that reaches it.
    pub path: BString,
    /// Its own name. `None` for an overlay made of workspace folders, where all is refused.
    pub place: Option<Place>,
    device: BString,
    /// Its path from the root of its filesystem.
    root: BString,
}

/// A workspace and the mounts around it, as they were at launch.
#[derive(Clone, Debug)]
pub struct Layout {
    workspace: BString,
    mounts: Vec<Mount>,
    /// Deepest first.
    anchors: Vec<Anchor>,
    fixed: FxHashSet<Place>,
}

impl Layout {
    /// The layout of `workspace` as this process sees it.
    ///
    /// # Errors
    /// If the workspace is not a folder, `/proc` cannot be read, or [`Self::new`] fails.
    pub fn here(workspace: &Path) -> Result<Self, LayoutError> {
        // The trailing slash makes anything but a folder an error.
        let root = workspace.join("").canonicalize();
        let root = root.map_err(|error| LayoutError::Workspace(workspace.into(), error))?;
        // The file gives no size, and the kernel starts afresh at each small read.
        let mut mountinfo = Vec::with_capacity(16 << 10);
        let read =
            File::open("/proc/self/mountinfo").and_then(|mut it| it.read_to_end(&mut mountinfo));
        read.map_err(LayoutError::MountTable)?;
        Self::new(root.into_os_string().into_vec().into(), &mountinfo)
    }

    /// The layout of `workspace`, an absolute path with no links in it, under this mount table.
    ///
    /// # Errors
    /// If the table is malformed, or a filesystem of the workspace ignores case.
    pub fn new(workspace: BString, mountinfo: &[u8]) -> Result<Self, LayoutError> {
        let mounts = mounts::parse(mountinfo)?;
        let Some((home, rest)) = mounts::holding(&mounts, &workspace) else {
            return Err(LayoutError::NoMount(workspace));
        };
        let inner = |mount: &&Mount| below(&workspace, &mount.point).is_some();
        let root = Anchor {
            path: workspace.clone(),
            place: Some(Place::Workspace(BString::default())),
            device: home.device.clone(),
            root: join(&home.root, rest),
        };
        let mut order: Vec<&Mount> = mounts.iter().collect();
        order.sort_by_key(|mount| (!inner(mount), depth(&mount.root), depth(&mount.point)));
        let mut layout = Self {
            workspace,
            mounts: Vec::new(),
            anchors: Vec::new(),
            fixed: FxHashSet::default(),
        };
        layout.add(root.clone());
        for mount in order {
            layout.consider(mount, &root);
        }
        layout.mounts = mounts;
        if let Some(mount) = layout.workspace_mounts().find(|mount| mount.ignores_case()) {
            let (point, kind) = (mount.point.clone(), mount.kind.clone());
            return Err(LayoutError::CaseInsensitive { point, kind });
        }
        layout.fixed = layout.fixed_paths().filter_map(|path| layout.locate(path)).collect();
        Ok(layout)
    }

    /// The workspace root's absolute path.
    pub fn workspace(&self) -> &Path {
        Path::new(std::ffi::OsStr::from_bytes(&self.workspace))
    }

    /// The visible mounts, deepest first.
    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// The mounts that hold files of the workspace.
    pub fn workspace_mounts(&self) -> impl Iterator<Item = &Mount> {
        let inner =
            self.mounts.iter().filter(|mount| below(&self.workspace, &mount.point).is_some());
        inner.chain(mounts::holding(&self.mounts, &self.workspace).map(|(home, _)| home))
    }

    /// The folders in which an overlay keeps the workspace's files.
    pub fn workspace_layers(&self) -> impl Iterator<Item = BString> {
        self.workspace_mounts().flat_map(|mount| {
            let inside =
                join(&mount.root, below(&mount.point, &self.workspace).unwrap_or_default());
            let inside = inside.trim_start_with(|char| char == '/').to_owned();
            mount.layers().filter(|it| it.starts_with(b"/")).map(move |layer| join(&layer, &inside))
        })
    }

    /// The anchors, the workspace root among them.
    pub fn anchors(&self) -> &[Anchor] {
        &self.anchors
    }

    /// The absolute paths of the anchors and of the folders above them, with repeats. Moving one
    /// would rename the files beneath it behind the policy's back.
    pub fn fixed_paths(&self) -> impl Iterator<Item = &[u8]> {
        let paths = self.anchors.iter().map(|anchor| anchor.path.as_bytes());
        paths.flat_map(|path| ancestors(path).chain([path]))
    }

    /// Whether `place` is one of [`Self::fixed_paths`].
    pub fn is_fixed(&self, place: &Place) -> bool {
        self.fixed.contains(place)
    }

    /// The name of the file at `path`, which is absolute and holds no links, `.` or `..`.
    /// `None` if it has none, and must be refused.
    pub fn locate(&self, path: &[u8]) -> Option<Place> {
        let (mount, rest) = mounts::holding(&self.mounts, path)?;
        self.name(&mount.device, &join(&mount.root, rest))
    }

    fn name(&self, device: &[u8], root: &[u8]) -> Option<Place> {
        let mut same_device = self.anchors.iter().filter(|anchor| anchor.device == device);
        let (anchor, rest) =
            same_device.find_map(|anchor| Some((anchor, below(&anchor.root, root)?)))?;
        Some(anchor.place.as_ref()?.join(rest))
    }

    /// Makes `mount` an anchor, unless its files already have a better name.
    fn consider(&mut self, mount: &Mount, workspace: &Anchor) {
        let holds_workspace =
            mount.device == workspace.device && below(&mount.root, &workspace.root).is_some();
        let place = match below(&self.workspace, &mount.point) {
            Some(rest) if !holds_workspace => Place::Workspace(rest.into()),
            _ => Place::Host(mount.point.clone()),
        };
        match (self.name(&mount.device, &mount.root), &place) {
            (Some(Place::Workspace(_)), _) => return,
            (Some(Place::Host(known)), Place::Host(new)) if depth(&known) <= depth(new) => return,
            _ => {}
        }
        let mirrors_workspace = !holds_workspace
            && mount.point != "/"
            && mount.layers().any(|layer| {
                layer.starts_with(b"/")
                    && below(&self.workspace, &layer).or(below(&layer, &self.workspace)).is_some()
            });
        self.add(Anchor {
            path: mount.point.clone(),
            place: (!mirrors_workspace).then_some(place),
            device: mount.device.clone(),
            root: mount.root.clone(),
        });
    }

    fn add(&mut self, anchor: Anchor) {
        let at = self.anchors.partition_point(|other| other.root.len() >= anchor.root.len());
        self.anchors.insert(at, anchor);
    }
}

/// The rest of `path` if it is the absolute `folder` or lies beneath it.
pub(crate) fn below<'a>(folder: &[u8], path: &'a [u8]) -> Option<&'a BStr> {
    let folder = folder.strip_suffix(b"/").unwrap_or(folder);
    // Most paths fail here, before any text is compared.
    let (start, rest) = path.split_at_checked(folder.len())?;
    let rest = if rest.is_empty() { rest } else { rest.strip_prefix(b"/")? };
    (start == folder).then(|| rest.as_bstr())
}

fn join(folder: &[u8], rest: &[u8]) -> BString {
    let bare = folder.is_empty() || rest.is_empty() || folder.ends_with(b"/");
    [folder, if bare { b"" } else { b"/" }, rest].concat().into()
}

/// The folders above the absolute `path`, from `/` down.
fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.find_iter("/").map(|at| &path[..at.max(1)]).filter(|above| above.len() < path.len())
}

fn depth(path: &[u8]) -> usize {
    ancestors(path).count()
}
