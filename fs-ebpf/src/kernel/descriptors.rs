//! Files that a task has open.

use fs_common::automaton::Rights;

use super::files::{Dentry, S_IFMT};
use super::read::{Probed, Reader, field, probe};
use super::tasks::Task;

const FMODE_READ_WRITE: u32 = 3;
/// The number of `/dev/ptmx`, as the kernel keeps it.
const TERMINAL_MAKER: u32 = 5 << 20 | 2;
const S_IFCHR: u16 = 0o020_000;

/// A `struct file` in a task's table. Null where the descriptor is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Descriptor(u64);

impl Task {
    /// `None` past the end of its table.
    #[inline(always)]
    pub fn descriptor(self, number: u32) -> Option<Descriptor> {
        let table = field!(Probed, u64, field!(Probed, u64, self.0, TaskFiles), FilesTable);
        (number < field!(Probed, u32, table, TableSize)).then(|| {
            Descriptor(probe(field!(Probed, u64, table, TableFiles) + u64::from(number) * 8))
        })
    }
}

impl Descriptor {
    #[inline(always)]
    pub fn dentry(self) -> Dentry<Probed> {
        Dentry::at(field!(Probed, u64, self.0, FileDentry))
    }

    /// The access that it was opened with.
    #[inline(always)]
    pub fn rights(self) -> Rights {
        const { assert!(Rights::READ.0 == 1 && Rights::WRITE_DATA.0 == 2) };
        Rights(field!(Probed, u32, self.0, FileMode) & FMODE_READ_WRITE)
    }

    /// Whether it is the pseudo-terminal `terminal` or its master. An open that has yet to be
    /// judged has its dentry already, but not its terminal.
    #[inline(always)]
    pub fn is_end_of(self, terminal: Dentry<Probed>) -> bool {
        let inode = field!(Probed, u64, self.0, FileInode);
        let mut end = field!(Probed, u64, terminal.address(), DentryData);
        if field!(Probed, u16, inode, InodeMode) & S_IFMT == S_IFCHR
            && field!(Probed, u32, inode, InodeDevice) == TERMINAL_MAKER
        {
            end = field!(Probed, u64, end, TerminalPeer);
        } else if self.dentry().address() != terminal.address() {
            return false;
        }
        end != 0
            && field!(Probed, u64, field!(Probed, u64, self.0, FileData), OpenedTerminal) == end
    }
}
