//! The backend's errors.

use std::io;
use std::path::PathBuf;

use aya::maps::MapError;
use aya::programs::ProgramError;
use bstr::BString;
use fs_common::maps::{LEVELS, SCOPES};

use crate::cgroup::{CgroupError, CgroupName};
use crate::text::quoted;

/// Why BPF-LSM cannot enforce on this host.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The list of security modules cannot be read.
    #[error("cannot read /sys/kernel/security/lsm; is securityfs mounted?")]
    NoList(#[source] io::Error),
    /// The programs would load and never be called.
    #[error("`bpf` is missing from the kernel's LSM list; boot with lsm={0},bpf")]
    NotActive(String),
    /// The kernel was built without `CONFIG_DEBUG_INFO_BTF`.
    #[error("the kernel has no usable BTF in /sys/kernel/btf/vmlinux")]
    NoBtf(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The kernel is too old, or lacks an option.
    #[error(
        "the kernel's BTF has no {0}; BPF-LSM needs Linux 6.1 or later with CONFIG_SECURITY_PATH"
    )]
    Lacks(String),
    /// The embedded object is damaged.
    #[error("the embedded eBPF object has no usable {0}")]
    Object(&'static str),
    /// The maps could not be made.
    #[error("the kernel refused to load the eBPF maps")]
    Load(#[from] Box<aya::EbpfError>),
    /// A program was refused.
    #[error("the kernel refused to load the program {0}")]
    Program(String, #[source] Box<ProgramError>),
    /// The BPF filesystem could not be used.
    #[error("cannot pin at {0:?}; is the BPF filesystem mounted and writable?")]
    Pin(PathBuf, #[source] Box<dyn std::error::Error + Send + Sync>),
    /// A map could not be used.
    #[error("cannot use an eBPF map")]
    Map(#[from] MapError),
    /// A map could not be mapped.
    #[error("cannot map an eBPF map into memory")]
    Mapping(#[from] rustix::io::Errno),
    /// The proof could not be set up.
    #[error("cannot set up the proof of enforcement")]
    Proof(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The programs are attached and do not decide as they should.
    #[error("the programs are attached, but {0}")]
    Disproved(String),
}

/// Why a cgroup could not be governed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ScopeError {
    /// All slots are taken.
    #[error("too many cgroups are governed already; the limit is {}, half of it for ordinary users", SCOPES - 1)]
    NoSlot,
    /// The storage for automata is used up.
    #[error("the kernel's storage for policies has no room for {0} more bytes")]
    NoRoom(usize),
    /// The cgroup is too deep or its path too long.
    #[error("the cgroup {0} is past the limit of {max} levels and 254 bytes", max = LEVELS - 1)]
    FarCgroup(CgroupName),
    /// It has a scope already.
    #[error("the cgroup {0} is governed already")]
    Taken(CgroupName),
    /// The scope has been removed.
    #[error("the scope is gone")]
    Gone,
    /// Part of the workspace could not be opened.
    #[error("cannot open {}", quoted(.0))]
    Open(BString, #[source] rustix::io::Errno),
    /// The kernel cannot tell two anchors apart.
    #[error("{} has the same inode as another folder or mount of the run", quoted(.0))]
    Ambiguous(BString),
    /// There a refused open would already have emptied the file.
    #[error("{} is on NFS, which truncates a file before BPF-LSM is asked; use Landlock", quoted(.0))]
    Nfs(BString),
    /// There a file and its copy in a snapshot have the same inode number.
    #[error("{} is on bcachefs, where BPF-LSM cannot tell a snapshot from its source; use Landlock", quoted(.0))]
    Bcachefs(BString),
    /// The kernel was built without `CONFIG_DEBUG_INFO_BTF_MODULES`.
    #[error("the kernel has no BTF for btrfs, so its subvolumes cannot be told apart")]
    NoBtrfsTypes,
    /// The `identify` program failed.
    #[error("the kernel cannot identify an open file")]
    Identify(#[source] Option<Box<ProgramError>>),
    /// A map is full, or refused.
    #[error("cannot update an eBPF map")]
    Map(#[from] MapError),
    /// The cgroup could not be looked up.
    #[error(transparent)]
    Cgroup(#[from] CgroupError),
}
