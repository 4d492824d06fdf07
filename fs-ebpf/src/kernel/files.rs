//! Dentries and files.

use core::marker::PhantomData;

use fs_common::fields::Field;
use fs_common::maps::InodeId;
use fs_common::rules::{Kind, Operation};

use super::read::{Direct, Probed, Reader, copy, field, member, probe};
use crate::maps::Memory;
use crate::verifier::global;

/// A name shorter than this is stored inside its dentry.
pub const SHORT_NAME: usize = 32;

pub(super) const S_IFMT: u16 = 0o170_000;
const S_IFDIR: u16 = 0o040_000;
const S_IFREG: u16 = 0o100_000;
const S_IFLNK: u16 = 0o120_000;
const S_DEAD: u32 = 1 << 4;
const S_ENCRYPTED: u32 = 1 << 14;
const S_CASEFOLD: u32 = 1 << 15;
const DCACHE_DISCONNECTED: u32 = 1 << 5;
const SB_KERNMOUNT: u64 = 1 << 22;
const SB_NOUSER: u64 = 1 << 31;
const BTRFS_MAGIC: u64 = 0x9123_683e;
const PROC_MAGIC: u64 = 0x9fa0;
const DEVPTS_MAGIC: u64 = 0x1cd1;
const EXT4_MAGIC: u64 = 0xef53;
const XFS_MAGIC: u64 = 0x5846_5342;
const TMPFS_MAGIC: u64 = 0x0102_1994;
const RWSEM_WRITER_LOCKED: u32 = 1;
const CGROUP_MAGIC: u64 = 0x0027_e0eb;
const CGROUP2_MAGIC: u64 = 0x6367_7270;
const BPF_FS_MAGIC: u64 = 0xcafe_4a11;

/// A `struct dentry`, read with `R`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Dentry<R>(u64, PhantomData<R>);

impl<R: Reader> Dentry<R> {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn probed(self) -> Dentry<Probed> {
        Dentry::at(self.0)
    }

    /// The dentry itself at the top of a filesystem.
    #[inline(always)]
    pub fn parent(self) -> Self {
        Self::at(field!(R, u64, self.0, DentryParent))
    }

    /// Grows whenever the name or the parent changes, and is odd meanwhile.
    #[inline(always)]
    pub fn sequence(self) -> u32 {
        field!(R, u32, self.0, DentrySequence)
    }

    #[inline(always)]
    pub fn name_length(self) -> usize {
        field!(R, u32, self.0, DentryNameLength) as usize
    }

    /// Fills `bytes` from `start` bytes into the name, and says whether that worked.
    #[inline(always)]
    pub fn copy_name(self, start: usize, bytes: &mut [u8]) -> bool {
        copy(bytes, field!(R, u64, self.0, DentryName) + start as u64)
    }

    /// Never call this directly on a hook's own argument: some verifiers take its inode to be
    /// present, and would remove both the null check and the guard on the load.
    #[inline(always)]
    pub fn inode_number(self) -> u64 {
        field!(R, u64, self.inode(), InodeNumber)
    }

    /// The warning on [`Self::inode_number`] holds here too.
    #[inline(always)]
    pub fn identity(self) -> InodeId {
        self.identity_of(|| self.inode())
    }

    /// The identity of an inode of its filesystem.
    #[inline(always)]
    fn identity_of(self, inode: impl Fn() -> u64) -> InodeId {
        let subvolume = if self.is_on_btrfs() { subvolume_of(&mut inode()) } else { 0 };
        let inode = inode();
        InodeId {
            number: field!(R, u64, inode, InodeNumber),
            device: self.device(),
            generation: field!(R, u32, inode, InodeGeneration),
            series: u64::from(field!(R, u16, inode, InodeMode) & S_IFMT) | subvolume << 16,
        }
    }

