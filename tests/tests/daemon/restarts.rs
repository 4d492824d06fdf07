use fs_tests::Project;
use fs_tests::daemon::{Cgroup, Daemon, ask, eventually, first_logged, logged, metric};
use serde_json::{Value, json};

use crate::{FILES, is_bpf, policy, read, refused};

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
fn a_full_disk_stops_no_registration_and_lifts_no_policy() {
    let (mut daemon, project) = (Daemon::get(), Project::with(FILES));
    daemon.kill();
    project.sh(
        "cd /var/lib; mv fs-agent kept; mkdir fs-agent; mount -t tmpfs -o size=32m none fs-agent
         cp -a kept/. fs-agent",
    );
    daemon.start();
    project.sh("! cat /dev/zero >/var/lib/fs-agent/filler");
    let cgroup = Cgroup::new("/full");
    ask("register", &cgroup.registration("full", &project, &policy())).unwrap();
    let (mut inside, mut issued) = (cgroup.probe(&project), 0);
    eventually("the log has no room", || {
        assert_eq!((read(&mut inside, ".env"), read(&mut inside, "src/a.c")), (refused(), Ok(0)));
        issued += u64::from(is_bpf());
        let other = Cgroup::new("/full-more");
        ask("register", &other.registration("full", &project, &policy())).unwrap();
        metric("log_failures_total") > 0
    });
    project.sh("rm /var/lib/fs-agent/filler");
    ask("release", &json!({"run": "full"})).unwrap();
    eventually("every refusal is recorded or counted", || {
        let count = |event: &Value| match event["type"].as_str() {
            Some("filesystem.denied") => event["data"]["count"].as_u64(),
            _ => event["data"]["refusals"].as_u64(),
        };
        logged("full").iter().filter_map(count).sum::<u64>() == issued
    });
}
