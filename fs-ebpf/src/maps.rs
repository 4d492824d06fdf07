//! The maps, and bounded access to them.

use core::arch::asm;
use core::mem::offset_of;
use core::ptr::NonNull;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, RingBuf};
use fs_common::automaton::{Rights, State, Table};
use fs_common::maps::{
    self, Anchor, AnchorKey, BtrfsOffsets, CgroupPath, Identity, InodeId, Remembered, Scope, Shared,
};

use crate::verifier::opaque;

#[map]
static SHARED: Array<Shared> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
pub static ANCHORS: HashMap<AnchorKey, Anchor> =
    HashMap::with_max_entries(maps::ANCHORS, BPF_F_NO_PREALLOC);

/// From cgroup id to slot. Preallocated, so that following a new cgroup cannot fail.
#[map]
pub static CGROUPS: HashMap<u64, u32> = HashMap::with_max_entries(2 * maps::SCOPES as u32, 0);

#[map]
pub static PATHS: HashMap<CgroupPath, u32> =
    HashMap::with_max_entries(maps::SCOPES as u32, BPF_F_NO_PREALLOC);

#[map]
pub static RECORDS: RingBuf = RingBuf::with_byte_size(maps::RING_BYTES, 0);

/// A file, and a run that counts it as its own.
#[repr(C)]
pub struct Made {
    pub inode: InodeId,
    pub serial: u64,
}

/// When it is full, the run loses the file that has gone unused the longest.
#[map]
pub static MADE: LruHashMap<Made, u8> = LruHashMap::with_max_entries(maps::MADE_FILES, 0);

/// The size of the next three maps, whose entries soon stop mattering.
const RECENT: u32 = 1 << 14;

/// The dentries at which a run is about to make a file that must be remembered.
#[map]
pub static CREATING: LruHashMap<u64, u8> = LruHashMap::with_max_entries(RECENT, 0);

/// The dentries of hard links that a run is about to remove, and which files they stand for.
#[map]
pub static REMOVING: LruHashMap<u64, u64> = LruHashMap::with_max_entries(RECENT, 0);

/// A filesystem, as it is among one state of a namespace's mounts, for one set of anchors.
#[repr(C)]
pub struct MountedDevice {
    pub namespace: u64,
    pub event: u64,
    pub anchors: u64,
    pub device: u64,
}

/// The results of [`crate::late_mounts`].
#[map]
pub static LATE_MOUNTS: LruHashMap<MountedDevice, u32> = LruHashMap::with_max_entries(RECENT, 0);

/// The value for `key`, unless it has been pushed out.
#[inline(always)]
pub fn get_recent<K, V: Copy>(map: &LruHashMap<K, V>, key: &K) -> Option<V> {
    // SAFETY: an entry that is reused meanwhile still holds a number.
    unsafe { map.get(key) }.copied()
}

/// The value for `key`.
#[inline(always)]
pub fn get<K, V: Copy>(map: &HashMap<K, V>, key: &K) -> Option<V> {
    // SAFETY: no entry is ever replaced, and one is removed only when it no longer matters.
    unsafe { map.get(key) }.copied()
}

#[inline(always)]
fn add(counter: *mut u32, amount: u32) {
    // SAFETY: an atomic addition; the verifier checks that the counter is in a map.
    unsafe {
        asm!("lock *(u32 *)({0} + 0) += {1}", in(reg) counter, in(reg) u64::from(amount), options(nostack));
    }
}

/// The main map.
#[derive(Clone, Copy)]
pub struct Memory(NonNull<Shared>);

