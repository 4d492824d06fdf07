//! The ioctls that a policy concerns. All others pass.

use crate::rules::Operation;

/// The part of a request that names it. The rest encodes the argument's size, which differs
/// between 32-bit and 64-bit callers.
pub const NAME_MASK: u32 = 0xffff;

/// Requests that change an inode even through a read-only descriptor.
pub const CHANGE_FLAGS: [u32; 6] = [
    0x6602, // FS_IOC_SETFLAGS
    0x5820, // FS_IOC_FSSETXATTR
    0x6609, // EXT4_IOC_MIGRATE
    0x6613, // FS_IOC_SET_ENCRYPTION_POLICY
    0x6685, // FS_IOC_ENABLE_VERITY
    0x941a, // BTRFS_IOC_SUBVOL_SETFLAGS
];

/// Requests that type into a terminal, change the generation by which an inode is known, or copy,
/// make or remove a tree with no path check.
pub const ESCAPES: [u32; 10] = [
    0x5412, // TIOCSTI
    0x541c, // TIOCLINUX
    0x7602, // FS_IOC_SETVERSION
    0x6604, // EXT4_IOC_SETVERSION
    0x9401, // BTRFS_IOC_SNAP_CREATE
    0x940e, // BTRFS_IOC_SUBVOL_CREATE
    0x940f, // BTRFS_IOC_SNAP_DESTROY
    0x9417, // BTRFS_IOC_SNAP_CREATE_V2
    0x9418, // BTRFS_IOC_SUBVOL_CREATE_V2
    0x943f, // BTRFS_IOC_SNAP_DESTROY_V2
];

/// The operation that `request` is judged as, if any.
#[inline]
pub fn operation(request: u32) -> Option<Operation> {
    let name = request & NAME_MASK;
    if CHANGE_FLAGS.into_iter().any(|known| known == name) {
        Some(Operation::Flags)
    } else if ESCAPES.into_iter().any(|known| known == name) {
        Some(Operation::Ioctl)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_word_sizes_of_a_request_are_judged() {
        assert_eq!(operation(0x4008_6602), Some(Operation::Flags));
        assert_eq!(operation(0x4004_6602), Some(Operation::Flags));
        assert_eq!(operation(0x5412), Some(Operation::Ioctl));
        assert_eq!(operation(0x8008_6601), None, "reading flags changes nothing");
    }
}