    /// Enough of [`Self::identity`] to tell that a dentry's memory has not been given to another.
    #[inline(always)]
    pub fn is_still(self, known: &InodeId) -> bool {
        let inode = self.inode();
        field!(R, u64, inode, InodeNumber) == known.number
            && field!(R, u32, inode, InodeGeneration) == known.generation
    }

    /// Read directly, it must be known to have an inode.
    #[inline(always)]
    pub fn kind(self) -> Kind {
        kind_of(self.mode() as u16)
    }

    /// Read directly, it must be known to have an inode.
    #[inline(always)]
    pub fn mode(self) -> u32 {
        // Other verifiers demand the null check.
        let inode = self.inode();
        if inode == 0 { 0 } else { field!(R, u16, inode, InodeMode).into() }
    }

    /// Whether it has hard links. Read directly, it must be known to have an inode.
    #[inline(always)]
    pub fn has_several_names(self) -> bool {
        let inode = self.inode();
        inode != 0
            && field!(R, u32, inode, InodeLinks) > 1
            && field!(R, u16, inode, InodeMode) & S_IFMT != S_IFDIR
    }

    /// Whether a look-up can find it, which ends when its name is removed.
    #[inline(always)]
    pub fn is_hashed(self) -> bool {
        field!(R, u64, self.0, DentryHashed) != 0
    }

    #[inline(always)]
    pub fn device(self) -> u32 {
        field!(R, u32, self.superblock(), SuperDevice)
    }

    /// The warning on [`Self::inode_number`] holds here too.
    #[inline(always)]
    pub fn generation(self) -> u32 {
        field!(R, u32, self.inode(), InodeGeneration)
    }

    /// Whether this folder's number can come to stand for another path with no further move: a
    /// removed one's is given again, and an encrypted one's name changes with its key.
    #[inline(always)]
    pub fn is_removed_or_encrypted(self) -> bool {
        field!(R, u32, self.inode(), InodeFlags) & (S_DEAD | S_ENCRYPTED) != 0
    }

    /// Not zero while a name in this folder is being made, renamed or removed.
    #[inline(always)]
    pub fn write_lock(self) -> u32 {
        field!(R, u32, self.inode(), InodeLock) & RWSEM_WRITER_LOCKED
    }

    /// Whether only this kernel changes its filesystem, and an inode number there names one folder.
    #[inline(always)]
    pub fn is_moved_only_through_hooks(self) -> bool {
        let magic = field!(R, u64, self.superblock(), SuperMagic);
        magic == EXT4_MAGIC || magic == XFS_MAGIC || magic == TMPFS_MAGIC
    }

    #[inline(always)]
    pub fn is_on_btrfs(self) -> bool {
        field!(R, u64, self.superblock(), SuperMagic) == BTRFS_MAGIC
    }

    #[inline(always)]
    pub fn is_on_procfs(self) -> bool {
        field!(R, u64, self.superblock(), SuperMagic) == PROC_MAGIC
    }

    #[inline(always)]
    pub fn is_on_devpts(self) -> bool {
        field!(R, u64, self.superblock(), SuperMagic) == DEVPTS_MAGIC
    }

    /// Whether it was found by file handle and has no known parent.
    #[inline(always)]
    pub fn is_disconnected(self) -> bool {
        field!(R, u32, self.0, DentryFlags) & DCACHE_DISCONNECTED != 0
    }

    /// Whether it is a pipe, a memfd or the like, on a filesystem that nobody can mount.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        field!(R, u64, self.superblock(), SuperFlags) & (SB_KERNMOUNT | SB_NOUSER) != 0
    }

    /// Whether changing it could move a process out of its cgroup or remove our pins.
    #[inline(always)]
    pub fn controls_confinement(self) -> bool {
        let magic = field!(R, u64, self.superblock(), SuperMagic);
        magic == CGROUP_MAGIC || magic == CGROUP2_MAGIC || magic == BPF_FS_MAGIC
    }

    #[inline(always)]
    fn inode(self) -> u64 {
        field!(R, u64, self.0, DentryInode)
    }

    #[inline(always)]
    fn superblock(self) -> u64 {
        field!(R, u64, self.0, DentrySuper)
    }
}

