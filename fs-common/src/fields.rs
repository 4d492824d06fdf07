//! The kernel structure members that the programs read.
//!
//! Rust emits no CO-RE relocations, so the daemon looks each member up in the running kernel's BTF
//! and writes its offset into the instructions that carry the member's [`Field::marker`].

macro_rules! fields {
    ($($variant:ident = $owner:literal $($path:literal)|+,)*) => {
        /// A member of a kernel structure.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Field {
            $(#[doc = concat!("In `struct ", $owner, "`:", $(" `", $path, "`"),+)] $variant,)*
        }

        impl Field {
            /// Every field, at the index of its code.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The structure, and the names that the member has had.
            pub const fn names(self) -> (&'static str, &'static [&'static str]) {
                match self {
                    $(Self::$variant => ($owner, &[$($path),+]),)*
                }
            }
        }
    };
}

fields! {
    DentryFlags = "dentry" "d_flags",
    DentrySequence = "dentry" "d_seq",
    DentryHashed = "dentry" "d_hash.pprev",
    DentryParent = "dentry" "d_parent",
    DentryNameLength = "dentry" "d_name.len",
    DentryName = "dentry" "d_name.name",
    DentryShortName = "dentry" "d_iname" | "d_shortname",
    DentryInode = "dentry" "d_inode",
    DentrySuper = "dentry" "d_sb",
    DentryData = "dentry" "d_fsdata",
    InodeMode = "inode" "i_mode",
    InodeOwner = "inode" "i_uid",
    InodeLinks = "inode" "i_nlink",
    InodeFlags = "inode" "i_flags",
    InodeNumber = "inode" "i_ino",
    InodeGeneration = "inode" "i_generation",
    InodeDevice = "inode" "i_rdev",
    InodeLock = "inode" "i_rwsem.count",
    SuperDevice = "super_block" "s_dev",
    SuperFlags = "super_block" "s_flags",
    SuperMagic = "super_block" "s_magic",
    SuperEncoding = "super_block" "s_encoding",
    FileMode = "file" "f_mode",
    FileFlags = "file" "f_flags",
    FileInode = "file" "f_inode",
    FileDentry = "file" "f_path.dentry",
    FileData = "file" "private_data",
    PathDentry = "path" "dentry",
    PathMount = "path" "mnt",
    MountPublic = "mount" "mnt",
    MountRoot = "mount" "mnt.mnt_root",
    MountParent = "mount" "mnt_parent",
    MountPoint = "mount" "mnt_mountpoint",
    MountChildren = "mount" "mnt_mounts",
    MountSiblings = "mount" "mnt_child",
    MountsRoot = "mnt_namespace" "root",
    MountsEvent = "mnt_namespace" "event",
    ProxyMounts = "nsproxy" "mnt_ns",
    AttributesValid = "iattr" "ia_valid",
    AttributesMode = "iattr" "ia_mode",
    TaskCred = "task_struct" "cred",
    TaskRealCred = "task_struct" "real_cred",
    TaskParent = "task_struct" "real_parent",
    TaskProxy = "task_struct" "nsproxy",
    TaskCgroups = "task_struct" "cgroups",
    TaskFiles = "task_struct" "files",
    TaskPid = "task_struct" "thread_pid",
    PidLevel = "pid" "level",
    FilesTable = "files_struct" "fdt",
    TableFiles = "fdtable" "fd",
    TableSize = "fdtable" "max_fds",
    OpenedTerminal = "tty_file_private" "tty",
    TerminalPeer = "tty_struct" "link",
    CredEffective = "cred" "cap_effective",
    CredBounding = "cred" "cap_bset",
    CredFileUser = "cred" "fsuid",
    CredNamespace = "cred" "user_ns",
    NamespaceLevel = "user_namespace" "level",
    SetCgroup = "css_set" "dfl_cgrp",
    CgroupLevel = "cgroup" "level",
    CgroupAncestors = "cgroup" "ancestors",
    CgroupNode = "cgroup" "kn",
    CgroupRoot = "cgroup" "root",
    RootHierarchy = "cgroup_root" "hierarchy_id",
    NodeId = "kernfs_node" "id",
    SocketSock = "socket" "sk",
    SockCgroup = "sock" "sk_cgrp_data.cgroup",
    UnixAddress = "unix_sock" "addr",
    UnixDentry = "unix_sock" "path.dentry",
    UnixPeer = "unix_sock" "peer",
}

/// The marker of the first field. No compiler-made load has so negative an offset.
const FIRST_MARKER: i16 = -0x7f00;
/// The markers of one field: a load may be this many bytes past the member's start.
const SPAN: i16 = 64;
/// Added to a marker that stands in an immediate, where small negative numbers are common.
pub const IMMEDIATE_BIAS: i32 = -0x6f5a_0000;

impl Field {
    /// The number that stands for this field's offset in the object file.
    pub const fn marker(self) -> i16 {
        FIRST_MARKER + self as i16 * SPAN
    }

    /// The field that `marker` stands for, and the distance from its start.
    pub fn from_marker(marker: i16) -> Option<(Self, i16)> {
        let distance = marker.checked_sub(FIRST_MARKER)?;
        let index = usize::try_from(distance.div_euclid(SPAN)).ok()?;
        Some((*Self::ALL.get(index)?, distance % SPAN))
    }

    /// Whether a kernel may be built without it. Its offset is then 0.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::SuperEncoding | Self::InodeLock)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_name_their_field_and_miss_real_offsets() {
        for &field in Field::ALL {
            assert_eq!(Field::from_marker(field.marker() + 24), Some((field, 24)));
        }
        for offset in [i16::MIN, FIRST_MARKER - 1, -4096, -512, 0, i16::MAX] {
            assert_eq!(Field::from_marker(offset), None, "{offset}");
        }
    }
}