impl Memory {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        SHARED.get_ptr_mut(0).and_then(NonNull::new).map(Self)
    }

    #[inline(always)]
    fn shared(self) -> &'static Shared {
        // SAFETY: the map outlives the program. The daemon changes single aligned words of what
        // is in use, and either value of such a word is a consistent state.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn levels(self) -> u64 {
        self.shared().levels
    }

    #[inline(always)]
    pub fn moves(self) -> &'static u64 {
        &self.shared().moves
    }

    #[inline(always)]
    pub fn remembers(self) -> bool {
        self.shared().remembers != 0
    }

    /// The one entry that may hold the folder with this inode `number`, for a set of `anchors`.
    #[inline(always)]
    pub fn remembered(self, number: u64, anchors: u64) -> *mut Remembered {
        let index = maps::bucket(number ^ anchors << 32) / (maps::BUCKETS / maps::FOLDERS);
        // SAFETY: the index is in bounds.
        let entry = unsafe { &raw mut (*self.0.as_ptr()).folders[index] };
        opaque(entry as usize) as *mut Remembered
    }

    /// See [`Identity::nesting`].
    #[inline(always)]
    pub fn nesting(self) -> u64 {
        self.shared().identity.nesting
    }

    #[inline(always)]
    pub fn btrfs(self) -> BtrfsOffsets {
        self.shared().btrfs
    }

    #[inline(always)]
    pub fn bucket(self, cgroup: u64) -> u32 {
        self.shared().buckets[maps::bucket(cgroup)]
    }

    #[inline(always)]
    pub fn scope(self, slot: u32) -> &'static Scope {
        &self.shared().scopes[opaque(slot as usize) % maps::SCOPES]
    }

    /// The automaton whose byte classes are at the word `classes`.
    #[inline(always)]
    pub fn automaton(self, classes: u32) -> Automaton {
        let words = &self.shared().words;
        let start = &words[classes as usize % maps::WORDS];
        // Opaque, or the compiler adds the offset of `words` again for every use.
        Automaton {
            words: opaque(words.as_ptr() as usize) as *const Words,
            classes: opaque(core::ptr::from_ref(start) as usize) as *const Classes,
        }
    }

    #[inline(always)]
    pub fn set_identity(self, identity: Identity) {
        // SAFETY: the daemon runs `identify` from one thread at a time, and reads this afterwards.
        unsafe { (*self.0.as_ptr()).identity = identity };
    }

    /// Counts a refusal or a change that the ring had no room for.
    #[inline(always)]
    pub fn count_lost(self, slot: u32, refusal: bool) {
        let counter = if refusal {
            offset_of!(Scope, lost_refusals)
        } else {
            offset_of!(Scope, lost_changes)
        };
        add(self.scope_pointer(slot).wrapping_byte_add(counter).cast(), 1);
    }

    /// Counts `cgroup` into its bucket, or out of it.
    #[inline(always)]
    pub fn count_in_bucket(self, cgroup: u64, change: i32) {
        // SAFETY: the index is in bounds.
        let bucket = unsafe { &raw mut (*self.0.as_ptr()).buckets[maps::bucket(cgroup)] };
        add(bucket, maps::BUCKET_UNIT.wrapping_mul(change.cast_unsigned()));
    }

    #[inline(always)]
    pub fn set_cgroup(self, slot: u32, cgroup: u64) {
        // SAFETY: one aligned word, in bounds.
        unsafe { (*self.scope_pointer(slot)).cgroup = cgroup };
    }

    #[inline(always)]
    pub fn set_burst(self, slot: u32, start: u64, burst: u32) {
        let scope = self.scope_pointer(slot);
        // SAFETY: in bounds. A race between two tasks only lets a few more records in.
        unsafe { ((*scope).burst_start, (*scope).burst) = (start, burst) };
    }

    #[inline(always)]
    fn scope_pointer(self, slot: u32) -> *mut Scope {
        // SAFETY: the index is in bounds.
        unsafe { &raw mut (*self.0.as_ptr()).scopes[opaque(slot as usize) % maps::SCOPES] }
    }
}

/// The words of all automata. A structure, since a global function can take a pointer to one.
#[repr(C)]
pub struct Words([u32; maps::WORDS]);

/// The byte classes of one automaton.
#[repr(C)]
pub struct Classes([u8; 256]);

/// One automaton in the main map. Its states are indexes into all the map's words.
#[derive(Clone, Copy)]
pub struct Automaton {
    words: *const Words,
    classes: *const Classes,
}

impl Automaton {
    /// Undoes [`Self::parts`].
    #[inline(always)]
    pub fn new(words: *const Words, classes: *const Classes) -> Option<Self> {
        (!words.is_null() && !classes.is_null()).then_some(Self { words, classes })
    }

    #[inline(always)]
    pub fn parts(self) -> (*const Words, *const Classes) {
        (self.words, self.classes)
    }
}

/// The compiler would copy the base and add the offset to that, one instruction more each time.
impl Table for Automaton {
    #[inline(always)]
    fn word(&self, index: u32) -> u32 {
        let mut value = index as usize % maps::WORDS * 4;
        // SAFETY: the offset is within `Words`.
        unsafe {
            asm!("{0} += {1}", "{0} = *(u32 *)({0} + 0)", inout(reg) value, in(reg) self.words, options(readonly, nostack, pure));
        }
        value as u32
    }

    #[inline(always)]
    fn rights(&self, state: State) -> Rights {
        Rights(self.word(state.0) ^ maps::INVERTED_RIGHTS.0)
    }

    #[inline(always)]
    fn class(&self, byte: u8) -> u8 {
        let mut value = usize::from(byte);
        // SAFETY: the offset is within `Classes`, and the load clears the upper bits.
        unsafe {
            asm!("{0} += {1}", "{0} = *(u8 *)({0} + 0)", inout(reg) value, in(reg) self.classes, options(readonly, nostack, pure));
            core::hint::assert_unchecked(value < 256);
        }
        value as u8
    }
}
