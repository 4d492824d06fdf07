//! The maps that the daemon fills and the programs read.

use bytemuck::{Pod, Zeroable};

use crate::automaton::{Rights, State};

/// The version of these layouts and of [`crate::record`]. It is part of the pins' path.
pub const FORMAT: u32 = 1;

/// Cgroups are governed down to one less than this many levels below the root.
pub const LEVELS: u32 = 64;
/// The size of the cgroup index.
pub const BUCKETS: usize = 1 << 17;
/// What each governed cgroup adds to its bucket. The bits below hold the slot of one of them.
pub const BUCKET_UNIT: u32 = 1 << 16;
/// The number of scope slots. Slot 0 stands for none.
pub const SCOPES: usize = 1 << 14;
/// The words of storage for all automata.
pub const WORDS: usize = 1 << 24;
/// The words that one table of byte classes takes.
pub const CLASS_WORDS: usize = 256 / 4;
/// The most anchors of all scopes together.
pub const ANCHORS: u32 = 1 << 19;
/// The folders that can be remembered.
pub const FOLDERS: usize = 1 << 14;
/// The size of the ring buffer.
pub const RING_BYTES: u32 = 1 << 24;
/// The files of all runs together that can be remembered as a run's own.
pub const MADE_FILES: u32 = 1 << 17;

/// In [`Shared::words`], the bit of each of these rights is set where the right is missing. A table
/// that leaves them all clear makes no use of [`crate::ownership`].
pub const INVERTED_RIGHTS: Rights = Rights::OWNERSHIP;

/// An inode as the kernel sees it; `stat` differs on btrfs and overlayfs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct InodeId {
    /// `i_ino`.
    pub number: u64,
    /// The superblock's `s_dev`.
    pub device: u32,
    /// `i_generation`, which tells apart reused numbers.
    pub generation: u32,
    /// What else the number is counted within: the file type, since overlayfs numbers folders and
    /// files separately, and above that the btrfs subvolume.
    pub series: u64,
}

/// The key of the anchor map.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AnchorKey {
    /// The anchor.
    pub inode: InodeId,
    /// The scope's [`Scope::anchors`].
    pub set: u64,
}

/// A cgroup's path from the root, padded with NUL: the key of the map of scopes that pass to a
/// cgroup made anew under the same name, as a restarted container's is.
pub type CgroupPath = [u8; 256];

/// Which rules govern a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Area(pub u16);

impl Area {
    /// None can: the file is refused.
    pub const NAMELESS: Self = Self(0);
    /// The policy.
    pub const WORKSPACE: Self = Self(1);
    /// The rules for all else.
    pub const OUTSIDE: Self = Self(2);
}

/// Where the automaton starts for the files beneath an inode, or has come to on its way down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Anchor {
    /// The state of the anchor's own path, as an index into [`Shared::words`].
    pub state: State,
    /// Where in [`Shared::words`] that automaton's byte classes are.
    pub classes: u32,
    /// Which automaton that is.
    pub area: Area,
    /// The names that `state` has been taken down.
    pub depth: u8,
    /// What is known of the folder that they lead to. Zero if nothing is.
    pub class: u8,
    /// The daemon's number for the anchor's path, which records repeat.
    pub name: u32,
}

impl Anchor {
    /// In `class`: nothing in the folder is an anchor.
    pub const PLAIN: u8 = 1;
    /// In `class`: the folder has no anchor, and is left to a container's own mounts.
    pub const OPEN: u8 = 2;
    /// In `class`: the folder is below an anchor, and may hold others.
    pub const MIXED: u8 = 3;
}

/// An entry in the programs' memory of folders. Only they use it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Remembered {
    /// Odd while the entry is being written.
    pub version: u64,
    /// The address of the folder's dentry.
    pub dentry: u64,
    /// Its inode number.
    pub number: u64,
    /// Its filesystem.
    pub device: u32,
    /// Its generation, since a filesystem that is mounted anew may repeat all three.
    pub generation: u32,
    /// [`Shared::moves`] when it was walked to.
    pub moves: u64,
    /// [`Scope::anchors`] then.
    pub anchors: u64,
    /// Where it is.
    pub folder: Anchor,
}

