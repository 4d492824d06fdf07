//! `run` stands in for its command: status, signals, terminal and descriptors.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use fs_tests::{Event, Project, agent, denied};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{compile, deny_env, output, put, results, run, under};

/// Starts a shell script, and waits for its first line.
fn start(mut command: Command) -> (Child, BufReader<ChildStdout>) {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    (child, stdout)
}

#[test]
fn the_status_is_the_commands_or_says_whose_failure_it_was() {
    let project = Project::with(&["plain"]);
    for (words, wanted, says) in [
        (&["--", "sh", "-c", "exit 7"][..], 7, ""),
        (&["sh", "-c", "exit 0"], 0, ""),
        (&["--", "./plain"], 126, "cannot run ./plain: Permission denied"),
        (&["--", "no\x1bsuch"], 127, r"cannot run no\u{1b}such: No such file"),
        (&["--", ""], 127, "No such file"),
        (&["--deny", "[", "--", "true"], 125, "["),
        (&["--workspace", "missing", "--", "true"], 125, "missing"),
        (&["--events", "missing/events", "--", "true"], 125, "missing/events"),
        (&["--backend", "other", "--", "true"], 125, "other"),
        (&["--denny", "x", "--", "true"], 125, "--denny"),
        (&[], 125, "COMMAND"),
    ] {
        let (status, _, stderr) = results(&mut run(&project, words));
        assert_eq!(status, Some(wanted), "{words:?}: {stderr}");
        assert!(
            stderr.contains(says) && stderr.is_empty() == says.is_empty(),
            "{words:?}: {stderr}"
        );
    }
}

#[test]
fn the_command_is_looked_for_as_a_shell_would() {
    let project = Project::with(&["plain/tool", "denied/tool", "file"]);
    project.sh("echo 'echo \"$0\" \"$1\"' > tool; chmod +x tool denied/tool");
    for (path, wanted, says) in [
        ("missing:file:plain:denied::missing", 0, "./tool word\n"),
        ("plain:missing", 126, ""),
        ("denied:missing", 126, ""),
        ("missing:file", 127, ""),
    ] {
        let mut command = run(&project, &["--deny", "denied", "--", "tool", "word"]);
        let (status, stdout, stderr) = results(command.env("PATH", path));
        assert_eq!((status, &*stdout), (Some(wanted), says), "{path}: {stderr}");
        assert_eq!(stderr.contains("denied/tool"), path.contains("denied"), "{stderr}");
    }
}

/// They are compiled while the command is being started.
#[test]
fn host_rules_that_are_too_complex_stop_the_launch() {
    let project = Project::with(&[]);
    let policy = json!({"host": {"deny": [format!("/srv/*a{}", "?".repeat(24))]}});
    let (status, _, stderr) = results(&mut project.launch(&policy).command(&["touch", "started"]));
    assert_eq!(status, Some(125), "{stderr}");
    assert!(stderr.contains("too complex") && stderr.lines().count() == 1, "{stderr}");
    assert!(!project.path("started").exists());
}

#[test]
fn a_launch_that_waits_for_its_policy_ends_with_the_launcher() {
    let project = Project::with(&[]);
    project.sh("mkfifo policy.json");
    let mut command = run(&project, &["--policy", "policy.json", "--", "touch", "started"]);
    let launcher = command.stdout(Stdio::piped()).spawn().unwrap();
    let _writer = std::fs::File::create(project.path("policy.json")).unwrap();
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    // The output ends only when the broker has gone too.
    assert_eq!(launcher.wait_with_output().unwrap().status.signal(), Some(libc::SIGTERM));
    assert!(!project.path("started").exists());
}

/// A container's first process often collects no orphans.
#[test]
fn a_launch_that_is_given_up_leaves_no_process_behind() {
    let project = Project::with(&[]);
    let adopter = compile(&project, "adopter", include_str!("programs/adopter.c"));
    let complex = json!({"host": {"deny": [format!("/srv/*a{}", "?".repeat(24))]}});
    let complex = put(&project, "complex.json", &complex.to_string());
    for (words, status) in [
        (&["--policy", "missing.json", "--", "true"][..], 125),
        (&["--policy", complex.to_str().unwrap(), "--", "true"], 125),
        (&["--no-such-option"], 125),
        (&["--policy", "/dev/fd/3", "--", "true"], 125),
        (&["--events", "/dev/fd/5", "--", "true"], 125),
        (&["--", "no-such-program"], 127),
        (&["--backend", "landlock-only", "--", "true"], 0),
    ] {
        let printed = output(under(&adopter, &run(&project, words)));
        assert_eq!(printed, format!("{status} 0"), "{words:?}");
    }
}

