//! Looks over a container's mounts as its runtime is about to enter them.
//!
//! At each start the runtime mounts whatever has the workspace's path by then. Another folder would
//! be beneath no anchor, and so open, and the daemon may be down. Such a container does not start.

use fs_common::maps::{LEVELS, Scope, path_hash};

use crate::found::anchor_at;
use crate::kernel::{Mount, Task};
use crate::maps::Memory;
use crate::mount_tree::{Climb, TURNS, Tour, Visit};
use crate::runs::Run;
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, opaque, repeat};

/// A look at each of a container's mounts.
#[repr(C)]
struct Inspection {
    tour: Tour,
    /// From a mount of the workspace's folder, to find out where that is.
    climb: Climb,
    /// The [`path_hash`] of the names that the climb has passed.
    path: u64,
    /// The workspace's mount, while the tour is inside it.
    holder: Mount,
    run: u32,
    has_holder: u16,
    /// Not zero once the tour has come to its end with no fault.
    is_sound: u16,
}

impl Loop for Inspection {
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
        let (tour, climb) = (Tour::from(*top), Climb::ended());
        let mut inspection = Inspection { tour, climb, path: 0, holder: Mount::NONE, run, has_holder: 0, is_sound: 0 };
        if *top != Mount::NONE {
            repeat(TURNS, &mut inspection);
        }
        inspection.is_sound.into()
    }
}

global! {
    fn visit_mount(inspection: &mut Inspection) -> Flow, else STOP, {
        let Some(memory) = Memory::get() else { return STOP };
        let scope = memory.scope(Run(inspection.run).slot());
        if !inspection.climb.has_ended() {
            if inspection.climb.is_at_name() {
                let dentry = inspection.climb.dentry;
                inspection.path = path_hash(inspection.path, dentry.name_length(), dentry.name_start());
            }
            inspection.climb.advance(inspection.tour.top);
            // Another volume may show the folder that was the workspace.
            if inspection.climb.has_ended() && (scope.holder_path == 0 || scope.holder_path == inspection.path) {
                (inspection.holder, inspection.has_holder) = (inspection.tour.at, 1);
            }
            return CONTINUE;
        }
        let (visit, at) = (inspection.tour.advance(), inspection.tour.at);
        match visit {
            Visit::Entered if inspection.holder != Mount::NONE && anchor_at(scope, at.root()).is_none() => return STOP,
            Visit::Entered if inspection.holder == Mount::NONE && at.root().identity() == scope.holder => {
                (inspection.climb, inspection.path) = (Climb::from(at), 0);
            }
            Visit::Left if at == inspection.holder => inspection.holder = Mount::NONE,
            Visit::Entered | Visit::Left => {}
            Visit::Finished => {
                inspection.is_sound = inspection.has_holder;
                return STOP;
            }
            Visit::Lost => return STOP,
        }
        CONTINUE
    }
}
