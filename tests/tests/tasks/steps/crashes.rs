//! A command that is killed at any step is finished by running it again.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use crate::gates::begin_test;
use crate::shop::Shop;
use crate::under;

/// Stands in for git, and kills its caller just before or just after one call that writes.
const SHIM: &str = r#"#!/bin/sh
step() {
    read left < "$COUNTDOWN"; echo $((left - 1)) > "$COUNTDOWN"
    if [ "$left" = 0 ]; then kill -9 $PPID; exit 1; fi
}
PATH=${PATH#*:}
case $1 in update-*|read-tree|checkout-index|commit-tree|index-pack) ;; *) exec git "$@";; esac
step; git "$@"; status=$?; step; exit $status
"#;

/// Kills `words` at each point in turn, and then runs them again.
fn at_every_point(shop: &Shop, words: &[&str], status: i32, check: impl Fn()) {
    after_every_kill(shop, words, status, || {
        shop.task(status, words);
        check();
    });
}

/// Kills `words` at each point in turn, each time in the state that `shop` has now.
fn after_every_kill(shop: &Shop, words: &[&str], status: i32, check: impl Fn()) {
    let (shim, countdown) = (shop.0.beside("shim"), shop.0.beside("countdown"));
    fs::write(shop.0.beside("script"), SHIM).unwrap();
    shop.0.sh("cd ..; install -D script shim/git; mkdir saved; cp -a project home saved");
    let path = format!("{}:{}", shim.display(), std::env::var("PATH").unwrap());
    for point in 0.. {
        shop.0.sh("cd ..; rm -rf project home; cp -a saved/* .");
        fs::write(&countdown, format!("{point}\n")).unwrap();
        let mut command = shop.command(&["task"]);
        command.args(words).env("PATH", &path).env("COUNTDOWN", &countdown);
        let ended = command.output().unwrap().status;
        if ended.signal() != Some(9) {
            assert!(ended.code() == Some(status) && point > 1, "{ended} at {point}");
            return;
        }
        println!("killed at point {point}");
        check();
    }
}

pub fn count(shop: &Shop, kind: &str) -> usize {
    shop.events("a").iter().filter(|event| event["type"] == format!("workspace.{kind}")).count()
}

/// The task `a` and the owner have both changed `list`, in different places.
pub fn diverged(shop: Shop) -> Shop {
    shop.task(0, &["start", "a"]);
    shop.0.sh("sed -i s/5/M/ list; test ! -e .git || git commit -qam other
        cd .worktrees/a; sed -i s/1/A/ list; rm web/w; echo A > api/new");
    shop
}

#[test]
fn start() {
    let shop = Shop::new();
    at_every_point(&shop, &["start", "a"], 0, || {
        let state = shop.0.sh("ls -A .worktrees; cd .worktrees/a; git status -sb; cat api/a");
        assert_eq!(state, ".gitignore\na\n## agent/a\napi/a");
        assert_eq!((count(&shop, "claims_taken"), count(&shop, "worktree_created")), (1, 1));
    });
}

#[test]
fn integrate() {
    let shop = diverged(Shop::new());
    at_every_point(&shop, &["integrate", "a", "--test", "true"], 0, || {
        let state =
            shop.0.sh("git status -s; git rev-list --count main; cat list api/new; ls .worktrees");
        assert_eq!(state, "4\nA\n2\n3\n4\nM\nA\na\n");
        assert_eq!((count(&shop, "tested"), count(&shop, "integrated")), (1, 1));
    });
}

#[test]
fn integrate_without_git() {
    let shop = diverged(Shop::without_git());
    at_every_point(&shop, &["integrate", "a"], 0, || {
        assert_eq!(shop.0.sh("cat list api/new; test ! -e web"), "A\n2\n3\n4\nM\nA\n");
        assert_eq!(count(&shop, "integrated"), 1);
    });
}

#[test]
fn sync() {
    let shop = diverged(Shop::new());
    at_every_point(&shop, &["sync", "a"], 0, || {
        let state = shop.0.sh("cd .worktrees/a; git status -s; git rev-list --count @; cat list");
        assert_eq!(state, "4\nA\n2\n3\n4\nM\n");
    });
}

#[test]
fn remove() {
    let shop = diverged(Shop::new());
    at_every_point(&shop, &["remove", "a", "--force"], 0, || {
        assert_eq!(shop.0.sh("git branch; ls .worktrees; ls .git/worktrees"), "* main\n");
        assert_eq!(count(&shop, "worktree_removed"), 1);
    });
}

/// Until the target has moved, a landing that was cut short can be called off.
#[test]
fn integrate_and_then_think_again() {
    for (words, status) in [(&["reject", "a"][..], 0), (&["integrate", "a", "--test", "false"], 1)]
    {
        let shop = diverged(Shop::new());
        let before = shop.0.sh("git rev-parse main");
        shop.task(1, &["integrate", "a", "--review"]);
        shop.task(0, &["accept", "a"]);
        after_every_kill(&shop, &["integrate", "a"], 0, || {
            if shop.0.sh("git rev-parse main") == before {
                assert_eq!(shop.task(status, words)["state"], "rework");
                assert_eq!(shop.0.sh("git status -s; head -1 list; cat web/w"), "1\nweb/w");
            } else {
                shop.refuses(&["reject", "a"], "whose state is integrated");
            }
        });
    }
}

#[test]
fn the_test_command() {
    let shop = diverged(Shop::new());
    let mut killed = begin_test(&shop);
    killed.kill().unwrap();
    killed.wait().unwrap();
    // Its test ends, and passes, with nobody to hear of it.
    shop.0.add(&[".worktrees/a.trial/go"]);
    std::io::read_to_string(killed.stderr.take().unwrap()).unwrap();
    assert_eq!((count(&shop, "tested"), shop.0.sh("head -1 list").as_str()), (0, "1\n"));

    let again = begin_test(&shop);
    shop.0.sh("test ! -e .worktrees/a.trial/go; touch .worktrees/a.trial/go");
    assert!(again.wait_with_output().unwrap().status.success());
    assert_eq!(shop.0.sh("git status -s; head -1 list; ls .worktrees"), "A\na\n");
    assert_eq!((count(&shop, "tested"), count(&shop, "integrated")), (1, 1));
}

/// These only replace the task's record, so they are killed at each system call of that.
#[test]
fn accept_and_reject() {
    for (verb, verdict) in [("accept", "accepted"), ("reject", "rejected")] {
        let shop = diverged(Shop::new());
        shop.task(1, &["integrate", "a", "--review"]);
        shop.0.sh("cd ..; cp -a home saved");
        for call in ["flock", "write", "fdatasync", "/^rename", "fsync"] {
            shop.0.sh("cd ..; rm -r home; cp -a saved home");
            let inject = format!("--inject={call}:signal=KILL");
            let plain = shop.command(&["task", verb, "a"]);
            let ended = under(&["strace", "-o/dev/null", &inject], &plain).status().unwrap();
            assert_eq!(ended.signal(), Some(9), "{verb} at {call}");
            shop.task(0, &[verb, "a"]);
            assert_eq!(count(&shop, verdict), 1, "{verb} at {call}");
        }
        shop.task(i32::from(verb == "reject"), &["integrate", "a"]);
    }
}
