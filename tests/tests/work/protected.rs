//! A git command that would change a file which the run cannot write changes nothing, and says why.

use bstr::ByteSlice;
use fs_tests::{Project, in_guest};
use serde_json::json;

const FIRST: &str = "git init -qb main; git config user.name T; git config user.email t@localhost
    git add .; git commit -qm first";
/// `theirs` changes the protected `ci/job` and `a`; `plain` changes only `a`.
const BRANCHES: &str = "
    git switch -qc theirs; echo new >>ci/job; echo b >>a; git commit -qam theirs
    git switch -qc plain main; echo c >>a; git commit -qam plain; git switch -q main";
const STATE: &str = "git rev-parse HEAD; git symbolic-ref HEAD; git status -s; git diff HEAD
    git stash list; ls .git | grep -v FETCH_HEAD";

/// What the user does first, a command that must be stopped, and a like one that must work.
#[rustfmt::skip]
const CASES: &[[&str; 3]] = &[
    ["", "git switch theirs", "git switch plain"],
    ["", "git -C ci -c a.b=c checkout -qb mine theirs", "git checkout -qb mine"],
    ["git switch -q theirs; git switch -q main", "git checkout -", "git checkout theirs -- a"],
    ["git remote add o .; git update-ref refs/remotes/o/far theirs", "git checkout far", "git checkout a"],
    ["", "git switch --orphan empty", "git checkout --orphan full"],
    ["", "git checkout theirs .", "git restore -s theirs -- a"],
    ["echo x | tee -a z >>ci/job", "git restore .", "git restore --staged ."],
    ["echo x | tee -a z >>ci/job", "git checkout -f", "git switch plain"],
    ["echo x | tee -a z >>ci/job", "git reset --hard", "git reset --keep plain"],
    ["touch -d 2001-01-01 ci/job", "git reset --hard theirs", "git reset --hard plain"],
    ["", "git merge -m 'a message' theirs", "git merge plain"],
    ["echo x >>ci/job", "git merge --autostash plain", "git merge plain"],
    ["git switch -q theirs; git branch -q -u plain", "git rebase", "git rebase main"],
    ["git switch -q theirs; git switch -qc z main; echo z >>z; git commit -qam z; git switch -q theirs",
     "git rebase z", "git merge --no-edit z"],
    ["", "git pull . theirs", "git pull . plain"],
    ["echo z >>z; git commit -qam z", "git pull --rebase . theirs", "git pull --rebase . plain"],
    ["", "git cherry-pick main..theirs", "git cherry-pick plain"],
    ["git switch -q theirs; echo z >>z; git commit -qam z", "git revert --no-edit HEAD HEAD~", "git revert --no-edit HEAD"],
    ["echo x | tee -a z >>ci/job", "git stash", "git stash push -m only -- z"],
    ["touch ci/job2 y; echo x >>z", "git stash -u", "git stash"],
    ["echo x | tee -a z >>ci/job; git stash -q", "git stash pop", "git stash drop"],
    ["", "git diff main theirs | git apply", "git diff main plain | git apply --index"],
    ["git mv ci/job job; git diff --cached >.git/p; git reset -q --hard", "git apply .git/p", "git apply --cached .git/p"],
    ["", "git format-patch -1 --stdout theirs | git am", "git format-patch -1 --stdout plain | git am"],
    ["mkdir ci/job.d; touch ci/job.d/x y", "cd ci; git clean -qfd ..", "git clean -fd -e ci"],
    ["", "git rm -r .", "git rm -r --cached ci"],
    ["", "git read-tree -mu HEAD theirs", "git read-tree -mu HEAD plain"],
    ["git config alias.go 'switch -q'", "git go theirs", "git go plain"],
    ["git config alias.go '!git switch'", "git go theirs", "git go plain"],
];

fn project(then: &str) -> Project {
    with_history(FIRST, then)
}

fn with_branches(then: &str) -> Project {
    with_history(&format!("{FIRST}\n{BRANCHES}"), then)
}

fn with_history(history: &str, then: &str) -> Project {
    let project = Project::with(&["a", "ci/job", "z"]);
    project.sh(&format!("{history}\n{then}"));
    project
}

/// Whether `script` succeeds in a run, and its standard error.
fn run(project: &Project, script: &str) -> (bool, String) {
    let launch = project.launch(&json!({"protect": ["ci/**"]}));
    let done = launch.command(&["sh", "-ec", script]).output().unwrap();
    (done.status.success(), done.stderr.to_str_lossy().into())
}

