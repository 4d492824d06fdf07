//! What `task integrate` checks, and what it leaves alone.

use serde_json::json;

use crate::after;
use crate::shop::{Shop, writer};

#[test]
fn only_the_commit_that_was_accepted_lands() {
    let shop = after("sed -i s/1/A/ list");
    shop.refuses(&["accept", "a"], "whose state is active");
    shop.task(1, &["integrate", "a", "--review"]);
    assert_eq!(
        shop.task(0, &["reject", "a", "--reason", "no"])["rework"]["files"],
        json!(["list"])
    );
    shop.task(1, &["integrate", "a"]);
    shop.refuses(&["accept", "a", "--commit", "zz"], "the commit that awaits review is");
    for change in ["sed -i s/2/A/ .worktrees/a/list", "sed -i s/5/M/ list; git commit -qam other"] {
        shop.task(0, &["accept", "a"]);
        shop.0.sh(change);
        assert_eq!(shop.task(1, &["integrate", "a"])["state"], "review");
    }
    let accepted = &shop.task(0, &["accept", "a"])["candidate"];
    assert_eq!(accepted["also_changed"], json!(["list"]));
    shop.task(0, &["integrate", "a"]);
    assert_eq!(shop.0.sh("git rev-parse main").trim(), accepted["commit"]);
    assert_eq!(shop.read("list"), "A\nA\n3\n4\nM\n");
}

#[test]
fn edits_in_the_main_checkout_are_never_overwritten() {
    let shop = after("echo A > list; mkdir new; echo A | tee new/file out a.log; git add -f a.log");
    let before = shop.0.sh("git rev-parse main");
    for (edit, file, undo) in [
        ("echo mine > list", "list", "git checkout list"),
        ("echo mine > a.log", "a.log", "rm a.log"),
        ("echo mine > new", "new", "rm new"),
        ("mkdir out; echo mine > out/b.log", "out/b.log", "rm -r out"),
    ] {
        shop.0.sh(edit);
        shop.refuses(&["integrate", "a"], &format!("try again:\n  {file}\n"));
        assert_eq!(
            (shop.read(file).as_str(), &shop.0.sh("git rev-parse main")),
            ("mine\n", &before)
        );
        shop.0.sh(undo);
    }
    shop.0.sh("echo mine | tee web/w api/a; git add api/a");
    shop.task(0, &["integrate", "a"]);
    assert_eq!(shop.0.sh("git status --porcelain; cat list"), "M  api/a\n M web/w\nA\n");
}

