//! A path does not tell a run's own pseudo-terminals from the same user's others. One is the
//! task's own if it already has either end open to read and write, as whoever makes one does.

use crate::kernel::{Dentry, Probed, Task};
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, repeat};

/// The most turns that the kernel gives a loop.
const DESCRIPTORS_MAX: u32 = 1 << 23;

/// A pass over the task's descriptors.
#[repr(C)]
struct Search {
    terminal: Dentry<Probed>,
    next: u32,
    is_found: u32,
}

impl Loop for Search {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        try_descriptor(self)
    }
}

/// Whether `dentry` is a pseudo-terminal of the current task's own.
#[inline(always)]
pub fn is_own(dentry: Dentry<Probed>) -> bool {
    let mut search = Search { terminal: dentry, next: 0, is_found: 0 };
    if dentry.is_on_devpts() {
        repeat(DESCRIPTORS_MAX, &mut search);
    }
    search.is_found != 0
}

global! {
    fn try_descriptor(search: &mut Search) -> Flow, else STOP, {
        let Some(file) = Task::current().descriptor(search.next) else { return STOP };
        search.next += 1;
        search.is_found = (file.reads_and_writes() && file.is_end_of(search.terminal)).into();
        if search.is_found == 0 { CONTINUE } else { STOP }
    }
}
