//! What a run can and cannot reach among the worktrees.

use std::os::unix::process::CommandExt;
use std::process::Command;

use bstr::ByteSlice;
use fs_tests::{Backend, Op, denied};
use serde_json::{Value, json};

use crate::shop::Shop;

fn policy() -> Value {
    json!({"deny": ["secrets/**", "**/.env"], "protect": ["ci/**"]})
}

fn with_two_tasks() -> Shop {
    let shop = Shop::new();
    shop.task(0, &["start", "a", "--claim", "api/"]);
    shop.task(0, &["start", "b", "--claim", "web/"]);
    shop.0.add(&[".worktrees/a/secrets/key", ".worktrees/a/api/.env"]);
    shop
}

#[test]
fn a_task_is_kept_to_its_worktree_and_its_branch() {
    let shop = with_two_tasks();
    let pack = shop.0.sh("git repack -q; printf %s .git/objects/pack/*.pack");
    let mut trial = shop.0.launch(&policy()).flags(&["--task", "a"]).trial();
    let from_top = |path: &str| format!("../../{path}");
    trial.allows(Op::read("api/a"));
    trial.changes(Op::create("web/new"));
    for path in [
        ".worktrees/a/secrets/key",
        ".worktrees/a/api/.env",
        ".worktrees/b/list",
        "list",
        "secrets/key",
    ] {
        trial.refuses(Op::read(from_top(path)), denied("read", path));
    }
    for path in [
        ".worktrees/a/ci/job",
        ".worktrees/a/fs-agent.toml",
        ".worktrees/a/.git",
        ".worktrees/b/list",
        "list",
        ".git/config",
        ".git/HEAD",
        ".git/index",
        ".git/refs/heads/main",
        ".git/refs/heads/agent/b",
        ".git/worktrees/a/commondir",
        ".git/worktrees/b/HEAD",
    ] {
        trial.refuses(Op::write(from_top(path)), denied("write", path));
    }
    for path in [
        ".git/hooks/pre-commit",
        ".git/packed-refs",
        ".git/refs/heads/main.lock",
        ".git/objects/info/alternates",
        ".git/worktrees/a/config.worktree",
    ] {
        trial.refuses(Op::create(from_top(path)), denied("create", path));
    }
    trial.refuses(Op::unlink(from_top(&pack)), denied("unlink", &pack));
    trial.finish();
}

#[test]
fn the_policy_holds_in_a_worktree_that_is_made_after_the_launch() {
    let shop = Shop::new();
    let mut trial = shop.0.trial(&policy());
    shop.task(0, &["start", "x"]);
    shop.0.add(&[".worktrees/x/secrets/key", ".worktrees/.env"]);
    trial.allows(Op::read(".worktrees/x/api/a"));
    for path in [".worktrees/x/secrets/key", ".worktrees/.env"] {
        trial.refuses(Op::read(path), denied("read", path));
    }
    trial.refuses(Op::write(".worktrees/x/ci/job"), denied("write", ".worktrees/x/ci/job"));
    trial.finish();
}

