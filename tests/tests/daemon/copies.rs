//! Registered runs, and git's copies of denied files.

use std::process::Command;

use fs_tests::daemon::{Cgroup, Daemon, ask};
use fs_tests::{Project, agent};
use serde_json::json;

use crate::{FILES, fails, policy, read, refused, with};

const TRACKED: &str = "commit() { git -c user.name=T -c user.email=t@localhost commit -qm .; }
    echo hidden >.env; git init -q; git add .env src; commit";

#[test]
fn an_older_copy_is_closed_to_a_registered_run() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    project.sh(&format!("{TRACKED}; git rm -q --cached .env; commit; git gc -q"));
    let cgroup = Cgroup::new("/older");
    ask("register", &cgroup.registration("older", &project, &policy())).unwrap();
    let (mut inside, packs) = (cgroup.probe(&project), project.sh("ls .git/objects/pack/*.pack"));
    let (closed, open): (Vec<_>, Vec<_>) = packs.lines().partition(|it| it.contains("-closed-"));
    assert_eq!((read(&mut inside, closed[0]), read(&mut inside, open[0])), (refused(), Ok(0)));
    assert_eq!(project.sh("git fsck --strict >&2; git show HEAD~:.env"), "hidden\n");
}

#[test]
fn a_repository_that_the_workspaces_owner_cannot_read_is_checked() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    project.sh(&format!("{TRACKED}; chown 4242 .; chown -R 4243 .git; chmod 700 .git"));
    let cgroup = Cgroup::new("/private");
    // Both users must be able to reach the workspace.
    project.sh("chmod a+x . ..");
    fails(ask("register", &cgroup.registration("private", &project, &policy())), "unsafe", ".env");
}

#[test]
fn the_drop_in_launcher_learns_that_its_run_may_read_the_copies() {
    let _daemon = Daemon::get();
    for (name, allows) in [("allowed", true), ("unallowed", false)] {
        let (project, cgroup) = (Project::with(FILES), Cgroup::new(&format!("/{name}")));
        let request = cgroup.registration(name, &project, &json!({}));
        ask("register", &with(request, "allow_git_history", json!(allows))).unwrap();
        project.sh(TRACKED);
        let procs = cgroup.folder().join("cgroup.procs");
        let script = r#"echo $$ >"$1"; exec -a landlock-launcher "$2" git show HEAD:.env"#;
        let mut launcher = Command::new("bash");
        launcher.args(["-c", script, "-"]).arg(procs).arg(agent());
        launcher.current_dir(project.root()).env("TEMPORALITY_FS_ROOT", project.root());
        let output = launcher.env("TEMPORALITY_FS_POLICY", policy().to_string()).output().unwrap();
        let says_so = String::from_utf8_lossy(&output.stderr).contains("closed git's copies");
        assert_eq!((output.stdout == b"hidden\n", says_so), (allows, !allows), "{output:?}");
    }
}
