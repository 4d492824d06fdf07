//! Whatever a backend remembers about a folder, it forgets in time.

use std::fs;

use fs_tests::{Op, Project, call, denied};
use libc::{AT_FDCWD, AT_REMOVEDIR, O_CREAT, O_PATH, O_RDONLY, O_WRONLY};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

#[test]
fn a_folder_that_is_moved_from_outside_is_judged_by_its_new_name() {
    // The kernel comes to the deeper ones by another walk.
    for depth in [1, 13, 14, 40, 253, 254] {
        let rest = "c/".repeat(depth) + "file";
        let project = Project::with(&[&format!("a/b/{rest}"), &format!("a/b/{rest}.key")]);
        let mut trial = project.trial(&json!({"deny": ["hidden", "a/gone", "**/*.key"]}));
        let file = trial.subject.hold(&format!("a/b/{rest}"), O_PATH);
        for (from, to, top) in [("a", "hidden", "hidden/b"), ("a/b", "a/gone", "a/gone")] {
            trial.allows(Op::read(&file));
            trial.allows(Op::read(&file));
            fs::rename(project.path(from), project.path(to)).unwrap();
            trial.refuses(Op::read(&file), denied("read", format!("{top}/{rest}")));
            fs::rename(project.path(to), project.path(from)).unwrap();
        }
        trial.allows(Op::read(&file));
        let (key, new) = (format!("a/b/{rest}.key"), format!("a/b/{rest}.new"));
        trial.refuses(Op::read(&key), denied("read", &key));
        trial.changes(Op::create(&new));
        let events = trial.finish();
        assert!(events.iter().any(|it| it.is("changed") && it.text("path") == Some(&new)));
    }
}

#[test]
fn folders_that_are_exchanged_or_replaced_from_outside_change_their_rights() {
    let project = Project::with(&["open/deep/file", "hidden/deep/file"]);
    let mut trial = project.trial(&json!({"deny": ["hidden"]}));
    let files =
        ["open", "hidden"].map(|top| trial.subject.hold(&format!("{top}/deep/file"), O_PATH));
    let [open, hidden] = ["open", "hidden"].map(|top| project.path(top));
    for turn in 0..4 {
        trial.allows(Op::read(&files[turn % 2]));
        trial.refuses(Op::read(&files[1 - turn % 2]), denied("read", "hidden/deep/file"));
        renameat_with(CWD, &open, CWD, &hidden, RenameFlags::EXCHANGE).unwrap();
    }
    fs::remove_dir_all(hidden.join("deep")).unwrap();
    trial.allows(Op::read(&files[0]));
    fs::rename(&open, &hidden).unwrap();
    trial.refuses(Op::read(&files[0]), denied("read", "hidden/deep/file"));
    trial.finish();
}

#[test]
fn a_new_folder_with_a_removed_ones_inode_has_its_own_rights() {
    let project = Project::with(&[]);
    let mut trial = project.trial(&json!({"deny": ["config/key"]}));
    for _ in 0..8 {
        let run = &mut trial.subject;
        run.must(&call!(SYS_mkdirat, AT_FDCWD, "free", 0o755));
        let held = run.open("free/key", O_CREAT | O_WRONLY);
        run.must(&call!(SYS_unlinkat, AT_FDCWD, "free/key", 0));
        run.must(&call!(SYS_unlinkat, AT_FDCWD, "free", AT_REMOVEDIR));
        // The last use of the folder comes after its removal.
        let again = run.open(&format!("/proc/self/fd/{held}"), O_RDONLY);
        for fd in [held, again] {
            run.must(&call!(SYS_close, fd));
        }
        // The kernel gives a dentry's memory again only after a grace period.
        std::thread::sleep(std::time::Duration::from_millis(50));
        run.must(&call!(SYS_mkdirat, AT_FDCWD, "config", 0o755));
        trial.refuses(Op::open("config/key", O_CREAT | O_WRONLY), denied("create", "config/key"));
        trial.allows(call!(SYS_unlinkat, AT_FDCWD, "config", AT_REMOVEDIR));
    }
    trial.finish();
}
