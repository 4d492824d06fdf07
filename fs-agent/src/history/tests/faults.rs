//! Makes each change to a store fail in turn.

use std::cell::Cell;

use super::closing::{OLD_SECRET, close, contents, readable};
use super::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// One change fails.
    Once,
    /// No change is made from then on, not even to clean up. On disk that is the same as a kill.
    Kill,
}

thread_local! {
    /// The fault, and how many changes succeed before it.
    static PLAN: Cell<Option<(Fault, usize)>> = const { Cell::new(None) };
}

pub(in crate::history) fn step() -> io::Result<()> {
    match PLAN.get() {
        None => return Ok(()),
        Some((Fault::Once, 0)) => PLAN.set(None),
        Some((Fault::Kill, 0)) => {}
        Some((fault, left)) => {
            PLAN.set(Some((fault, left - 1)));
            return Ok(());
        }
    }
    Err(rustix::io::Errno::NOSPC.into())
}

#[test]
fn a_full_disk_or_a_kill_at_any_step_loses_nothing() {
    let folder = made(&format!(
        "{OLD_SECRET}; git repack -qadb; git multi-pack-index write
         echo SECRET-loose >b.key; git stash -qu; cp -a .git/objects .git/saved"
    ));
    let (top, whole) = (folder.path(), contents(folder.path()));
    for fault in [Fault::Once, Fault::Kill] {
        for steps in 0.. {
            sh(top, "rm -rf .git/objects; cp -a .git/saved .git/objects");
            let cache = Cache::in_memory();
            PLAN.set(Some((fault, steps)));
            let outcome = close(Some(&cache), top, DENY);
            PLAN.set(None);
            let Err(error) = outcome else {
                assert!(steps > 30, "{steps}");
                break;
            };
            let text = error.to_string();
            assert!(text.contains("No space left") && text.contains("deny .git"), "{text}");
            assert_eq!(contents(top), whole, "{fault:?} after {steps}");
            if matches!(fault, Fault::Once) {
                continue;
            }
            let confinement = close(Some(&cache), top, DENY).unwrap();
            let open = readable(&confinement, &top.join(".git/objects"));
            assert!(open.is_empty(), "{fault:?} after {steps}: {open:?}");
            assert_eq!(contents(top), whole, "{fault:?} after {steps}");
            assert_eq!(printed(top, "find .git/objects -name '*.draft'"), "");
        }
    }
}
