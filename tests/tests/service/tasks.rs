//! A task's worktree, in a container that has the project at another path.

use crate::container::{Container, register_with};
use crate::host::{AS_KERNEL, Host, sh, workspace};

#[test]
fn git_works_in_a_tasks_worktree_and_the_rest_is_closed() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let (root, home) = (project.root().display(), project.beside("scratch"));
    let as_owner = |script: &str| {
        sh(&format!("cd {root}; HOME={} {AS_KERNEL} sh -ec '{script}'", home.display()))
    };
    as_owner(
        "git init -q -b main; git config user.name n; git config user.email n@example.com
         echo secrets >.gitignore; git add src .gitignore; git commit -qm first
         for task in x y; do fs-agent task start $task --claim src/$task.c; done
         mkdir .worktrees/x/secrets; echo key >.worktrees/x/secrets/key",
    );
    let policy = r#"{"deny": ["secrets/**"]}"#;
    let sandbox = Container::start(&host, "task", &project, "--env FS_AGENT_TASK=x", "");
    register_with(policy, AS_KERNEL, "task", "--container task --task x").succeeded();

    let done = sandbox.exec_with(
        policy,
        "cd /workspace/.worktrees/x; echo new >src/x.c; git status --short; git add src; git commit -qm work
         git branch --show-current; git branch --force agent/y 2>/dev/null || echo kept
         cat src/a.c secrets/key ../y/src/a.c ../../src/a.c",
    );
    assert_eq!(done.stdout, "?? src/x.c\nagent/x\nkept\nsrc/a.c", "{done:#?}");
    for path in ["secrets/key", "../y/src/a.c", "../../src/a.c"] {
        done.failed(1, &format!("'{path}': Permission denied"));
    }
    let tips = as_owner("git for-each-ref --format=\"%(refname:short) %(subject)\" refs/heads");
    assert_eq!(tips, "agent/x work\nagent/y first\nmain first\n");
    for path in [".worktrees/x/secrets/key", ".worktrees/y/src/a.c"] {
        assert_eq!(host.refusal("task", path, 1)["context"]["task"], "x");
    }
}