#[test]
fn signals_reach_the_command_and_its_death_by_one_is_the_launchers() {
    let project = Project::with(&[]);
    let script = "trap 'echo got; trap - TERM' TERM; echo; while :; do sleep 0.05; done";
    let (mut launcher, mut stdout) =
        start(project.launch(&deny_env()).command(&["sh", "-c", script]));
    let mut line = String::new();
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    stdout.read_line(&mut line).unwrap();
    assert_eq!(line, "got\n");
    kill_process(Pid::from_child(&launcher), Signal::USR1).unwrap();
    assert_eq!(launcher.wait().unwrap().signal(), Some(libc::SIGUSR1));
}

#[test]
fn killing_the_launcher_kills_the_command() {
    let project = Project::with(&[]);
    let command = project.launch(&deny_env()).command(&["sh", "-c", "echo; exec sleep 9999"]);
    let (mut launcher, mut stdout) = start(command);
    launcher.kill().and_then(|()| launcher.wait()).unwrap();
    assert_eq!(stdout.read(&mut [0]).unwrap(), 0, "the last writer has gone");
}

#[test]
fn the_terminal_interrupts_stops_and_continues_the_command() {
    let project = Project::with(&["plain"]);
    let mut shell = Command::new("/usr/bin/python3");
    shell.arg(put(&project, "job.py", include_str!("programs/job.py")));
    shell.arg(agent()).args(["run", "--backend", "landlock", "--"]);
    shell.current_dir(project.root()).env("HOME", project.beside("home"));
    assert_eq!(output(shell), "stopped by SIGTSTP\ninterrupted 1 time, then read plain\n");
}

#[test]
fn the_command_inherits_what_the_launcher_was_given_and_no_more() {
    let project = Project::with(&["plain"]);
    // The C library keeps signal 33 for its threads, so only the first 32 are compared.
    let report = "ls /proc/self/fd; grep -E '^Sig(Blk|Ign)|^Umask' /proc/self/status \
        | sed -E '/^SigIgn/s/[0-9a-f]{8}//'; ulimit -n; pwd";
    let script =
        format!("umask 027; ulimit -Sn 200; trap '' HUP; exec \"$@\" bash -c \"{report}\" 7<plain");
    let [bare, confined] = [&[][..], &["run", "--backend", "landlock", "--"]].map(|words| {
        let mut command = Command::new("bash");
        command.args(["-c", &script, "bash"]).args(words.first().map(|_| agent())).args(words);
        command.current_dir(project.root()).env("HOME", project.beside("home"));
        output(command)
    });
    assert!(bare.contains("\n7\n"), "{bare}");
    assert_eq!(confined, bare);
}

#[test]
fn a_child_that_outlives_the_command_is_still_served_and_journaled() {
    let project = Project::with(&["plain", ".env"]);
    project.sh("mkfifo go done");
    let orphan = "read go < go; cat plain .env > copy; echo > done";
    let script = format!("setsid sh -c '{orphan}' >/dev/null 2>&1 </dev/null 3>&- &");
    let launch = project.launch(&deny_env());
    let (events, command) = (launch.events_file(), launch.command(&["sh", "-c", &script]));
    // This waits for the end of every pipe that the broker inherited.
    let mut piped = Command::new("sh");
    piped.args(["-c", "\"$@\" 3>&1", "sh"]).arg(command.get_program()).args(command.get_args());
    piped.current_dir(project.root()).env("HOME", project.beside("home"));
    assert_eq!(results(&mut piped), (Some(0), String::new(), String::new()));
    std::fs::File::create(project.path("go")).unwrap().write_all(b"\n").unwrap();
    assert_eq!(project.sh("cat done copy"), "\nplain");
    let is_there =
        || Event::read(&events).iter().any(|it| it.refusal() == Some(denied("read", ".env")));
    let pause = || std::thread::sleep(std::time::Duration::from_millis(100));
    assert!((0..600).any(|_| is_there() || {
        pause();
        false
    }));
}