global! {
    /// Every subvolume numbers its inodes from the same start, and a snapshot keeps generations.
    fn subvolume_of(inode: &mut u64) -> u64, else 0, {
        let Some(offsets) = Memory::get().map(Memory::btrfs).filter(|offsets| offsets.root != 0) else { return 0 };
        let root: u64 = probe(inode.wrapping_add_signed(offsets.root.into()));
        probe(root + u64::from(offsets.id))
    }
}

impl Dentry<Direct> {
    /// The words that hold a name of `length` bytes, which is less than [`SHORT_NAME`].
    #[inline(always)]
    pub fn short_name(self, length: usize, mut store: impl FnMut(usize, u64)) {
        store(0, field!(Direct, u64, self.0, DentryShortName));
        if length > 8 {
            store(1, field!(Direct, u64, self.0, DentryShortName + 8));
            if length > 16 {
                store(2, field!(Direct, u64, self.0, DentryShortName + 16));
                store(3, field!(Direct, u64, self.0, DentryShortName + 24));
            }
        }
    }
}

#[inline(always)]
fn kind_of(mode: u16) -> Kind {
    match mode & S_IFMT {
        S_IFDIR => Kind::Folder,
        S_IFLNK => Kind::Symlink,
        _ => Kind::File,
    }
}

/// A `struct inode` that no dentry has yet.
#[derive(Clone, Copy)]
pub struct Inode(pub u64);

impl Inode {
    #[inline(always)]
    pub fn kind(self) -> Kind {
        kind_of(field!(Probed, u16, self.0, InodeMode))
    }

    #[inline(always)]
    pub fn links(self) -> u32 {
        field!(Probed, u32, self.0, InodeLinks)
    }

    /// Only for a hook's own argument.
    #[inline(always)]
    pub fn generation(self) -> u32 {
        field!(Direct, u32, self.0, InodeGeneration)
    }

    /// `near` is any dentry of its filesystem.
    #[inline(always)]
    pub fn identity(self, near: Dentry<Probed>) -> InodeId {
        near.identity_of(|| self.0)
    }
}

impl Dentry<Probed> {
    /// The first bytes of its name, up to one fewer than [`SHORT_NAME`], and then NULs.
    #[inline(always)]
    pub fn name_start(self) -> [u64; SHORT_NAME / 8] {
        let mut words = [0_u64; SHORT_NAME / 8];
        // SAFETY: the words hold this many bytes, and any bytes are valid words.
        let bytes =
            unsafe { core::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), SHORT_NAME) };
        super::copy_text(bytes, field!(Probed, u64, self.0, DentryName));
        words
    }

    /// How many names the file has. Zero if there is no file.
    #[inline(always)]
    pub fn links(self) -> u32 {
        Inode(self.inode()).links()
    }

    #[inline(always)]
    pub fn owner(self) -> u32 {
        field!(Probed, u32, self.inode(), InodeOwner)
    }

    #[inline(always)]
    pub fn is_regular(self) -> bool {
        self.mode() as u16 & S_IFMT == S_IFREG
    }

    #[inline(always)]
    pub fn ignores_case(self) -> bool {
        field!(Probed, u32, self.inode(), InodeFlags) & S_CASEFOLD != 0
    }

    /// Whether any folder of its filesystem could ignore case.
    #[inline(always)]
    pub fn may_ignore_case(self) -> bool {
        member::<{ Field::SuperEncoding.marker() }>(0) != 0
            && field!(Probed, u64, self.superblock(), SuperEncoding) != 0
    }
}

/// A hook's `struct path`.
#[derive(Clone, Copy)]
pub struct Path(pub u64);

