//! Tasks, their cgroups and their sockets.

use aya_ebpf::helpers::generated::bpf_get_current_task;
use fs_common::fields::Field;

use super::files::Dentry;
use super::mounts::Mounts;
use super::read::{Probed, Reader, field, member, probe};

const CAP_SYS_MODULE: u32 = 1 << 16;
const CAP_SYS_RAWIO: u32 = 1 << 17;
const CAP_SYS_ADMIN: u32 = 1 << 21;

/// A `struct task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task() })
    }

    /// Whether it acts with `CAP_SYS_ADMIN` over the whole host, as a container runtime does.
    #[inline(always)]
    pub fn is_host_root(self) -> bool {
        let cred = field!(Probed, u64, self.0, TaskCred);
        field!(Probed, u32, cred, CredEffective) & CAP_SYS_ADMIN != 0 && is_of_host(cred)
    }

    /// Whether a runtime has put it in a container, and left it the means to be the host's root.
    /// The runtime is its parent, and stays outside.
    #[inline(always)]
    pub fn enters_privileged_container(self) -> bool {
        let cred = field!(Probed, u64, self.0, TaskCred);
        field!(Probed, u32, cred, CredBounding) & (CAP_SYS_ADMIN | CAP_SYS_MODULE | CAP_SYS_RAWIO)
            != 0
            && is_of_host(cred)
            && self.mounts() != Self(field!(Probed, u64, self.0, TaskParent)).mounts()
    }

    #[inline(always)]
    pub fn mounts(self) -> Mounts {
        Mounts(field!(Probed, u64, field!(Probed, u64, self.0, TaskProxy), ProxyMounts))
    }

    /// Whether the kernel has lent it root's credentials, as overlayfs does for its layers. Core
    /// dumps and `io_uring` lend credentials too, but only the task's own.
    #[inline(always)]
    pub fn is_lent_root(self) -> bool {
        field!(Probed, u64, self.0, TaskCred) != field!(Probed, u64, self.0, TaskRealCred)
            && self.is_host_root()
    }

    /// The user as whom it owns files.
    #[inline(always)]
    pub fn file_user(self) -> u32 {
        field!(Probed, u32, field!(Probed, u64, self.0, TaskCred), CredFileUser)
    }

    /// How many pid namespaces it is below the host's.
    #[inline(always)]
    pub fn nesting(self) -> u32 {
        field!(Probed, u32, field!(Probed, u64, self.0, TaskPid), PidLevel)
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(field!(Probed, u64, field!(Probed, u64, self.0, TaskCgroups), SetCgroup))
    }
}

/// Whether a `struct cred` is of the first user namespace.
#[inline(always)]
fn is_of_host(cred: u64) -> bool {
    field!(Probed, u32, field!(Probed, u64, cred, CredNamespace), NamespaceLevel) == 0
}

/// A `struct cgroup`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Cgroup(pub u64);

impl Cgroup {
    /// Within no other.
    pub const NONE: Self = Self(0);

    /// Whether this is the cgroup `id`, which is `level` levels below the root, or is inside it.
    #[inline(always)]
    pub fn is_within(self, level: u32, id: u64) -> bool {
        if self.0 == 0 || field!(Probed, u32, self.0, CgroupLevel) < level {
            return false;
        }
        let ancestors = member::<{ Field::CgroupAncestors.marker() }>(self.0);
        Self(probe(ancestors + u64::from(level) * 8)).id() == id
    }

    #[inline(always)]
    pub fn id(self) -> u64 {
        field!(Probed, u64, field!(Probed, u64, self.0, CgroupNode), NodeId)
    }

    /// Whether it is in the version 2 tree. The older trees number their cgroups separately.
    #[inline(always)]
    pub fn is_unified(self) -> bool {
        field!(Probed, u32, field!(Probed, u64, self.0, CgroupRoot), RootHierarchy) == 0
    }
}

/// The `struct sock` of a unix socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sock(pub u64);

impl Sock {
    /// The sock of a `struct socket`.
    #[inline(always)]
    pub fn of(socket: u64) -> Self {
        Self(field!(Probed, u64, socket, SocketSock))
    }

    #[inline(always)]
    pub fn peer(self) -> Self {
        Self(field!(Probed, u64, self.0, UnixPeer))
    }

    #[inline(always)]
    pub fn is_bound(self) -> bool {
        field!(Probed, u64, self.0, UnixAddress) != 0
    }

    /// Null for an abstract name.
    #[inline(always)]
    pub fn dentry(self) -> Dentry<Probed> {
        Dentry::at(field!(Probed, u64, self.0, UnixDentry))
    }

    /// The cgroup of the task that made it.
    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(field!(Probed, u64, self.0, SockCgroup))
    }
}
