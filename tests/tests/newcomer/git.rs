//! Under a policy from `init`, git works and cannot be made to run code.

use crate::Desk;

#[test]
fn daily_work_succeeds() {
    let desk = Desk::new("fs-agent init");
    let work = "git switch -qc config; echo a >a; git add a; git commit -qm a; git switch -q main
        git merge -q --no-ff -m merge config; echo b >a; git stash -q; git tag hooks; git gc -q
        mkdir -p b c/d; touch b/f; git add b; git mv b c/d";
    assert_eq!(desk.passes(&format!("fs-agent run --events ../events -- sh -ec '{work}'")), "");
    // Git's own attempt to remove `.git` is only left off the list, and another's is not.
    let refusal = &desk.json("grep filesystem.denied ../events")[0]["data"];
    assert_eq!([&refusal["operation"], &refusal["path"]], ["rmdir", ".git"]);
    desk.fails("fs-agent run -- rmdir .git", 1, "\n  rmdir .git by rmdir: protect");
    assert_eq!(desk.passes("git log -1 --format=%s"), "merge\n");
}

#[test]
fn no_run_undoes_a_commit() {
    let desk = Desk::new("echo work >a; git add a; git commit -qm work; fs-agent init");
    let objects = "find .git/objects -type f -exec cksum {} + | sort";
    let before = desk.passes(objects);
    desk.fails("fs-agent run -- rm -rf .git/objects", 1, "cannot change or remove those of others");
    desk.fails("fs-agent run -- $(git --exec-path)/git-gc --prune=now", 128, "run it outside");
    // Git copies the objects that it may not link to.
    let clone = "git clone -q . $TMPDIR/copy; cd $TMPDIR/copy; git fsck; rm -rf $PWD";
    desk.passes(&format!("fs-agent run -- sh -ec '{clone}'"));
    assert_eq!(desk.passes(objects), before);
    assert_eq!(desk.passes("git show HEAD:a"), "work\n");
}

#[test]
fn every_place_that_git_takes_code_from_is_protected() {
    let desk = Desk::new(
        "mkdir 'my{a,b}' tools; touch tools/check tools/other; git config core.hooksPath 'my{a,b}'
         git config include.path ../shared.cfg; ln -s ../../tools/check .git/hooks/pre-push
         fs-agent init",
    );
    let protected = ".git .git/{hooks/x,config,config.worktree,commondir,rebase-merge/todo} \
        .git/modules/a/b/{config,hooks/x,commondir} .git/worktrees/a/{commondir,config.worktree} \
        a/.git a/b/.git/config HEAD bare/HEAD .husky/pre-commit 'my{a,b}/pre-commit' shared.cfg \
        tools/check";
    desk.judges("refused", "write", protected);
    desk.judges("allowed", "read", protected);
    desk.judges("allowed", "write", ".git/{HEAD,index,logs/HEAD,worktrees/a/HEAD} tools/other");
    desk.judges("allowed", "write", "fs-agent.toml a/fs-agent.toml");

    let before = desk.passes("cat .git/config");
    desk.fails("fs-agent run -- git config core.pager evil", 4, "Permission denied");
    assert_eq!(desk.passes("cat .git/config"), before);
}

#[test]
fn the_scripts_that_gits_settings_name_are_protected() {
    let desk = Desk::new(
        r#"mkdir t; touch t/{clean,merge.py,text,login,hook,real,other} 't/a b' top.sh; ln -s real t/link
         git config filter.a.clean 't/clean %f'; git config merge.a.driver 'python3 t/merge.py %A'
         git config diff.a.textconv '"$(git rev-parse --show-toplevel)/t/text"'
         git config credential.https://a.invalid.helper "!$PWD/t/login --get"
         git config hook.a.command 'sh -c "t/hook; sh top.sh"'; git config filter.b.smudge "'t/a b'"
         git config core.sshCommand t/link; git config diff.external t/missing
         git config alias.l 'log t/other'; fs-agent init"#,
    );
    let scripts = "t/{clean,merge.py,text,login,hook,real,link,missing} 't/a b' top.sh";
    desk.judges("refused", "write", scripts);
    desk.judges("allowed", "write", "t/other t/new");
}

#[test]
fn from_a_subfolder_the_hooks_are_those_that_git_runs() {
    let desk = Desk::new("mkdir -p web/hooks; git config core.hooksPath web/hooks");
    desk.passes("cd web; fs-agent init");
    desk.judges("refused", "write", "--workspace web hooks/pre-commit");
    desk.judges("allowed", "write", "--workspace web web/hooks/pre-commit");
}

#[test]
fn what_runs_when_a_folder_is_entered_or_opened_is_protected() {
    let desk = Desk::new("echo {} >package.json; fs-agent init");
    let settings = "{,.,.config/}lefthook{.yml,.toml,-local.json} .lefthook/pre-commit/a prek.toml \
        {,a/}{.pre-commit-config.yaml,.lintstagedrc.json,lint-staged.config.js,mise.toml} .mise.toml \
        {,a/}.vscode/tasks.json .idea/workspace.xml .devcontainer/devcontainer.json .nvim.lua \
        .dir-locals.el a.code-workspace .claude/settings.json .mcp.json .agents/skills/a";
    desk.judges("refused", "write", settings);
    desk.judges("allowed", "read", settings);
    desk.judges("allowed", "write", "node_modules/a/{.vscode/a,.lintstagedrc} .config/other");
}

#[test]
fn a_project_with_no_repository_cannot_be_given_one() {
    let desk = Desk::new("fs-agent init");
    desk.fails(
        "rm -rf .git; fs-agent run -- sh -c 'echo gitdir: /tmp >.git'",
        2,
        "Permission denied",
    );
    assert!(!desk.0.path(".git").exists());
}
