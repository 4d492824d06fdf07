use std::io::Write;

use fs_tests::daemon::{Cgroup, Connection, Daemon, SOCKET, ask, first_logged};
use fs_tests::{NOBODY, Project, agent, install};
use serde_json::{Value, json};

use crate::{FILES, fails, is_bpf, policy, read, refused};

const EVENTS_SOCKET: &str = "/run/fs-agent/events/events.sock";

#[test]
fn only_a_controller_outside_every_run_may_register_or_release() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let (cgroup, free) = (Cgroup::new("/held"), Cgroup::new("/held-not"));
    ask("register", &cgroup.registration("held", &project, &policy())).unwrap();
    ask("register", &Cgroup::new("/held-other").registration("held-other", &project, &policy()))
        .unwrap();
    let program = project.beside("fs-agent");
    install(&agent(), &program);
    let (program, mut inside) = (program.display(), cgroup.probe(&project));
    let user = format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups");
    let register = format!("register --cgroup {} --run mine --workspace .", free.0);
    let mut outside = project.unconfined();
    for command in [&*register, "release held", "revoke held"] {
        let as_root_inside = inside.sh(&format!("{program} {command} 2>&1"));
        let as_user_outside = outside.sh(&format!("{user} {program} {command} 2>&1"));
        for (status, said) in [as_root_inside, as_user_outside] {
            let is_explained =
                ["controller", "inside a run", "no run held"].iter().any(|why| said.contains(why));
            assert!(status != 0 && is_explained, "{command}: {said}");
        }
    }
    assert_eq!(read(&mut inside, ".env"), refused());
    let listed: Value =
        serde_json::from_str(&inside.sh(&format!("{program} runs --json")).1).unwrap();
    assert_eq!(
        (listed.as_array().unwrap().len(), &listed[0]["context"]["run"]),
        (1, &"held".into())
    );
    assert_eq!(outside.sh(&format!("{user} {program} runs --json")).1, "[]\n");

    let script = format!(
        "HOME={} {user} {program} run --deny docs -- cat docs/a.md src/a.c .env 2>&1",
        project.beside("home").display()
    );
    let (_, said) = outside.sh(&script);
    assert!(
        said.contains("docs/a.md: Permission denied") && said.contains("src/a.c.env"),
        "{said}"
    );
    if is_bpf() {
        let (_, said) = inside.sh(&script);
        assert!(
            said.contains("docs/a.md: Permission denied")
                && said.contains(".env: Permission denied"),
            "{said}"
        );
    }
}

#[test]
fn a_user_may_have_only_so_many_runs() {
    let (mut daemon, project) = (Daemon::get(), Project::with(FILES));
    daemon.kill();
    // As an editor on Windows saves it.
    std::fs::create_dir_all("/etc/fs-agent").unwrap();
    std::fs::write("/etc/fs-agent/daemon.toml", "\u{feff}runs_per_user = 1 \r\n\r\n").unwrap();
    daemon.start();
    std::fs::remove_file("/etc/fs-agent/daemon.toml").unwrap();
    install(&agent(), &project.path("fs-agent"));
    let (status, said) = project
        .unconfined()
        .sh("HOME=/nonexistent setpriv --reuid 10005 --regid 10005 --clear-groups \
         ./fs-agent run -- sh -c 'echo first; ./fs-agent run --backend $0 -- echo second' $FS_AGENT_TEST_BACKEND 2>&1");
    daemon.kill();
    // A run under Landlock costs the daemon nothing.
    let expected = if is_bpf() { "a user may have 1 runs at a time" } else { "second" };
    assert!(said.starts_with("first") && said.contains(expected), "{status}: {said}");
}

#[test]
fn the_events_socket_takes_only_reports_and_names_their_run_itself() {
    let _daemon = Daemon::get();
    let mut connection = Connection::to(EVENTS_SOCKET);
    fails(connection.ask("runs", &Value::Null), "forbidden", "only takes reports");
    let event = |kind: &str, run: &str| {
        json!({"events": [{"schema": "temporality.event/1", "event_id": "1", "type": kind,
            "occurred_at": "2026-01-01T00:00:00Z", "data": {"path": "x"},
            "source": {"id": "a", "integration": "b", "version": "c"},
            "context": {"run": run, "project": "shop", "actor": {"id": "admin"}}}]})
    };
    fails(
        connection.ask("report", &event("filesystem.run_ended", "x")),
        "forbidden",
        "cannot report",
    );
    connection.ask("report", &event("filesystem.denied", "somebody-elses")).unwrap();
    connection.ask("report", &event("filesystem.denied", "local-0-own")).unwrap();
    let context = json!({"run": "local-0-own", "actor": {"id": "uid:0", "type": "user"}});
    assert_eq!(first_logged("local-0-own", "denied")["context"], context);
    assert_eq!(fs_tests::daemon::logged("somebody-elses"), [Value::Null; 0]);
}

#[test]
fn a_slow_or_malformed_client_harms_nobody_else() {
    let _daemon = Daemon::get();
    let stalled: Vec<_> = (0..40).map(|_| Connection::to(SOCKET)).collect();
    for connection in &stalled {
        connection.0.get_ref().write_all(b"{\"version\": 1, \"op\"").unwrap();
    }
    let mut connection = Connection::to(SOCKET);
    for (line, words) in [
        (&b"\xff\x00\n"[..], "expected value"),
        (b"{\"op\": \"status\"}\n", "missing field `version`"),
        (b"{\"version\": 2, \"op\": \"status\"}\n", "version 1 of the protocol, not 2"),
        (b"{\"version\": 1, \"op\": \"widen\"}\n", "unknown variant `widen`"),
    ] {
        fails(connection.exchange(line), "invalid", words);
    }
    assert!(connection.exchange(b"{\"version\": 1, \"op\": \"status\"}\r\n").is_ok());
    fails(connection.exchange(&vec![b' '; 17 << 20]), "limit", "a request may have");

    let mut crowd: Vec<_> = (0..520).map(|_| Connection::to(SOCKET)).collect();
    let answers: Vec<_> = crowd.iter_mut().map(|other| other.ask("flush", &Value::Null)).collect();
    assert!(answers[0].is_ok());
    fails(answers.into_iter().rfind(Result::is_err).unwrap(), "limit", "512 connections");
    drop((crowd, stalled));
    fs_tests::daemon::eventually("there is room again", || ask("status", &Value::Null).is_ok());
}
