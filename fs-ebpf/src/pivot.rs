//! Looks over a container's mounts as its runtime is about to enter them.
//!
//! At each start the runtime mounts whatever has the workspace's path by then. Another folder would
//! be beneath no anchor, and so open, and the daemon may be down. Such a container does not start.

use fs_common::maps::{LEVELS, Scope};

use crate::found::anchor_at;
use crate::kernel::{Mount, Task};
use crate::maps::Memory;
use crate::runs::Run;
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, opaque, repeat};

/// Two for each of the mounts that a namespace may have by default.
const TURNS: u32 = 200_000;

/// A walk over the mounts, parents first.
#[repr(C)]
struct Tour {
    top: Mount,
    at: Mount,
    /// The workspace's mount, while the walk is inside it.
    holder: Mount,
    run: u32,
    /// Not zero if `at` and all inside it have been seen.
    is_leaving: u8,
    has_holder: u8,
    /// Not zero once the walk has come to its end with no fault.
    is_sound: u16,
}

impl Loop for Tour {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        visit_mount(self)
    }
}

/// Whether the current task is a runtime that must not make `top` a container's root.
#[inline(always)]
pub fn is_astray(mut top: Mount) -> bool {
    Task::current().is_host_root() && tour_all(&mut top) == 0
}

global! {
    /// Returns 0 if any of the task's runs objects.
    fn tour_all(top: &mut Mount) -> u32, else 0, {
        let Some(memory) = Memory::get() else { return 0 };
        // A runtime inside a privileged container starts containers of its own.
        if u64::from(Task::current().nesting()) > memory.nesting() + 1 {
            return 1;
        }
        let mut next = Run::first();
        for _ in 0..opaque(LEVELS as usize) {
            let Some(run) = next else { break };
            if tour(top, run.0) == 0 {
                return 0;
            }
            next = run.next();
        }
        1
    }
}

global! {
    fn tour(top: &mut Mount, run: u32) -> u32, else 0, {
        let Some(memory) = Memory::get() else { return 0 };
        if memory.scope(Run(run).slot()).flags & Scope::STARTS_CONTAINERS == 0 {
            return 1;
        }
        let (top, holder) = (*top, Mount::NONE);
        let mut tour = Tour { top, at: top, holder, run, is_leaving: 0, has_holder: 0, is_sound: 0 };
        if top != Mount::NONE {
            repeat(TURNS, &mut tour);
        }
        tour.is_sound.into()
    }
}

global! {
    fn visit_mount(tour: &mut Tour) -> Flow, else STOP, {
        let Some(memory) = Memory::get() else { return STOP };
        let (scope, at) = (memory.scope(Run(tour.run).slot()), tour.at);
        if tour.is_leaving == 0 {
            if tour.holder != Mount::NONE {
                if anchor_at(scope, at.root()).is_none() {
                    return STOP;
                }
            } else if at.root().identity() == scope.holder {
                (tour.holder, tour.has_holder) = (at, 1);
            }
            match at.first_child() {
                Some(child) => tour.at = child,
                None => tour.is_leaving = 1,
            }
            return CONTINUE;
        }
        if at == tour.top {
            tour.is_sound = tour.has_holder.into();
            return STOP;
        }
        if at == tour.holder {
            tour.holder = Mount::NONE;
        }
        match at.next_sibling() {
            Some(sibling) => (tour.at, tour.is_leaving) = (sibling, 0),
            None => tour.at = at.parent(),
        }
        CONTINUE
    }
}
