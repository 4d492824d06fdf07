//! Runs while the daemon is down, stopped or short of threads.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Output, Stdio};

use fs_tests::daemon::{Cgroup, Daemon, STDERR, ask, eventually, first_logged, logged};
use fs_tests::{Backend, Project, agent, install};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{FILES, is_bpf, policy};

/// Keeps the daemon stopped until it is dropped.
struct Stopped(u32);

impl Stopped {
    fn new(daemon: &Daemon) -> Self {
        signal(daemon.pid(), Signal::STOP);
        Self(daemon.pid())
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

fn command(project: &Project, backend: &str, script: &str) -> Command {
    let mut command = Command::new(agent());
    command.args(["run", "--backend", backend, "--deny", ".env", "--events"]);
    command.arg(project.beside("events")).args(["--", "sh", "-c", script]);
    command.current_dir(project.root()).env("HOME", project.beside("home"));
    command.env_remove("XDG_STATE_HOME");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// It must end by itself, however long the daemon stays away.
fn ended(mut child: Child) -> (Output, String) {
    eventually("the launcher has ended", || child.try_wait().unwrap().is_some());
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into();
    (output, stderr)
}

fn run(project: &Project, backend: &str, script: &str) -> (Option<i32>, String) {
    let (output, stderr) = ended(command(project, backend, script).spawn().unwrap());
    (output.status.code(), stderr)
}

/// The run of the latest refusal in the events file.
fn latest_run(project: &Project) -> String {
    let text = fs::read_to_string(project.beside("events")).unwrap();
    let event: Value = serde_json::from_str(text.lines().last().unwrap()).unwrap();
    event["context"]["run"].as_str().unwrap().into()
}

fn refusals_of_env(run: &str) -> u64 {
    let events = logged(run).into_iter().filter(|event| event["data"]["path"] == ".env");
    events.map(|event| event["data"]["count"].as_u64().unwrap()).sum()
}

#[test]
fn auto_says_that_the_daemon_is_down_and_the_next_run_delivers_the_events() {
    let (mut daemon, project) = (Daemon::get(), Project::with(FILES));
    daemon.kill();
    let (code, stderr) = run(&project, "auto", "cat .env");
    assert!(code == Some(1) && stderr.contains("using Landlock: cannot reach"), "{stderr}");
    let name = latest_run(&project);

    fs::create_dir_all("/etc/fs-agent").unwrap();
    fs::write("/etc/fs-agent/daemon.toml", "runs_per_user = 9\nrequire_bpf = true\n").unwrap();
    let (required, chosen) =
        (run(&project, "auto", "touch started"), run(&project, "landlock", "true"));
    fs::remove_file("/etc/fs-agent/daemon.toml").unwrap();
    assert!(required.0 == Some(125) && required.1.contains("require_bpf"), "{required:?}");
    assert_eq!((project.path("started").exists(), chosen.0), (false, Some(0)));

    daemon.start();
    for _ in 0..2 {
        assert_eq!(run(&project, "auto", "true"), (Some(0), String::new()));
    }
    eventually("the saved events are delivered", || {
        run(&project, "auto", "true");
        refusals_of_env(&name) > 0
    });
    assert_eq!(refusals_of_env(&name), 1);
    assert!(!project.beside("home/.local/state/fs-agent/undelivered-v1").exists());
}

#[test]
fn a_stopped_daemon_holds_up_no_new_run_and_gets_its_events_afterwards() {
    let (daemon, project) = (Daemon::get(), Project::with(FILES));
    let stopped = Stopped::new(&daemon);
    let (code, stderr) = run(&project, "bpf", "touch started");
    assert!(code == Some(125) && stderr.contains("has not answered"), "{stderr}");
    assert!(!project.path("started").exists());
    let (code, stderr) = run(&project, "auto", "cat .env; cat .env");
    assert!(code == Some(1) && stderr.contains("using Landlock: the daemon has not"), "{stderr}");
    drop(stopped);
    let name = latest_run(&project);
    assert_eq!(first_logged(&name, "denied")["data"]["backend"], "landlock");
    eventually("the log has both refusals", || refusals_of_env(&name) == 2);
    assert!(!ask("runs", &Value::Null).unwrap().to_string().contains(&name));
}

#[test]
fn a_stopped_daemon_holds_up_no_running_command_and_no_signal() {
    let (daemon, project) = (Daemon::get(), Project::with(FILES));
    let script = "cat .env; echo ready; read go
        i=0; while [ $i -lt 700 ]; do : >made-$i; i=$((i + 1)); done
        true <.env; echo done; exec sleep 600";
    let mut child = command(&project, Backend::current().word(), script).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    eventually("the first refusal is told", || {
        project.beside("events").metadata().unwrap().len() > 0
    });
    let (name, stopped) = (latest_run(&project), Stopped::new(&daemon));
    writeln!(child.stdin.as_ref().unwrap()).unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "done");
    signal(child.id(), Signal::TERM);
    let (output, stderr) = ended(child);
    assert_eq!(output.status.signal(), Some(libc::SIGTERM), "{stderr}");
    assert_eq!(stderr.contains("the policy held"), is_bpf(), "{stderr}");
    drop(stopped);
    eventually("the log has both refusals", || refusals_of_env(&name) == 2);
}

#[test]
fn neither_the_daemon_nor_a_launcher_panics_for_want_of_a_thread() {
    let (daemon, project) = (Daemon::get(), Project::with(FILES));
    if is_bpf() {
        // The launcher and its command, and no third.
        install(&agent(), &project.path("fs-agent"));
        let said = project.sh(
            "HOME=/nonexistent setpriv --reuid 10007 --regid 10007 --clear-groups prlimit --nproc=2 \
             ./fs-agent run --backend bpf --deny .env -- cat .env 2>&1 || echo status $?",
        );
        assert!(said.contains("refused 1 operation") && said.ends_with("status 1\n"), "{said}");
    }
    let mut strace = Command::new("strace");
    strace.args([
        "-f",
        "-o/dev/null",
        "-etrace=clone,clone3",
        "-einject=clone,clone3:error=EAGAIN",
    ]);
    let mut strace =
        strace.arg(format!("-p{}", daemon.pid())).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(strace.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains("attached"));
    let cgroup = Cgroup::new("/threads");
    let request = cgroup.registration("threads", &project, &policy());
    let answer = ask("register", &request);
    std::thread::scope(|scope| {
        (0..24).for_each(|_| drop(scope.spawn(|| ask("runs", &Value::Null).unwrap())));
    });
    signal(strace.id(), Signal::TERM);
    strace.wait().unwrap();
    assert!(answer.as_ref().err().is_none_or(|it| it.contains("unavailable")), "{answer:?}");
    ask("register", &request).unwrap();
    assert!(!fs::read_to_string(STDERR).unwrap().contains("panicked"));
}