/// One cgroup's confinement. While it is live, it changes only one aligned word at a time.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Scope {
    /// The cgroup's id.
    pub cgroup: u64,
    /// How far below the root the cgroup is.
    pub level: u32,
    /// [`Scope::GOVERNS_HOST`] and the others.
    pub flags: u32,
    /// Names the scope in records. Never reused, unlike the slot; 0 in a free slot.
    pub serial: u64,
    /// The set of anchors in force. Storing another swaps the whole policy at once.
    pub anchors: u64,
    /// The address that the workspace root's dentry had; a match is checked against `root`. Zero
    /// if the workspace holds other anchors, which a walk straight to the root would miss.
    pub root_dentry: u64,
    /// The workspace root.
    pub root: InodeId,
    /// Its anchor.
    pub start: Anchor,
    /// The standard streams that the run inherited.
    pub streams: [InodeId; 3],
    /// The access that each of them has.
    pub stream_rights: [Rights; 3],
    /// Refusals recorded since `burst_start`.
    pub burst: u32,
    /// The ring's position when the scope last had no record waiting in a crowded ring.
    pub burst_start: u64,
    /// Refusals that found no room in the ring. Wraps.
    pub lost_refusals: u32,
    /// Changes that found no room in the ring. Wraps.
    pub lost_changes: u32,
    /// The bit at [`filter_bit`] is set for every anchor, which spares most folders a look-up.
    pub filter: [u8; 256],
    /// With [`Scope::STARTS_CONTAINERS`], the root of the mount that holds the workspace. While it is
    /// half written, no container starts.
    pub holder: InodeId,
    /// The [`path_hash`] of where a container must have that mount. Zero if it may be anywhere.
    pub holder_path: u64,
    /// Brings the size to a power of two, so that a slot is found with a shift.
    pub padding: [u8; 40],
}

impl Scope {
    /// What has no anchor is refused, not left to a container's own mounts.
    pub const GOVERNS_HOST: u32 = 1;
    /// Everything is refused.
    pub const REVOKED: u32 = 1 << 1;
    /// One of the filesystems can have folders that ignore case.
    pub const MAY_FOLD: u32 = 1 << 2;
    /// Nothing is recorded.
    pub const SILENT: u32 = 1 << 3;
    /// A runtime may mount in the workspace, and its mounts are checked before it enters them.
    pub const STARTS_CONTAINERS: u32 = 1 << 4;
    /// No program starts in a container that is privileged.
    pub const REFUSES_PRIVILEGED: u32 = 1 << 5;
}

const _: () = assert!(size_of::<Scope>() == 512);

/// What the `identify` program found out about one of the daemon's descriptors.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Identity {
    /// The inode.
    pub inode: InodeId,
    /// The address of the dentry.
    pub dentry: u64,
    /// Not zero if its filesystem can have folders that ignore case.
    pub may_fold: u32,
    /// Not zero if it is on btrfs.
    pub on_btrfs: u32,
    /// How many pid namespaces the daemon is below the first, as the container runtime is too.
    pub nesting: u64,
}

/// Where btrfs keeps the id of an inode's subvolume. It may be a module that is loaded after the
/// programs, so the daemon fills this in when it first meets the filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BtrfsOffsets {
    /// From a `struct inode` to the `root` pointer of the `struct btrfs_inode` around it.
    pub root: i32,
    /// Of `root_key.objectid` in a `struct btrfs_root`.
    pub id: u32,
}

/// The one value of the main map, which the daemon maps into its memory.
#[repr(C)]
pub struct Shared {
    /// Bit `n` is set if a cgroup `n` levels below the root has a scope.
    pub levels: u64,
    /// A random number that tells these maps from those of another boot.
    pub instance: u64,
    /// The last number given out as a serial or to a set of anchors.
    pub last_number: u64,
    /// Not zero where [`Remembered`] entries can be used.
    pub remembers: u64,
    /// Zero until an anchor is on btrfs.
    pub btrfs: BtrfsOffsets,
    /// The latest answer of the `identify` program.
    pub identity: Identity,
    /// For each [`bucket`], how many governed cgroups it has (see [`BUCKET_UNIT`]). This settles
    /// nearly every task without the hash map from cgroup to slot.
    pub buckets: [u32; BUCKETS],
    /// How often a folder has been renamed or removed on the host. It is far from the words that
    /// every task reads.
    pub moves: u64,
    /// The memory of folders.
    pub folders: [Remembered; FOLDERS],
    /// The slots.
    pub scopes: [Scope; SCOPES],
    /// Automata, each as its size, its byte classes and its rows. The spare words at the end let the
    /// verifier see that classes at any index are in bounds.
    pub words: [u32; WORDS + CLASS_WORDS],
}

/// The bucket of a cgroup id.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "the shift leaves only a few bits")]
pub const fn bucket(cgroup: u64) -> usize {
    (cgroup.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKETS.ilog2())) as usize
}

/// The hash of a path with one more name in front, of which `start` holds the first bytes and then
/// NULs. The hash of `/` is zero.
#[inline]
pub fn path_hash(rest: u64, length: usize, start: [u64; 4]) -> u64 {
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    start.into_iter().fold(mix(rest, length as u64), mix)
}

/// The byte and the mask of an inode number in [`Scope::filter`].
#[inline]
pub const fn filter_bit(number: u64) -> (usize, u8) {
    // Filesystems put folders at the start of inode groups, so the low bits alone repeat.
    let hash = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53;
    ((hash >> 3) as usize, 1 << (hash & 7))
}