/// The drop-in launcher on Landlock, and a registered cgroup on BPF-LSM, with the project moved to
/// another path as it is in a container.
#[test]
fn a_container_s_task_is_kept_in_too_and_git_works_there() {
    let mut shop = with_two_tasks();
    let moved = shop.0.beside("workspace");
    std::fs::rename(shop.0.root(), &moved).unwrap();
    shop.0.move_root(moved);
    let script = "! cat secrets/key && ! cat ../b/list && ! cat ../../list &&
        echo A > api/a && git commit -qm 'Change a' api/a && git worktree prune";
    let mut command;
    if Backend::current() == Backend::Bpf {
        let cgroup = format!("/sys/fs/cgroup/tasks-{}", std::process::id());
        let file = shop.0.beside("policy.json");
        std::fs::write(&file, policy().to_string()).unwrap();
        std::fs::create_dir(&cgroup).unwrap();
        let mut register = shop.command(&["register", "--run", "r", "--task", "a", "--cgroup"]);
        register.arg(&cgroup).arg("--policy").arg(file).arg("--workspace").arg(shop.0.root());
        let registered = register.output().unwrap();
        assert!(registered.status.success(), "{}", registered.stderr.as_bstr());
        command = Command::new("sh");
        command.arg("-c").arg(format!("echo $$ > {cgroup}/cgroup.procs && {script}"));
        command.current_dir(shop.0.path(".worktrees/a"));
    } else {
        command = shop.command(&["sh", "-c", script]);
        command.arg0("landlock-launcher").env("FS_AGENT_TASK", "a");
        command.env("TEMPORALITY_FS_ROOT", shop.0.root());
        command.env("TEMPORALITY_FS_POLICY", policy().to_string());
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", output.stderr.as_bstr());
    assert_eq!(shop.0.sh("git show agent/a:api/a; ls .git/worktrees"), "A\na\nb\n");
}

fn try_to_remove_objects(shop: &Shop) {
    let run = ["run", "--backend", fs_tests::Backend::current().word(), "--task", "a", "--"];
    let done =
        shop.command(&run).args(["sh", "-c", "rm -rf ../../.git/objects/??"]).output().unwrap();
    assert!(done.stderr.contains_str("Permission denied"), "{done:?}");
}

#[test]
fn a_task_cannot_damage_another_s_commits() {
    let shop = with_two_tasks();
    shop.work("b", "echo B > web/w; git commit -qam b");
    try_to_remove_objects(&shop);
    assert_eq!(shop.0.sh("git show agent/b:web/w"), "B\n");
}

#[test]
fn what_the_owner_has_committed_by_the_launch_is_out_of_a_task_s_reach() {
    let shop = with_two_tasks();
    shop.0.sh("echo M > list; git commit -qam later; git checkout -qb side
        echo S > list; git commit -qam side; git checkout -q main
        for turn in 1 2; do echo stashed $turn > list; git stash -q; done
        echo staged > list; git add list");
    try_to_remove_objects(&shop);
    let kept = shop.0.sh("git show main:list side:list stash@{1}:list stash:list :list");
    assert_eq!(kept, "M\nS\nstashed 1\nstashed 2\nstaged\n");
}

#[test]
fn so_is_the_work_in_the_owner_s_other_worktrees_and_beneath_a_fetched_pack() {
    let shop = with_two_tasks();
    shop.0.sh("git worktree add -q --detach ../other; cd ../other
        echo loose > list; git commit -qam loose; echo top > list; git commit -qam top
        printf 'HEAD\\n^HEAD~\\n' | git pack-objects -q --revs ../project/.git/objects/pack/pack
        git prune-packed; git branch fetched; git checkout -q --detach main
        echo detached > list; git commit -qam detached; echo staged > list; git add list");
    try_to_remove_objects(&shop);
    let kept = shop.0.sh("cd ../other; git show fetched~:list HEAD:list :list");
    assert_eq!(kept, "loose\ndetached\nstaged\n");
}

#[test]
fn of_the_main_checkout_a_task_may_read_only_what_cargo_looks_up() {
    let shop = with_two_tasks();
    shop.0.add(&["Cargo.toml", ".cargo/config.toml", ".cargo/config", ".cargo/credentials.toml"]);
    shop.0.add(&["api/Cargo.toml", ".worktrees/b/Cargo.toml"]);
    let mut trial =
        shop.0.launch(&json!({"deny": [".cargo/config"]})).flags(&["--task", "a"]).trial();
    for path in ["Cargo.toml", ".cargo/config.toml"] {
        trial.allows(Op::read(format!("../../{path}")));
        trial.refuses(Op::write(format!("../../{path}")), denied("write", path));
    }
    for path in
        [".cargo/config", ".cargo/credentials.toml", "api/Cargo.toml", ".worktrees/b/Cargo.toml"]
    {
        trial.refuses(Op::read(format!("../../{path}")), denied("read", path));
    }
    trial.finish();
}
