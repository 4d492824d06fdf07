//! A path does not tell a run's own pseudo-terminals from the same user's others. One is the
//! task's own if it already has either end open with the access that it asks for, as whoever makes one does.

use fs_common::automaton::Rights;

use crate::kernel::{Dentry, Probed, Task};
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, repeat};

/// The most turns that the kernel gives a loop.
const DESCRIPTORS_MAX: u32 = 1 << 23;

/// A pass over the task's descriptors.
#[repr(C)]
struct Search {
    terminal: Dentry<Probed>,
    /// None, once a descriptor has been found.
    needs: Rights,
    next: u32,
}

impl Loop for Search {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        try_descriptor(self)
    }
}

/// Whether the current task has `terminal`, a dentry of devpts, open with the access that it `needs`.
#[inline(always)]
pub fn is_own(terminal: Dentry<Probed>, needs: Rights) -> bool {
    let mut search = Search { terminal, needs, next: 0 };
    repeat(DESCRIPTORS_MAX, &mut search);
    search.needs == Rights::NONE
}

global! {
    fn try_descriptor(search: &mut Search) -> Flow, else STOP, {
        let task = Task::current();
        let Some(file) = task.descriptor(search.next) else { return STOP };
        // Nothing holds the file, whose memory another may take as soon as it is closed.
        if file.rights().contains(search.needs)
            && file.is_end_of(search.terminal)
            && task.descriptor(search.next) == Some(file)
        {
            search.needs = Rights::NONE;
            return STOP;
        }
        search.next += 1;
        CONTINUE
    }
}
