//! The broker works within the limits that the run was started with.

use fs_tests::{Launch, Project};

use crate::{deny_env, output, reachable_agent, results, under};

#[test]
fn a_hundred_waiting_fifos_need_few_descriptors_and_no_threads() {
    let project = Project::with(&[]);
    let script =
        "mkfifo $(seq 100); for i in $(seq 100); do (echo >> waiting; read x < $i; echo $x) & done
        until [ $(cat waiting | wc -l) = 100 ]; do sleep 0.1; done
        test $(ls /proc/$PPID/task | wc -l) -lt 50
        for i in $(seq 100); do echo x > $i; done; wait";
    let limit = crate::put(&project, "limit", "#!/bin/sh\nulimit -n 256; exec \"$@\"");
    project.sh("chmod +x ../limit; touch waiting");
    let command = Launch::new(&project, Some(&deny_env())).command(&["sh", "-ec", script]);
    assert_eq!(output(under(limit.to_str().unwrap(), &command)), "x\n".repeat(100));
}

#[test]
fn a_fifo_meets_an_outsider_at_either_end() {
    let project = Project::with(&[]);
    project.sh("mkfifo in out");
    let mut run =
        project.launch(&deny_env()).command(&["sh", "-c", "cat < in > out"]).spawn().unwrap();
    assert_eq!(project.sh("echo through > in; cat out"), "through\n");
    assert!(run.wait().unwrap().success());
}

/// The launcher and the broker's three threads leave room for two processes of six.
#[test]
fn at_the_limit_on_processes_a_fifo_works_or_the_launch_says_why_not() {
    let project = Project::with(&[]);
    let agent = reachable_agent(&project);
    project.sh("chmod 777 . ../home");
    // The limit does not hold for root, and counts all of a user's processes in one namespace.
    let is_root = rustix::process::geteuid().is_root();
    let user = if is_root { "setpriv --reuid 54321 --regid 54321 --clear-groups" } else { "" };
    let run = |limit: u32| {
        let script = format!(
            "exec {user} unshare --map-current-user prlimit --nproc={limit} {agent} run \
            --backend landlock --deny .env -- sh -c 'mkfifo q; cat q & echo hi > q; wait'"
        );
        let mut command = std::process::Command::new("sh");
        results(
            command
                .args(["-c", &script])
                .current_dir(project.root())
                .env("HOME", project.beside("home")),
        )
    };
    for limit in 1..=4 {
        let (status, _, stderr) = run(limit);
        assert!(status == Some(125) && stderr.starts_with("fs-agent: cannot start"), "{stderr}");
    }
    assert_eq!(run(6), (Some(0), "hi\n".into(), String::new()));
}
