//! Under the names of Temporality's launcher, the binary takes that launcher's interface.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use fs_tests::{Project, agent};

use crate::results;

const POLICY: &str = r#"{"write": [["src/**"]], "deny": ["**/.env"]}"#;

fn launcher(project: &Project, name: &str, policy: Option<&str>, words: &[&str]) -> Command {
    let mut command = Command::new(agent());
    command.arg0(format!("/usr/local/bin/{name}")).args(words).current_dir(project.root());
    command.env("TEMPORALITY_FS_ROOT", project.root()).env("HOME", project.beside("home"));
    command
        .env_remove("TEMPORALITY_FS_POLICY")
        .envs(policy.map(|it| ("TEMPORALITY_FS_POLICY", it)));
    command
}

#[test]
fn it_enforces_the_snapshot_and_leaves_the_environment_and_the_rest_alone() {
    let project = Project::with(&["src/", "README.md", ".env"]);
    let script =
        "echo x > src/new && echo x > $HOME/cache && ! cat .env && ! touch README.md || exit 1
        printenv CARGO_HOME TEMPORALITY_FS_POLICY; exit 9";
    for (name, skip) in [("temporality-landlock", 0), ("landlock-launcher", 1)] {
        let mut command =
            launcher(&project, name, Some(POLICY), &["--", "sh", "-c", script][skip..]);
        let (status, stdout, stderr) = results(command.env("CARGO_HOME", "/cache/cargo"));
        assert_eq!((status, stdout), (Some(9), format!("/cache/cargo\n{POLICY}\n")), "{stderr}");
        assert!(stderr.contains("read .env by cat"), "{stderr}");
    }
}

#[test]
fn each_failure_of_its_own_is_125_with_the_known_words() {
    let project = Project::with(&[]);
    let (touch, unenforced) = (&["touch", "started"][..], "refusing to run without enforcement:");
    for (policy, words, says) in [
        (Some(POLICY), &["--"][..], "no command to run"),
        (Some(POLICY), &["no-such-command"], "cannot run no-such-command"),
        (None, touch, unenforced),
        (Some(" "), touch, unenforced),
        (Some("null"), touch, unenforced),
        (Some(r#"{"denny": ["x"]}"#), touch, unenforced),
    ] {
        let (status, _, stderr) =
            results(&mut launcher(&project, "landlock-launcher", policy, words));
        assert_eq!(status, Some(125), "{policy:?}");
        assert!(stderr.starts_with(&format!("landlock-launcher: {says}")), "{stderr}");
    }
    let mut lost = launcher(&project, "landlock-launcher", Some(POLICY), touch);
    let (status, _, stderr) = results(lost.env("TEMPORALITY_FS_ROOT", project.path("missing")));
    assert_eq!(status, Some(125));
    assert!(stderr.contains("refusing to run without filesystem enforcement:"), "{stderr}");
    assert!(!project.path("started").exists());
}

/// The daemon would take the command for whoever started the launcher, and open files for it.
#[test]
fn the_daemon_s_socket_is_closed_under_every_name_and_the_one_for_events_is_not() {
    let project = Project::with(&["../run/events/", "../link -> run"]);
    let script = "import os, socket, sys
print(flush=True); input(); os.chdir(sys.argv[1])
def connect(path): socket.socket(socket.AF_UNIX).connect(path)
for step, *paths in [
    (connect, 'link/agent.sock'), (connect, 'run/agent.sock'), (os.link, 'run/agent.sock', 'alias'),
    (os.rename, 'run/agent.sock', 'alias'), (os.rename, 'run', 'moved'), (connect, 'link/events/events.sock'),
]:
    try: step(*paths); print('done')
    except OSError as error: print(os.strerror(error.errno))";
    let words = ["/usr/bin/python3", "-c", script, ".."];
    let mut command = launcher(&project, "landlock-launcher", Some(POLICY), &words);
    command.env("FS_AGENT_SOCKET", project.beside("link/agent.sock"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.next().unwrap();
    // A daemon can start after the launch.
    let sockets = ["run/agent.sock", "run/events/events.sock"];
    let _listeners = sockets.map(|name| UnixListener::bind(project.beside(name)).unwrap());
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let (closed, stays) = ("Permission denied", "Invalid cross-device link");
    assert_eq!(lines.collect::<Vec<_>>(), [closed, closed, closed, closed, stays, "done"]);
    assert!(child.wait().unwrap().success());
    assert!(project.beside("run/agent.sock").exists() && !project.beside("alias").exists());
}

#[test]
fn a_command_can_signal_an_earlier_ones_server_but_no_broker_launcher_or_outsider() {
    let (project, other) = (Project::with(&[]), Project::with(&[]));
    let start = |project: &Project| {
        let words = ["setsid", "sh", "-c", "echo $$; exec cat"];
        let mut command = launcher(project, "landlock-launcher", Some(POLICY), &words);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        (child, line.parse::<i64>().unwrap())
    };
    let mut servers = [start(&project), start(&project), start(&other)];
    let [first, second, foreign] = [0, 1, 2].map(|index| servers[index].1);
    let (broker, outsider) = (crate::parent_of(first), std::process::id());
    let script = format!(
        "for it in {broker} {} {foreign} {outsider}; do kill -CONT $it && exit 1; done
        for it in {broker} {first}; do cat /proc/$it/environ && exit 2; done
        kill -0 {first} && kill {first} && kill -USR1 -{second}",
        crate::parent_of(broker)
    );
    let words = ["sh", "-c", &script];
    let (status, _, stderr) =
        results(&mut launcher(&project, "landlock-launcher", Some(POLICY), &words));
    assert_eq!(status, Some(0), "{stderr}");
    let signals = servers.each_mut().map(|(child, _)| child.wait().unwrap().signal());
    assert_eq!(signals, [Some(libc::SIGTERM), Some(libc::SIGUSR1), None]);
}
