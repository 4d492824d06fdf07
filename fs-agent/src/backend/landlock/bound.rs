//! The unix sockets that the run has bound, which are the ones that it may always reach.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;

use bstr::ByteSlice;
use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::io::Result;

use super::call::Call;
use super::layers::Mark;
use super::lock;
use crate::resolve::{Identity, Status};
use crate::sys::socket::{Realm, realm};

/// How many sockets may wait to be bound where the broker has to keep a copy of each.
const KEPT_MAX: usize = 256;

type AbstractName = (Realm, Vec<u8>);

/// What shows that a name is still the same socket's, and the layers of whoever bound it.
type Binding<T> = (T, Vec<Mark>);

#[derive(Debug)]
pub(super) struct Sockets {
    /// By inode. Each is held, so that its number passes to no outsider's socket.
    files: Mutex<FxHashMap<Identity, Binding<OwnedFd>>>,
    /// By abstract name, with the socket's inode.
    names: Mutex<FxHashMap<AbstractName, Binding<u64>>>,
    /// An abstract name is free for an outsider once its socket is closed. An epoll set shows
    /// which are still open without keeping them so.
    living: OwnedFd,
    kept: Mutex<VecDeque<(Identity, OwnedFd)>>,
}

impl Sockets {
    pub(super) fn new() -> Result<Self> {
        let living = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self {
            files: Mutex::default(),
            names: Mutex::default(),
            living,
            kept: Mutex::default(),
        })
    }

    pub(super) fn note_file(&self, binder: &Call, held: OwnedFd) -> Result<()> {
        let mut files = lock(&self.files);
        if files.len().is_power_of_two() {
            files.retain(|_, (held, _)| Status::of(held).is_ok_and(|file| file.links > 0));
        }
        files.insert(Status::of(&held)?.identity, (held, binder.layer.marks.clone()));
        Ok(())
    }

    pub(super) fn note_name(&self, binder: &Call, name: &[u8], socket: &OwnedFd) -> Result<()> {
        let mut names = lock(&self.names);
        if names.len().is_power_of_two() {
            let living = self.living(binder)?;
            names.retain(|_, (inode, _)| living.contains(inode));
        }
        epoll::add(&self.living, socket, epoll::EventData::new_u64(0), epoll::EventFlags::empty())?;
        let key = (realm(socket.as_fd())?, name.into());
        names.insert(key, (rustix::fs::fstat(socket)?.st_ino, binder.layer.marks.clone()));
        Ok(())
    }

    /// How many of the caller's layers, from the outermost, also hold whoever bound this socket.
    pub(super) fn owners_of_file(&self, caller: &Call, file: &Status) -> usize {
        let files = lock(&self.files);
        files.get(&file.identity).map_or(0, |(_, marks)| caller.layer.shared_depth(marks))
    }

    /// The same for an abstract name as `socket` would look it up. Where the broker cannot see that
    /// socket, a binding of any type counts.
    pub(super) fn owners_of_name(
        &self,
        caller: &Call,
        socket: Option<&OwnedFd>,
        name: &[u8],
    ) -> Result<usize> {
        let wanted = socket.map(|socket| realm(socket.as_fd())).transpose()?;
        let (names, living) = (lock(&self.names), self.living(caller)?);
        let bindings = names.iter().filter(|((realm, bound), (inode, _))| {
            bound == name && wanted.is_none_or(|it| it == *realm) && living.contains(inode)
        });
        Ok(bindings.map(|(_, (_, marks))| caller.layer.shared_depth(marks)).min().unwrap_or(0))
    }

    /// Keeps the broker's copy of a new datagram socket until it is bound or connected.
    pub(super) fn keep(&self, socket: OwnedFd) -> Result<()> {
        let mut kept = lock(&self.kept);
        kept.push_front((Status::of(&socket)?.identity, socket));
        kept.truncate(KEPT_MAX);
        Ok(())
    }

    pub(super) fn take(&self, socket: &Status) -> Option<OwnedFd> {
        let mut kept = lock(&self.kept);
        let at = kept.iter().position(|(identity, _)| *identity == socket.identity)?;
        kept.remove(at).map(|(_, socket)| socket)
    }

    pub(super) fn copy(&self, socket: &Status) -> Option<OwnedFd> {
        let kept = lock(&self.kept);
        kept.iter().find(|(identity, _)| *identity == socket.identity)?.1.try_clone().ok()
    }

    fn living(&self, call: &Call) -> Result<rustc_hash::FxHashSet<u64>> {
        let fd = self.living.as_raw_fd();
        let info = call.broker.procfs.read(call.broker.id, format_args!("fdinfo/{fd}"))?;
        let inodes = info.fields().filter_map(|word| word.strip_prefix(b"ino:")?.to_str().ok());
        Ok(inodes.filter_map(|inode| u64::from_str_radix(inode, 16).ok()).collect())
    }
}