#[test]
fn each_command_is_whole_or_changes_nothing() {
    // The backend only supplies the rules, so an emulated guest tries the first and the last.
    for [before, stopped, works] in
        CASES.iter().step_by(if in_guest() { CASES.len() - 1 } else { 1 })
    {
        let project = with_branches(before);
        let state = project.sh(STATE);
        let (passed, said) = run(&project, stopped);
        assert!(!passed && said.contains("was not started"), "{stopped}: {said}");
        assert!(said.contains("\n  ci/job") && said.contains("protect"), "{stopped}: {said}");
        assert_eq!(project.sh(STATE), state, "{stopped}");
        let (passed, said) = run(&project, works);
        assert!(passed && !said.contains("fs-agent"), "{works}: {said}");
    }
}

#[test]
fn a_narrow_write_list_counts_too() {
    let project = with_branches("");
    let launch = project.launch(&json!({"write": ["a", ".git/**"]}));
    let done = launch.command(&["git", "merge", "theirs"]).output().unwrap();
    assert!(done.stderr.contains_str("\n  ci/job: "), "{done:?}");
    assert_eq!((done.status.code(), &*project.sh("git status -s")), (Some(128), ""));
}

#[test]
fn a_hook_that_sets_edits_aside_loses_none() {
    let project = project(
        "printf '#!/bin/sh -e\\ngit diff >.git/aside; git checkout -q -- .; git apply .git/aside' \
           >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
         echo x | tee -a a z >>ci/job; git add a",
    );
    let state = project.sh("git status -s; git diff");
    let (passed, said) = run(&project, "git commit -qm next");
    assert!(!passed && said.contains("\n  ci/job") && said.contains("`git add`"), "{said}");
    assert_eq!(project.sh("git status -s; git diff"), state);

    // The rest does not depend on the backend.
    if in_guest() {
        return;
    }
    assert_eq!(run(&project, "git add ci/job; git commit -qm next"), (true, String::new()));
    assert_eq!(project.sh("git status -s; cat z"), " M z\nzx\n");
}

#[test]
fn edits_that_a_hook_loses_with_the_real_git_are_put_back() {
    let cases = [
        ("checkout -- .", "a; git add -N new"),
        ("checkout -- .", "a"),
        ("reset --hard", "a ci new"),
    ];
    for (hook, stage) in cases.iter().take(if in_guest() { 1 } else { cases.len() }) {
        let project = project(&format!(
            "printf '#!/bin/sh\\n/usr/bin/git {hook}; echo fixed >>a; exit 1' >.git/hooks/pre-commit
             chmod +x .git/hooks/pre-commit; echo x | tee -a a z new >>ci/job; git add {stage}"
        ));
        let state = "git status -s -- ci new z; cat ci/job new z";
        let before = project.sh(state);
        let (passed, said) = run(&project, "cd ci; git commit -qm next");
        assert!(!passed && said.contains("have been put back:\n"), "{said}");
        assert_eq!(project.sh(state), before);
        assert!(project.sh("cat a").ends_with("fixed\n"), "the hook's own change stays");
    }
}

#[test]
fn a_commit_is_not_started_if_the_edits_cannot_be_recorded() {
    let project = project(
        "printf '#!/bin/sh\\n/usr/bin/git checkout -- .' >.git/hooks/pre-commit
         chmod +x .git/hooks/pre-commit; echo x | tee -a z >>ci/job
         echo 'z filter=broken' >.git/info/attributes
         git config filter.broken.clean false; git config filter.broken.required true",
    );
    let (passed, said) = run(&project, "git commit -q --allow-empty -m next");
    assert!(!passed && said.contains("cannot be recorded"), "{said}");
    assert_eq!(project.sh("cat z; ls .git | grep index"), "zx\nindex\n");
}

#[test]
fn an_edit_to_a_denied_file_does_not_stop_a_commit() {
    let project = project(
        "echo '#!/bin/sh' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
         echo x | tee -a a >>z; git add a",
    );
    let launch = project.launch(&json!({"deny": ["z"]})).flags(&["--allow-git-history"]);
    let done = launch.command(&["git", "commit", "-qm", "next"]).output().unwrap();
    assert!(done.status.success(), "{done:?}");
    assert_eq!(project.sh("git status -s"), " M z\n");
}

#[test]
fn tidying_is_skipped_only_where_the_run_cannot_remove_objects() {
    let project = project("git config gc.auto 1");
    let before = project.sh("git count-objects");
    let (passed, said) =
        run(&project, "git gc -q; git repack -adq; git maintenance run --quiet; git prune");
    assert!(
        passed && said.lines().count() == 1 && said.contains("`git prune` is skipped"),
        "{said}"
    );
    assert_eq!(project.sh("git count-objects"), before);
    let own = "cd $TMPDIR; git init -q own; cd own; git hash-object -w --stdin </dev/null
        git gc -q --prune=now; test \"$(git count-objects)\" = '0 objects, 0 kilobytes'";
    assert_eq!(run(&project, own), (true, String::new()));
}
