//! `fs-agent run --image`.

use std::path::Path;
use std::process::Stdio;

use fs_tests::daemon::eventually;
use fs_tests::{Backend, Project, probe};
use serde_json::Value;

use crate::container::{ONLY_ONE_READ, READ_BOTH};
use crate::host::{Host, attempt, script, sh, workspace};

/// The start of a command line that keeps its state beside `project`.
fn run(program: &Path, project: &Project, image: &str) -> String {
    let (root, home) = (project.root().display(), project.beside("home"));
    let (home, program) = (home.display(), program.display());
    format!("cd '{root}'; export HOME={home} SECRET=host; exec {program} run --image {image}")
}

fn is_left(project: &Project) -> bool {
    let volume = project.root().display();
    !sh(&format!("docker ps --all --quiet --filter 'volume={volume}'")).is_empty()
        || !project.sh("find ../home -name 'fs-agent-*'").is_empty()
}

#[test]
fn the_command_is_isolated_and_held_to_the_policy() {
    let (host, mut project) = (Host::shared(), workspace(&[]));
    // Docker's options give a meaning to each of these marks.
    project.sh("echo 'deny = [\".env\"]' >fs-agent.toml; touch events; chown 10001 *");
    project.sh("mv ../project '../a:b,\"c\"'");
    project.move_root(project.beside("a:b,\"c\""));
    let work = format!(
        "{READ_BOTH}; id -u; echo ${{SECRET-unset}}; grep -c : /proc/net/dev
         grep -E \"CapBnd|NoNewPrivs\" /proc/self/status; cat /sys/fs/cgroup/pids.max
         for file in /x events /.fs-agent/job/events; do
             if (echo >>$file) 2>/dev/null; then echo wrote $file; fi
         done
         touch src/new /scratch/x /tmp/x; cat >/cache/kept; exit 7"
    );
    let start = run("fs-agent".as_ref(), &project, &host.image);
    let done = attempt(&format!("{start} --events events -- sh -ec '{work}' <<END\ninput\nEND"));
    done.failed(7, "read .env by cat");
    assert_eq!(done.stderr.matches("fs-agent: refused").count(), 1, "{done:#?}");
    let isolation = "10001\nunset\n1\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1\n512\n";
    assert_eq!(done.stdout, format!("{ONLY_ONE_READ}{isolation}"));
    assert_eq!(project.sh("stat -c %u src/new"), "10001\n");
    assert!(!is_left(&project));

    let first: Value = serde_json::from_str(&project.sh("grep -F .env events")).unwrap();
    let logged = host.refusal(first["context"]["run"].as_str().unwrap(), ".env", 1);
    assert_eq!(logged["data"]["backend"], Backend::current().word());

    // This build needs the host's C library, which the image lacks.
    let start = run(&probe().with_file_name("fs-agent"), &project, &host.image);
    let printed = sh(&format!("{start} -- sh -c '{READ_BOTH}; cat /cache/kept'"));
    assert_eq!(printed, format!("{ONLY_ONE_READ}input\n"));
}

#[test]
fn the_container_is_removed_even_if_the_launcher_is_killed() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let start = run("fs-agent".as_ref(), &project, &host.image);
    let mut launcher = script(&format!("{start} -- sh -c 'touch started; sleep 9999'"));
    let mut launcher = launcher.stdin(Stdio::null()).spawn().unwrap();
    eventually("it has started", || project.path("started").exists());
    assert!(is_left(&project));
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    eventually("it is removed", || !is_left(&project));
}

#[test]
fn a_tag_a_missing_image_and_roots_workspace_stop_the_launch() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let touch =
        |image| attempt(&format!("{} touch ran", run("fs-agent".as_ref(), &project, image)));
    touch("busybox:latest").failed(125, "a tag can move");
    let missing = format!("absent@sha256:{}", "0".repeat(64));
    touch(&missing).failed(125, "No such image");
    project.sh("chown 0 .");
    touch(&host.image).failed(125, "never runs as root");
    assert!(!project.path("ran").exists() && !is_left(&project));
}
