//! Damaged state, a worktree that is gone, and a disk that is full or failing.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use bstr::ByteSlice;
use fs_tests::is_long;
use serde_json::json;

use crate::crashes::{count, diverged};
use crate::shop::{Shop, writer};
use crate::{after, under};

fn state_folder(shop: &Shop) -> PathBuf {
    shop.0.sh("printf %s \"$PWD\"/../home/.local/state/fs-agent/tasks/v1/*").into()
}

#[test]
fn a_damaged_record_stops_only_its_own_task() {
    for damage in
        [": >a.json", "truncate -s 99 a.json", "cp b.json a.json", "rm a.json; mkdir a.json"]
    {
        let shop = after("echo A >api/a; git commit -qam a");
        shop.task(0, &["start", "b", "--claim", "web/"]);
        fs_tests::sh(&state_folder(&shop).join("tasks"), damage);

        let listed = shop.command(&["task", "list"]).output().unwrap();
        assert_eq!(listed.stdout, b"b: active in .worktrees/b, for main\n", "{damage}");
        assert!(listed.stderr.contains_str("task remove a --force"), "{listed:?}");
        shop.task(0, &["start", "c", "--claim", "list"]);
        shop.0.sh("echo B >.worktrees/b/web/w");
        assert_eq!(shop.task(0, &["integrate", "b"])["state"], "integrated");

        for verb in ["start", "integrate", "remove"] {
            shop.refuses(&[verb, "a"], "the record of the task a is damaged");
        }
        let run = shop.command(&["run", "--task", "a", "--", "touch", "ran"]).output().unwrap();
        assert!(run.status.code() == Some(125) && run.stderr.contains_str("damaged"), "{run:?}");
        assert_eq!(shop.task(0, &["remove", "a", "--force"])["state"], "removed");
        assert_eq!(shop.0.sh("ls .worktrees; git branch --list agent/a"), "b\nc\n");
        assert_eq!(shop.task(0, &["start", "a", "--claim", "api/"])["state"], "active");
    }
}

#[test]
fn damage_to_what_the_tasks_share_stops_none() {
    let shop = after("echo A >api/a");
    shop.plan(&json!({"tasks": [writer("b", "web/")]}));
    fs_tests::sh(&state_folder(&shop), "truncate -s 5 plan.json sealed.json");
    let started = shop.command(&["task", "start", "b", "--claim", "web/"]).output().unwrap();
    assert!(started.status.success() && started.stderr.contains_str("task plan"), "{started:?}");
    assert_eq!(shop.task(0, &["integrate", "a"])["state"], "integrated");
}

#[test]
fn start_brings_back_a_worktree_with_its_commits_and_what_it_had_staged() {
    let shop = after("echo A >api/a; git commit -qam a; echo S >api/new; git add api/new");
    shop.0.sh("git clean -qffdx");
    shop.refuses(&["integrate", "a"], "`fs-agent task start a` brings it back");
    assert_eq!(shop.task(0, &["start", "a"])["claims"][0]["path"], "api/");
    let state = "git status -s; cd .worktrees/a; git status -s; cat api/a";
    assert_eq!(shop.0.sh(state), "A  api/new\nA\n");

    shop.0.sh("rm -r .worktrees .git/worktrees");
    shop.task(0, &["start", "a"]);
    assert_eq!(shop.0.sh(state), "A\n");
}

/// A limit on the size of files stands in for a disk that fills up in the middle of one.
#[test]
fn a_file_that_does_not_fit_changes_no_checkout() {
    let grow = "head -c 3000000 /dev/zero >>list; echo new >api/a; git commit -qam large";
    for (verb, from, to) in [("integrate", ".worktrees/a", "."), ("sync", ".", ".worktrees/a")] {
        let shop = after("true");
        shop.0.sh(&format!("cd {from}; {grow}"));
        let limited = ["sh", "-c", "trap '' XFSZ; ulimit -f 2000; exec \"$@\"", "sh"];
        let failed = under(&limited, &shop.command(&["task", verb, "a"])).output().unwrap();
        assert!(failed.stderr.contains_str("repeat the command"), "{failed:?}");
        let state = format!("ls -A .worktrees; cd {to}; git status -s; wc -c <list; cat api/a");
        assert_eq!(shop.0.sh(&state), ".gitignore\na\n10\napi/a");
        shop.task(0, &[verb, "a"]);
        assert_eq!(shop.0.sh(&state), ".gitignore\na\n3000010\nnew\n");
    }
}

