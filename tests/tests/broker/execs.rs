//! What an exec loads is judged before it runs, and ordinary execs do not notice.

use fs_tests::Project;
use serde_json::json;

use crate::{compile, deny_env, output, put};

const RACE: &str = include_str!("programs/exec-race.c");

/// `set_up` makes programs in `open` and `shut` that print a line with their folder's name.
#[track_caller]
fn only_the_allowed_one_runs(set_up: &str, words: &[&str]) {
    let project = Project::with(&["open/", "shut/", "link -> open"]);
    let race = compile(&project, "race", RACE);
    project.sh(&format!("for d in open shut; do {set_up}; chmod +x $d/*; done"));
    let launch = project.launch(&json!({"deny": ["shut/**"]}));
    let printed = output(launch.command(&[&[race.as_str()], words].concat()));
    assert!(printed.contains("open") && !printed.contains("shut"), "{printed}");
    eprintln!("{}", printed.lines().last().unwrap());
}

#[test]
fn rewriting_the_path_never_runs_a_denied_program() {
    only_the_allowed_one_runs("cp ../race $d/x", &["open/x", "shut/x"]);
}

#[test]
fn rewriting_the_path_never_shows_a_denied_scripts_first_line() {
    let script = "echo \"#!/usr/bin/printf $d%.0s\\\\\\\\n\" > $d/x";
    only_the_allowed_one_runs(script, &["open/x", "shut/x"]);
}

#[test]
fn a_tracer_in_the_run_does_not_get_a_denied_program_past_its_exec_stop() {
    only_the_allowed_one_runs("cp ../race $d/x", &["open/x", "shut/x", "traced"]);
}

#[test]
fn swapping_a_link_never_makes_a_denied_program_the_loader() {
    // Linux 6.1 cannot load a loader that has no writable data.
    let build = r#"echo "int data = 1; void _start(void) { syscall(1, 1, \"$d\", 4); syscall(1, 1, (char[]){10}, 1); syscall(60, 0); }" |
        cc -w -static -nostartfiles -o $d/x -x c -
        echo 'int main() {}' | cc -Wl,--dynamic-linker=link/x -o main -x c -"#;
    only_the_allowed_one_runs(build, &["./main"]);
}

#[test]
fn a_child_of_the_broker_cannot_make_it_its_tracer() {
    let project = Project::with(&[]);
    let source = r#"#include <stdio.h>
        #include <sys/ptrace.h>
        #include <unistd.h>
        int main(void) {
            for (int broker = getppid(), orphan = 0; orphan < 2; orphan++) {
                if (orphan && fork()) return 0;
                while (getppid() != broker) usleep(1000);
                dprintf(1, "%ld %m\n", ptrace(PTRACE_TRACEME, 0, 0, 0));
            }
            execl("/bin/grep", "grep", "TracerPid", "/proc/self/status", NULL);
        }"#;
    let program = compile(&project, "orphan", source);
    let printed = output(project.launch(&deny_env()).command(&[program]));
    assert_eq!(printed, "-1 Operation not permitted\n".repeat(2) + "TracerPid:\t0\n");
}

#[test]
fn scripts_threads_and_tracers_run_programs_as_they_do_unconfined() {
    let project = Project::with(&[]);
    let script = put(&project, "execs.py", include_str!("programs/execs.py"));
    let printed = output(
        project.launch(&deny_env()).command(&["/usr/bin/python3".as_ref(), script.as_os_str()]),
    );
    assert_eq!(printed, project.sh(&format!("/usr/bin/python3 {}", script.display())));
    assert!(printed.ends_with("traced\n"), "{printed}");
}
