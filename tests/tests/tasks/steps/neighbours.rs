//! What one task does to the files that it may write costs the target and the others nothing.

use crate::after;

const LOOSE: &str = "loose() { echo .git/objects/$(git rev-parse $1 | sed 's,..,&/,'); }";

#[test]
fn a_forged_tree_of_the_target_lands_nothing() {
    let shop = after("echo A > api/a");
    let before = shop.0.sh(&format!(
        "{LOOSE}; echo M > list; git commit -qam later
        echo forged > ci/job; git add ci/job; forged=$(git write-tree); git reset -q --hard
        git checkout -q --detach; cp -f $(loose $forged) $(loose main:); git rev-parse main"
    ));
    // The owner's own housekeeping packs it without a look.
    for script in ["true", "git repack -dq 2>/dev/null || :"] {
        shop.0.sh(script);
        for words in [&["integrate", "a"][..], &["sync", "a"], &["start", "b", "--target=main"]] {
            shop.refuses(words, "tampered");
        }
    }
    assert_eq!(shop.0.sh("git rev-parse main; cat ci/job"), before + "ci/job");
}

#[test]
fn a_task_that_spoils_its_own_part_of_git_holds_up_no_other() {
    let shop = after("echo A > api/a; git commit -qam a");
    let (own, branch) = (".git/worktrees/a", ".git/refs/heads/agent/a");
    let scripts = [
        format!("echo ref: refs/heads/main > {own}/HEAD"),
        format!("{LOOSE}; rm -f $(loose agent/a:)"),
        format!("{LOOSE}; tip=$(loose agent/a); rm -f $tip; mkfifo $tip"),
        format!("rm {own}/HEAD {own}/index; mkfifo {own}/HEAD {own}/index"),
        format!("cd {own}; mkdir -p $(seq -s/ -f %0200g 30)"),
        format!("printf '%040d\\n' 1 > {branch}"),
        format!("rm {branch}; mkfifo {branch}"),
        format!("mkdir -p $(dirname {branch}); echo spoilt > {branch}"),
    ];
    for (turn, script) in scripts.iter().enumerate() {
        let id = &format!("t{turn}");
        shop.0.sh(script);
        shop.task(0, &["start", id, "--claim", id]);
        shop.0.add(&[format!(".worktrees/{id}/{id}")]);
        shop.task(0, &["integrate", id]);
        shop.task(0, &["remove", id]);
    }
    shop.task(0, &["remove", "a", "--force"]);
    assert_eq!(
        shop.0.sh("git branch; git status -s; cat t0 t6"),
        "* main\n.worktrees/t0/t0.worktrees/t6/t6"
    );
}

#[test]
fn git_is_not_left_waiting_on_a_fifo() {
    let shop = after("echo A > api/new; mkfifo api/.gitignore");
    shop.refuses(&["integrate", "a"], "FIFO");
    shop.0.sh("rm .worktrees/a/api/.gitignore");
    shop.task(0, &["integrate", "a"]);
}
