//! A workspace as some process sees it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_common::automaton::Rights;
use rustix::fs::{Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

use crate::backend::bpf::{Expected, Site, Stream};
use crate::confinement::Confinement;
use crate::credentials::Credentials;
use crate::layout::Layout;
use crate::protocol::{Bytes, Code, Failure};
use crate::text::quoted;

/// The host's first process. The daemon's own mounts are those of a hardened service.
pub const HOST: u32 = 1;
/// Some ten thousand mounts.
const MOUNT_TABLE_MAX: u64 = 2 << 20;

pub struct View {
    pub root: OwnedFd,
    pub layout: Layout,
    pub mount_table: Vec<u8>,
    /// Whose folder the workspace is.
    pub owner: Credentials,
    /// The number of that folder.
    pub inode: u64,
    pub expected: Option<Expected>,
    pub is_host: bool,
    pub is_container: bool,
}

impl View {
    /// Finds `workspace` for the process `pid`, with the rights of `user` if one is given.
    pub fn of(pid: u32, workspace: &Bytes, user: Option<&Credentials>) -> Result<Self, Failure> {
        let (root, mount_table) = mounted(pid)?;
        let unusable = |error: io::Error| {
            Code::Invalid
                .saying(format!("cannot use {} as the workspace: {error}", quoted(&workspace.0)))
        };
        if !workspace.0.starts_with(b"/") {
            return Err(unusable(io::Error::other("the path is not absolute")));
        }
        // The trailing slash makes anything but a folder an error.
        let open = || open_in(root.as_fd(), &[&workspace.0, &b"/"[..]].concat());
        let folder = user.map_or_else(open, |user| user.act(open)?).map_err(unusable)?;
        let path = inside(&root, &folder).map_err(unusable)?;
        let layout =
            Layout::new(path.0, &mount_table).map_err(|error| Code::Invalid.because(error))?;
        let owner = File::from(folder).metadata().map_err(unusable)?;
        let inode = owner.ino();
        let owner = Credentials {
            uid: Uid::from_raw(owner.uid()),
            gid: Gid::from_raw(owner.gid()),
            groups: Vec::new(),
        };
        Ok(Self {
            root,
            layout,
            mount_table,
            owner,
            inode,
            expected: None,
            is_host: pid == HOST,
            is_container: false,
        })
    }

    pub fn site<'a>(&'a self, confinement: &'a Confinement) -> Site<'a> {
        let (layout, root, expected) = (&self.layout, self.root.as_fd(), self.expected.as_ref());
        Site {
            confinement,
            layout,
            root,
            sparse: self.is_host,
            expected,
            is_container: self.is_container,
        }
    }
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Finds `path` as a process with this `root` would.
pub fn open_in(root: BorrowedFd<'_>, path: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let open = || rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    // A rename anywhere makes the kernel give up on `..` inside a root.
    let mut attempts = std::iter::repeat_with(open).take(16);
    Ok(attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or_else(open)?)
}

/// The root and the mount table of a process.
pub fn mounted(pid: u32) -> Result<(OwnedFd, Vec<u8>), Failure> {
    let gone =
        |error: io::Error| Code::NotFound.saying(format!("cannot look at process {pid}: {error}"));
    let root = open_root(pid).map_err(gone)?;
    let mut mount_table = Vec::new();
    let table = File::open(format!("/proc/{pid}/mountinfo"));
    table
        .and_then(|file| file.take(MOUNT_TABLE_MAX).read_to_end(&mut mount_table))
        .map_err(gone)?;
    if mount_table.len() as u64 == MOUNT_TABLE_MAX {
        return Err(Code::Limit.saying(format!("the mount table is past {MOUNT_TABLE_MAX} bytes")));
    }
    Ok((root, mount_table))
}

pub fn open_root(pid: u32) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        format!("/proc/{pid}/root"),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// The path of `file` from `root`.
pub fn inside(root: &OwnedFd, file: &OwnedFd) -> io::Result<Bytes> {
    let [root, file] =
        [root, file].map(|fd| std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())));
    let (root, file) = (root?, file?);
    Ok(Path::new("/").join(file.strip_prefix(root).map_err(io::Error::other)?).as_path().into())
}

/// Whether a process sees other mounts than the host's.
pub fn has_own_mounts(pid: u32) -> bool {
    let [own, host] = [pid, HOST].map(|pid| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok());
    own.is_some() && own != host
}

/// The standard streams of a process.
pub fn streams(pid: u32) -> Vec<Stream> {
    let streams = (0..3).filter_map(|number| {
        let link = format!("/proc/{pid}/fd/{number}");
        // The link's own mode shows how the descriptor was opened.
        let mode = Mode::from_raw_mode(std::fs::symlink_metadata(&link).ok()?.mode());
        let rights = [(Mode::RUSR, Rights::READ), (Mode::WUSR, Rights::WRITE_DATA)];
        let rights = rights.into_iter().filter(|(bit, _)| mode.contains(*bit));
        let file = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        Some(Stream { file, rights: rights.fold(Rights::NONE, |all, (_, right)| all.with(right)) })
    });
    streams.collect()
}