#[test]
fn nothing_that_the_repository_defines_is_run() {
    let shop = Shop::new();
    shop.0.sh(r#"echo '* filter=x merge=x diff=x' > .gitattributes; git add -A; git commit -qm x
        printf '#!/bin/sh\necho $0 >> %s/../ran\n' "$PWD" > ../trap; chmod +x ../trap
        for hook in reference-transaction post-checkout post-index-change pre-commit post-merge
        do cp ../trap .git/hooks/$hook; done
        for key in filter.x.clean filter.x.smudge merge.x.driver diff.x.textconv core.fsmonitor
        do git config $key "$PWD/../trap"; done"#);
    for (id, line) in [("a", 1), ("b", 5)] {
        shop.task(0, &["start", id, "--allow-overlap"]);
        shop.0.sh(&format!("sed -i s/{line}/{id}/ .worktrees/{id}/list"));
    }
    shop.task(0, &["integrate", "a"]);
    shop.task(0, &["sync", "b"]);
    shop.task(0, &["integrate", "b", "--test", "true"]);
    shop.task(0, &["remove", "b"]);
    assert_eq!(shop.read("list"), "a\n2\n3\n4\nb\n");
    assert!(!shop.0.beside("ran").exists());
    shop.0.sh("git status; test -e ../ran");
}

#[test]
fn a_rewritten_base_a_forged_object_and_a_planted_link_are_noticed() {
    let shop = after("echo A > api/a");
    shop.0.sh("git commit -q --amend -m again");
    assert_eq!(shop.task(1, &["integrate", "a"])["rework"]["reason"], "base");

    let shop = after(
        r"echo A > api/a; git commit -qam a
        loose() { echo ../../.git/objects/$(echo $1 | sed 's,..,&/,'); }
        cp -f $(loose $(echo B | git hash-object -w --stdin)) $(loose $(git rev-parse :api/a))",
    );
    shop.refuses(&["integrate", "a"], "tampered");
    shop.0.sh("ln -sf ../../../../list .git/logs/refs/heads/main");
    shop.refuses(&["integrate", "a"], "it is a symlink");
    assert_eq!(shop.read("api/a"), "api/a");
}

#[test]
fn a_denied_file_is_not_committed_for_the_task() {
    let shop = after("echo A | tee api/a api/.env");
    assert_eq!(shop.task(1, &["integrate", "a"])["rework"]["files"], json!(["api/.env"]));
    assert_eq!(shop.0.sh("git rev-list --count agent/a"), "1\n");
}

#[test]
fn a_task_that_may_not_write_git_is_committed_for() {
    let shop = Shop::new();
    shop.0.sh("echo \"write = ['api']\" >> fs-agent.toml; git commit -qam narrow");
    shop.task(0, &["start", "a"]);
    shop.work("a", "rm api/a; mkdir api/a; echo A > 'api/a/x\ny'");
    let commit = shop.command(&["run", "--task", "a", "git", "commit", "-am", "a"]).output();
    assert_eq!(commit.unwrap().status.code(), Some(128));
    shop.refuses(&["remove", "a"], "not integrated");
    let files = &shop.task(0, &["integrate", "a"])["candidate"]["files"];
    assert_eq!(*files, json!(["api/a", r"api/a/x\ny"]));
    assert_eq!(shop.read("api/a/x\ny"), "A\n");
    shop.work("a", "echo later > api/b");
    shop.task(0, &["integrate", "a"]);
    assert_eq!(shop.read("api/b"), "later\n");
}

#[test]
fn a_project_without_git_has_the_same_flow() {
    let shop = Shop::without_git();
    shop.0.add(&["api/.env"]);
    shop.plan(&json!({"tasks": [writer("a", "list"), writer("b", "list")]}));
    for id in ["a", "b"] {
        shop.task(0, &["start", id, "--allow-overlap"]);
        shop.work(id, &format!("test ! -e api/.env; sed -i s/1/{id}/ list"));
    }
    shop.0.sh("sed -i s/5/mine/ list");
    let landed = shop.task(0, &["integrate", "a", "--test", "grep -q mine list"]);
    assert_eq!(landed["candidate"]["also_changed"], json!(["list"]));
    assert_eq!(shop.task(1, &["integrate", "b"])["rework"]["files"], json!(["list"]));
    shop.task(1, &["sync", "b"]);
    shop.work("b", "sed -i '/^[<=>]/d' list");
    shop.task(0, &["integrate", "b"]);
    shop.task(0, &["remove", "b"]);
    assert_eq!(shop.read("list"), "b\na\n2\n3\n4\nmine\n");
    assert_eq!(shop.0.sh("find . -name .git; cat api/.env"), "api/.env");
    assert!(shop.events("b").iter().any(|event| event["type"] == "workspace.merge_conflict"));
}

#[test]
fn commands_at_the_same_time_lose_nothing() {
    let shop = &Shop::new();
    std::thread::scope(|scope| {
        for id in ["a", "b", "c", "d"] {
            scope.spawn(move || {
                shop.task(0, &["start", id, "--claim", id]);
                shop.0.add(&[format!(".worktrees/{id}/{id}")]);
                std::thread::scope(|twice| {
                    twice.spawn(|| shop.task(0, &["integrate", id, "--test", "true"]));
                    shop.task(0, &["integrate", id, "--test", "true"]);
                });
                shop.task(0, &["remove", id]);
            });
        }
    });
    let state = shop.0.sh("git status --porcelain; git branch; ls a b c d; git fsck --no-dangling");
    assert_eq!(state, "* main\na\nb\nc\nd\n");
}

#[test]
fn links_land_as_links_and_no_name_of_a_repository_or_worktree_lands() {
    let shop = after("ln -s ../../outside api/out; rm web/w; ln -s ../secrets/key web/w");
    shop.task(0, &["integrate", "a"]);
    assert_eq!(
        shop.0.sh("git status -s; readlink api/out web/w"),
        "../../outside\n../secrets/key\n"
    );
    // Git's index takes few of these names, but a tree takes all, and so does an index by force.
    for name in [".git", ".GIT", ".worktrees", ".."] {
        let stand_in = "-".repeat(name.len());
        shop.0.sh(&format!(
            r#"cd .worktrees/a; git reset -q --hard main
            git update-index --add --cacheinfo 100644,$(git rev-parse :list),{stand_in}/config
            python3 -c 'import hashlib, sys
index = open(sys.argv[1], "r+b")
body = index.read()[:-20].replace(b"{stand_in}/config", b"{name}/config")
index.seek(0); index.write(body + hashlib.sha1(body).digest())' ../../.git/worktrees/a/index"#
        ));
        let rework = &shop.task(1, &["integrate", "a"])["rework"];
        assert_eq!(rework["reason"], "forbidden");
        assert_eq!(rework["files"], json!([format!("{name}/config")]));
    }
}

#[test]
fn a_task_starts_from_and_lands_on_the_target_that_is_named() {
    let shop = Shop::new();
    shop.0.sh("git checkout -qb next; echo N > list; git commit -qam next; git checkout -q main");
    shop.refuses(&["start", "a", "--target", "none"], "none is not a branch");
    shop.task(0, &["start", "a", "--target", "next"]);
    shop.0.sh("echo A >> .worktrees/a/list; git worktree add -q ../linked next");
    shop.refuses(&["integrate", "a"], "has the target checked out");
    shop.0.sh("git worktree remove ../linked");
    shop.task(0, &["integrate", "a"]);
    let state = shop.0.sh("git status -s; git rev-list --count main; git show next:list");
    assert_eq!(state, "1\nN\nA\n");
}

#[test]
fn a_conflict_without_markers_needs_a_change_or_a_word() {
    let shop = Shop::new();
    shop.0.sh(r"printf '\0' | tee one.png two.png; git add -A; git commit -qm pictures");
    for (id, script) in [("a", "rm api/a; echo A > web/w"), ("b", "echo B > api/a; rm web/w")] {
        shop.task(0, &["start", id, "--allow-overlap"]);
        shop.0.sh(&format!("cd .worktrees/{id}; printf {id} | tee -a one.png two.png; {script}"));
    }
    shop.task(0, &["integrate", "a"]);
    shop.task(1, &["sync", "b"]);
    let open = || shop.task(1, &["integrate", "b"])["rework"]["files"].clone();
    assert_eq!(open(), json!(["api/a", "one.png", "two.png", "web/w"]));
    // What a later merge does to a file is not the task's doing.
    shop.0.sh("echo M > web/w; git commit -qam other");
    shop.task(1, &["sync", "b"]);
    shop.0.sh("cd .worktrees/b; printf a >> one.png; rm api/a");
    assert_eq!(open(), json!(["two.png", "web/w"]));
    shop.refuses(&["resolve", "b", "two.png", "list"], "list is not in conflict");
    shop.task(0, &["resolve", "b", "./two.png"]);
    assert_eq!(open(), json!(["web/w"]));
    shop.task(0, &["resolve", "b", "web/w"]);
    shop.task(0, &["integrate", "b"]);
    assert_eq!(shop.0.sh("cat one.png two.png web/w; test ! -e api/a"), "\0ba\0bM\n");
}

#[test]
fn the_target_s_attributes_say_how_files_merge() {
    let shop = Shop::new();
    shop.0.sh("echo 'a merge=union' > api/.gitattributes; echo 'list -merge' > .gitattributes
        git add -A; git commit -qm attributes");
    shop.task(0, &["start", "a"]);
    shop.0.sh("echo M > api/a; sed -i s/5/M/ list; git commit -qam other
        cd .worktrees/a; echo A > api/a; sed -i s/1/A/ list");
    assert_eq!(shop.task(1, &["integrate", "a"])["rework"]["files"], json!(["list"]));
}

/// Cargo looks for a workspace and for settings in the folders above a package.
#[test]
fn cargo_builds_in_a_task_s_worktree_and_in_its_trial() {
    let shop = Shop::new();
    shop.0.sh(r#"printf '[package]\nname = "shop"\nedition = "2021"\n' > Cargo.toml
        mkdir src .cargo; echo 'term.quiet = true' > .cargo/config.toml
        echo 'fn main() {}' > src/main.rs; echo /target >> .gitignore
        git add -A; git commit -qm cargo"#);
    let tools = std::path::Path::new(env!("CARGO")).parent().unwrap();
    let host = format!("[host]\nread = ['{}']\n", tools.parent().unwrap().display());
    std::fs::write(shop.0.path("fs-agent.toml"), shop.read("fs-agent.toml") + &host).unwrap();
    assert!(shop.command(&["policy", "approve"]).output().unwrap().status.success());
    let prints = format!(
        "unset CARGO_TARGET_DIR; test $(PATH={}:$PATH cargo run --offline) = 42",
        tools.display()
    );
    shop.task(0, &["start", "a"]);
    shop.work("a", &format!(r#"echo 'fn main() {{ print!("42") }}' > src/main.rs; {prints}"#));
    let landed = shop.task(0, &["integrate", "a", "--test", &prints]);
    assert_eq!(landed["candidate"]["files"], json!(["Cargo.lock", "src/main.rs"]));
}
