//! `--events` and the other small files that a launch writes, when a reader stalls or the disk is full.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};

use fs_tests::{Backend, Project, agent, in_guest};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Makes 300 files, which is more events than a pipe holds.
const BUSY: &str = "i=0; while [ $i -lt 300 ]; do : >>f$i; i=$((i + 1)); done";

/// `fs-agent run` with `flags`, after the shell commands `setup`.
fn run(project: &Project, setup: &str, flags: &[&str], script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}\nexec \"$@\""), "sh"]).arg(agent());
    command.args(["run", "--deny", ".env", "--backend", Backend::current().word()]).args(flags);
    command.args(["--", "sh", "-c", script]).current_dir(project.root());
    command.env("HOME", project.beside("home"));
    for name in ["XDG_STATE_HOME", "XDG_CACHE_HOME", "CARGO_HOME", "NPM_CONFIG_USERCONFIG"] {
        command.env_remove(name);
    }
    command
}

/// The events in `text`, which must be whole lines.
fn events(text: &str) -> Vec<Value> {
    assert!(text.is_empty() || text.ends_with('\n'), "half a line: {text}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The number of events that `stderr` says the file lacks.
fn missing(stderr: &str) -> usize {
    let (_, rest) = stderr.split_once("the events file lacks ").expect(stderr);
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_stalled_reader_holds_up_neither_a_signal_nor_the_end_and_is_told_of() {
    let project = Project::with(&[".env"]);
    project.sh("mkfifo ../fifo");
    let fifo = project.path("../fifo");
    let mut reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fifo).unwrap();
    // The pause lets the launcher fill the pipe.
    let script = format!("trap 'exit 7' TERM; {BUSY}; sleep 1; echo; while :; do sleep 1; done");
    let mut launcher = run(&project, "", &["--events", "../fifo"], &script);
    let mut launcher = launcher.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(launcher.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    let output = launcher.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(7), "{stderr}");
    assert!(stderr.contains("its reader did not keep up"), "{stderr}");

    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(run(&project, "rm f*", &["--events", "../all"], BUSY).status().unwrap().success());
    let all = events(&fs::read_to_string(project.path("../all")).unwrap());
    assert_eq!(events(&text).len() + missing(&stderr), all.len());
}

#[test]
fn a_stalled_reader_of_stderr_does_not_hold_up_the_end() {
    let (project, (reader, writer)) = (Project::with(&[".env"]), std::io::pipe().unwrap());
    let mut launcher = run(&project, "", &["--events", "/dev/stderr"], BUSY);
    assert!(launcher.stderr(writer).status().unwrap().success());
    assert!(rustix::io::ioctl_fionread(reader).unwrap() > 0);
}

#[test]
fn a_fifo_that_nobody_opens_stops_the_launch() {
    let project = Project::with(&[".env"]);
    let output = run(&project, "mkfifo ../q", &["--events", "../q"], ": >ran").output().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert!(String::from_utf8(output.stderr).unwrap().contains("start its reader first"));
    assert!(!project.path("ran").exists());
}

#[test]
fn a_file_that_can_grow_no_more_holds_whole_lines() {
    let project = Project::with(&[".env"]);
    let mut limits = vec![("mkdir ../a; ulimit -f 20", "../a/events", "File too large")];
    if in_guest() {
        limits.push(("mkdir ../b; mount -t tmpfs -o size=12k b ../b", "../b/events", "No space"));
    }
    for (setup, file, cause) in limits {
        let output = run(&project, setup, &["--events", file], BUSY).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && stderr.contains(cause), "{stderr}");
        assert!(missing(&stderr) > 200 && !stderr.contains("refused"), "{stderr}");
        assert!(events(&fs::read_to_string(project.path(file)).unwrap()).len() > 10);
    }
    project.sh("! mountpoint -q ../b || umount -l ../b");
}

#[test]
fn an_old_half_line_does_not_spoil_the_next_event() {
    let project = Project::with(&[".env"]);
    let record = project.beside("home/.local/state/fs-agent/unprotected.jsonl");
    fs::create_dir_all(record.parent().unwrap()).unwrap();
    let (files, half) = ([project.path("../events"), record], r#"{"schema":"tempo"#);
    for file in &files {
        fs::write(file, half).unwrap();
    }
    let flags = ["--events", "../events", "--unprotect", "a test"];
    assert!(run(&project, "", &flags, "true").status().unwrap().success());
    for file in files {
        let text = fs::read_to_string(file).unwrap();
        let added = events(text.strip_prefix(&format!("{half}\n")).expect(&text));
        assert_eq!(added[0]["type"], "filesystem.unprotected");
    }
}

#[test]
fn an_escalation_that_cannot_be_recorded_whole_does_not_run() {
    let project = Project::with(&[".env"]);
    let reason = "x".repeat(600);
    let output =
        run(&project, "ulimit -f 1", &["--unprotect", &reason], ": >ran").output().unwrap();
    assert_eq!(output.status.code(), Some(125), "{output:?}");
    let record = project.beside("home/.local/state/fs-agent/unprotected.jsonl");
    assert_eq!(fs::read(record).unwrap(), b"");
    assert!(!project.path("ran").exists());
}

#[test]
fn settings_that_cannot_be_copied_are_named_and_an_earlier_copy_still_serves() {
    let (project, full) = (Project::with(&[".env"]), "ulimit -f 0");
    let home = project.beside("home");
    fs::create_dir(home.join(".cargo")).unwrap();
    fs::write(home.join(".cargo/config.toml"), "[net]\nretry = 5\n").unwrap();
    fs::write(home.join(".npmrc"), "registry=https://r.example\n//r.example/:_authToken=a\n")
        .unwrap();
    let launch = |setup| {
        let script = "cat \"$npm_config_userconfig\" \"$CARGO_HOME/config.toml\" 2>/dev/null; true";
        let output = run(&project, setup, &[], script).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let [stdout, stderr] = launch(full);
    assert_eq!(stdout, "");
    for name in [".npmrc", ".cargo"] {
        assert!(stderr.contains(&format!("{name} for the run: File too large")), "{stderr}");
    }
    for setup in ["", full] {
        assert_eq!(launch(setup), ["registry=https://r.example\n[net]\nretry = 5\n", ""]);
    }
}