impl Path {
    #[inline(always)]
    pub fn dentry(self) -> Dentry<Direct> {
        Dentry::at(field!(Direct, u64, self.0, PathDentry))
    }
}

const FMODE_READ: u32 = 1;
const FMODE_CREATED: u32 = 1 << 20;
const FMODE_NOACCOUNT: u32 = 1 << 29;
const O_ACCMODE: u32 = 3;
const O_EXEC: u32 = 0x20;
const O_TRUNC: u32 = 0o1000;
const O_PATH: u32 = 0o10_000_000;

/// A hook's `struct file`.
#[derive(Clone, Copy)]
pub struct File(pub u64);

impl File {
    #[inline(always)]
    pub fn dentry(self) -> Dentry<Direct> {
        Dentry::at(field!(Direct, u64, self.0, FileDentry))
    }

    /// Goes by the flags, not the mode: access mode 3 and a read-only `O_TRUNC` are writes too.
    #[inline(always)]
    pub fn is_for_writing(self) -> bool {
        self.flags() & (O_ACCMODE | O_TRUNC) != 0
    }

    #[inline(always)]
    pub fn is_for_reading(self) -> bool {
        self.mode() & FMODE_READ != 0
    }

    #[inline(always)]
    pub fn is_path_only(self) -> bool {
        self.flags() & O_PATH != 0
    }

    /// Whether this open made the file.
    #[inline(always)]
    pub fn is_new(self) -> bool {
        self.mode() & FMODE_CREATED != 0
    }

    /// Whether overlayfs is opening the real file under the overlay's own path, as Linux 6.1 does.
    #[inline(always)]
    pub fn is_overlay_echo(self) -> bool {
        self.mode() & FMODE_NOACCOUNT != 0
            && field!(Direct, u64, self.0, FileInode) != self.dentry().inode()
    }

    /// The operation that opening it amounts to.
    #[inline(always)]
    pub fn operation(self) -> Operation {
        if self.is_for_writing() {
            Operation::Write
        } else if self.flags() & O_EXEC != 0 {
            Operation::Execute
        } else if self.dentry().probed().kind() == Kind::Folder {
            Operation::List
        } else {
            Operation::Read
        }
    }

    #[inline(always)]
    fn flags(self) -> u32 {
        field!(Direct, u32, self.0, FileFlags)
    }

    #[inline(always)]
    fn mode(self) -> u32 {
        field!(Direct, u32, self.0, FileMode)
    }
}

const ATTR_MODE: u32 = 1;
const ATTR_OWNER: u32 = 1 << 1 | 1 << 2;
const ATTR_SIZE: u32 = 1 << 3;
const ATTR_TIMES: u32 = 1 << 4 | 1 << 5;
const ATTR_FORCE: u32 = 1 << 9;
const ATTR_FILE: u32 = 1 << 13;

/// A hook's `struct iattr`.
#[derive(Clone, Copy)]
pub struct Attributes(pub u64);

impl Attributes {
    /// Whether the mode in them is the one that `file` has.
    #[inline(always)]
    pub fn keep_mode_of(self, file: Dentry<Probed>) -> bool {
        u32::from(field!(Direct, u16, self.0, AttributesMode)) == file.mode()
    }

    /// `None` for the effects of a descriptor that was judged when it was opened: truncation, and
    /// the loss of set-id bits on a write.
    #[inline(always)]
    pub fn operation(self) -> Option<Operation> {
        let valid = field!(Direct, u32, self.0, AttributesValid);
        if valid & ATTR_SIZE != 0 {
            (valid & ATTR_FILE == 0).then_some(Operation::Truncate)
        } else if valid & ATTR_FORCE != 0 {
            None
        } else if valid & ATTR_TIMES != 0 {
            Some(Operation::Utimes)
        } else if valid & (ATTR_MODE | ATTR_OWNER) == ATTR_MODE {
            Some(Operation::Chmod)
        } else {
            Some(Operation::Chown)
        }
    }
}
