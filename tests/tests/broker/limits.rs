//! The broker works within the limits that the run was started with.

use fs_tests::{Launch, Project};

use crate::{deny_env, output, under};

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
