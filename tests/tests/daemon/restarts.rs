use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use fs_tests::Project;
use fs_tests::daemon::{Cgroup, Daemon, ask, eventually, first_logged, logged, metric};
use serde_json::{Value, json};

use crate::{FILES, fails, is_bpf, policy, read, refused};

/// The run that has `cgroup`.
fn listed(cgroup: &str) -> Value {
    let runs = ask("runs", &Value::Null).unwrap();
    runs.as_array().unwrap().iter().find(|run| run["cgroups"][0] == cgroup).unwrap().clone()
}

#[test]
fn the_runs_of_an_emptied_registry_stay_enforced_and_can_be_ended() {
    let (mut daemon, project) = (Daemon::get(), Project::with(FILES));
    let [named, unnamed] = ["/emptied", "/emptied-too"].map(Cgroup::new);
    ask("register", &named.registration("emptied", &project, &policy())).unwrap();
    ask("register", &unnamed.registration("emptied-too", &project, &policy())).unwrap();
    let mut inside = named.probe(&project);
    daemon.kill();
    project.sh("cd /var/lib/fs-agent; : >runs.db; rm $(grep -l emptied-too runs.db.d/*)");
    daemon.start();
    assert_eq!(listed("/emptied")["state"], "lost");
    assert_eq!((read(&mut inside, ".env"), read(&mut inside, "src/a.c")), (refused(), Ok(0)));
    ask("release", &json!({"run": "emptied"})).unwrap();
    assert_eq!(read(&mut inside, ".env"), Ok(0));
    // Only the kernel knows of the other.
    if is_bpf() {
        let found = listed("/emptied-too");
        assert_eq!(found["state"], "lost");
        assert_eq!(read(&mut unnamed.probe(&project), ".env"), refused());
        let mut sleeper = Command::new("sleep").arg("600").spawn().unwrap();
        unnamed.adopt(sleeper.id());
        let name = json!({"run": found["context"]["run"]});
        ask("revoke", &name).unwrap();
        assert_eq!(sleeper.wait().unwrap().signal(), Some(libc::SIGKILL));
        ask("release", &name).unwrap();
    }
}

#[test]
fn the_runs_outlive_the_daemon() {
    let (mut daemon, project) = (Daemon::get(), Project::with(FILES));
    let cgroup = Cgroup::new("/lasting");
    let request = cgroup.registration("lasting", &project, &policy());
    let (answer, mut inside) = (ask("register", &request).unwrap(), cgroup.probe(&project));
    daemon.kill();
    assert_eq!((read(&mut inside, ".env"), read(&mut inside, "src/a.c")), (refused(), Ok(0)));
    daemon.start();
    assert!(ask("runs", &Value::Null).unwrap().to_string().contains("/lasting"));
    assert_eq!(ask("register", &request), Ok(answer));
    if is_bpf() {
        assert_eq!(first_logged("lasting", "denied")["data"]["rule"], "**/.env");
        ask("tighten", &json!({"run": "lasting", "policy": {"deny": ["docs"]}})).unwrap();
        assert_eq!(
            (read(&mut inside, "docs/a.md"), read(&mut inside, "src/a.c")),
            (refused(), Ok(0))
        );
    }
    ask("release", &json!({"run": "lasting"})).unwrap();
}

#[test]
fn a_full_disk_lifts_no_policy_and_forgets_nothing_that_was_answered() {
    let (mut daemon, project) = (Daemon::get(), Project::with(FILES));
    daemon.kill();
    project.sh(
        "cd /var/lib; mv fs-agent kept; mkdir fs-agent; mount -t tmpfs -o size=32m none fs-agent
         cp -a kept/. fs-agent",
    );
    daemon.start();
    let [cgroup, revoked, other] = ["/full", "/full-revoked", "/full-more"].map(Cgroup::new);
    let version = ask("register", &cgroup.registration("full", &project, &policy())).unwrap()["policy_version"].clone();
    ask("register", &revoked.registration("full-revoked", &project, &policy())).unwrap();
    let mut sleeper = Command::new("sleep").arg("600").spawn().unwrap();
    revoked.adopt(sleeper.id());
    let (mut inside, mut issued) = (cgroup.probe(&project), 0);
    let use_up_space = || project.sh("! cat /dev/zero >>/var/lib/fs-agent/filler");
    let report = json!({"events": [{"schema": "temporality.event/1", "event_id": "1",
        "type": "filesystem.denied", "occurred_at": "2026-01-01T00:00:00Z",
        "source": {"id": "a", "integration": "b", "version": "c"}, "data": {"path": "x".repeat(100_000)}}]});
    eventually("the log has no room", || {
        use_up_space();
        assert_eq!((read(&mut inside, ".env"), read(&mut inside, "src/a.c")), (refused(), Ok(0)));
        issued += u64::from(is_bpf());
        ask("report", &report).unwrap();
        metric("log_failures_total") > 0
    });

    use_up_space();
    fails(
        ask("register", &other.registration("full", &project, &policy())),
        "internal",
        "No space",
    );
    assert_eq!(read(&mut other.probe(&project), ".env"), Ok(0));
    if is_bpf() {
        let layers = json!({"run": "full", "policy": {"deny": ["docs"]}});
        fails(ask("tighten", &layers), "internal", "nothing was changed");
        assert_eq!(read(&mut inside, "docs/a.md"), Ok(0));
    }
    ask("revoke", &json!({"run": "full-revoked"})).unwrap();
    assert_eq!(sleeper.wait().unwrap().signal(), Some(libc::SIGKILL));
    daemon.kill();
    daemon.start();
    let full = listed("/full");
    assert_eq!((&full["policy_version"], &full["cgroups"]), (&version, &json!(["/full"])));
    assert_eq!([&full["state"], &listed("/full-revoked")["state"]], ["active", "revoked"]);

    project.sh("rm /var/lib/fs-agent/filler");
    for run in ["full", "full-revoked"] {
        ask("release", &json!({"run": run})).unwrap();
    }
    eventually("every refusal is recorded or counted", || {
        let count = |event: &Value| match event["type"].as_str() {
            Some("filesystem.denied") => event["data"]["count"].as_u64(),
            _ => event["data"]["refusals"].as_u64(),
        };
        logged("full").iter().filter_map(count).sum::<u64>() == issued
    });
}