#[test]
fn files_and_folders_can_change_places() {
    let shop = after("rm -r web list; echo W >web; mkdir list; echo L >list/l; chmod +x api/a");
    shop.task(0, &["integrate", "a"]);
    assert_eq!(shop.0.sh("git status -s; cat web list/l; test -x api/a"), "W\nL\n");
}

/// Makes each write of the state fail in turn, and then repeats `words`. The long run tries every
/// fault at every write, of any file.
fn with_each_write_failing(shop: &Shop, words: &[&str], check: impl Fn()) {
    const FAULTS: [&str; 3] = ["error=ENOSPC", "error=EIO", "signal=KILL"];
    let (state, log) = (state_folder(shop).canonicalize().unwrap(), shop.0.beside("trace"));
    let files =
        ["", "tasks", "tasks/a.draft", "sealed.draft", "plan.draft"].map(|it| state.join(it));
    let mut strace = vec!["strace".into(), format!("-o{}", log.display())];
    strace.extend(files.iter().filter(|_| !is_long()).map(|it| format!("-P{}", it.display())));
    shop.0.sh("cd ..; mkdir saved; cp -a project home saved");
    let inject = |call: &str, fault: &str, nth: usize| {
        shop.0.sh("cd ..; rm -rf project home; cp -a saved/* .");
        let rule = format!("--inject={call}:{fault}:when={nth}");
        let tracer: Vec<_> = strace.iter().chain([&rule]).map(String::as_str).collect();
        let done = under(&tracer, shop.command(&["task"]).args(words)).output().unwrap();
        let is_killed = done.status.signal() == Some(9);
        if !is_killed && !fs::read(&log).unwrap().contains_str("(INJECTED)") {
            return false;
        }
        println!("{rule}: {done:?}");
        if !done.status.success() || !done.stderr.is_empty() {
            assert!(is_killed || done.stderr.contains_str("(os error "));
            // Whatever has happened, no file is cut off.
            shop.0.sh("for list in list .worktrees/*/list; do
                test ! -e $list || test $(wc -l <$list) = 5 || exit 1; done");
            shop.task(0, words);
        }
        check();
        true
    };
    for (index, call) in ["write", "fdatasync", "/^rename", "fsync"].into_iter().enumerate() {
        let faults =
            |nth: usize| if is_long() { &FAULTS[..] } else { &FAULTS[(index + nth) % 3..][..1] };
        let tried = (1..).take_while(|&nth| faults(nth).iter().all(|it| inject(call, it, nth)));
        assert!(tried.count() > 0, "{call}");
    }
}

#[test]
fn a_failed_write_in_plan() {
    let shop = after("true");
    fs::write(shop.0.path("plan"), json!({"tasks": [writer("b", "web/")]}).to_string()).unwrap();
    with_each_write_failing(&shop, &["plan", "plan"], || {
        assert_eq!(shop.task(0, &["start", "b"])["claims"][0]["path"], "web/");
    });
}

#[test]
fn a_failed_write_in_start() {
    let shop = Shop::new();
    shop.plan(&json!({"tasks": []}));
    with_each_write_failing(&shop, &["start", "a"], || {
        assert_eq!(shop.0.sh("git status -s; git -C .worktrees/a status -sb"), "## agent/a\n");
        assert_eq!((count(&shop, "claims_taken"), count(&shop, "worktree_created")), (1, 1));
    });
}

#[test]
fn a_failed_write_in_integrate() {
    let shop = diverged(Shop::new());
    with_each_write_failing(&shop, &["integrate", "a"], || {
        assert_eq!(shop.0.sh("git status -s; cat list api/new"), "A\n2\n3\n4\nM\nA\n");
        assert_eq!(count(&shop, "integrated"), 1);
    });
}

#[test]
fn a_failed_write_in_sync() {
    let shop = diverged(Shop::new());
    with_each_write_failing(&shop, &["sync", "a"], || {
        assert_eq!(shop.0.sh("cd .worktrees/a; git status -s; cat list"), "A\n2\n3\n4\nM\n");
    });
}

#[test]
fn a_failed_write_in_remove() {
    let shop = diverged(Shop::new());
    with_each_write_failing(&shop, &["remove", "a", "--force"], || {
        assert_eq!(shop.0.sh("git branch; ls .worktrees"), "* main\n");
        assert_eq!(count(&shop, "worktree_removed"), 1);
    });
}
