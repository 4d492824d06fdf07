//! Tells the daemon how the kernel knows a file that it has open.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use fs_common::maps::Identity;

use crate::kernel::{Task, argument};
use crate::maps::Memory;

/// Never attached: the daemon runs it with a descriptor number.
#[raw_tracepoint]
#[expect(clippy::needless_pass_by_value, reason = "the attribute fixes the signature")]
fn identify(context: RawTracePointContext) -> u32 {
    let Some(memory) = Memory::get() else { return 1 };
    let Some(file) = Task::current().descriptor(argument::<0>(&context) as u32) else { return 1 };
    let dentry = file.dentry();
    let (inode, may_fold) = (dentry.identity(), dentry.may_ignore_case().into());
    memory.set_identity(Identity {
        inode,
        dentry: dentry.address(),
        may_fold,
        on_btrfs: dentry.is_on_btrfs().into(),
        nesting: Task::current().nesting().into(),
    });
    u32::from(inode.series == 0)
}
