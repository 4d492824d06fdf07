//! The daemon under BPF-LSM, at scale and through crashes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use fs_tests::daemon::{Cgroup, Connection, Daemon, SOCKET, ask, eventually, logged, metric};
use fs_tests::{Errno, Project, call};
use serde_json::{Value, json};

/// Reads `.env` until it has tried `argv[1]` times or `stop` exists, then prints how often it was
/// refused and how often not.
const READER: &str = "
import os, sys, time
sys.stdin.readline()
refused = allowed = 0
while refused + allowed < int(sys.argv[1]) and not os.path.exists('stop'):
    for _ in range(100):
        try: os.close(os.open('.env', os.O_RDONLY)); allowed += 1
        except PermissionError: refused += 1
    time.sleep(float(sys.argv[2]))
print(refused, allowed)";

fn reader(cgroup: &Cgroup, project: &Project, tries: &str, pause: &str) -> Child {
    let mut command = Command::new("/usr/bin/python3");
    command.args(["-Sc", READER, tries, pause]).current_dir(project.root());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    cgroup.adopt(child.id());
    drop(child.stdin.take());
    child
}

/// How often it was refused. It was never allowed.
fn refusals(mut reader: Child) -> u64 {
    let line = BufReader::new(reader.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    reader.wait().unwrap();
    line.strip_suffix(" 0").expect("no read gets through").parse().unwrap()
}

/// The refusals of `run` that are recorded, and those that are reported lost.
fn accounted(run: &str) -> (u64, u64) {
    let events = logged(run);
    let sum = |kind: &str, key: &str| {
        events
            .iter()
            .filter(|event| event["type"] == kind)
            .map(|event| event["data"][key].as_u64().unwrap())
            .sum()
    };
    (sum("filesystem.denied", "count"), sum("filesystem.events_lost", "refusals"))
}

fn link_folders() -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir("/sys/fs/bpf/fs-agent/v1").unwrap();
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect()
}

fn registered(name: &str, project: &Project) -> Cgroup {
    let cgroup = Cgroup::new(&format!("/{name}"));
    ask("register", &cgroup.registration(name, project, &json!({"deny": ["**/.env"]}))).unwrap();
    cgroup
}

#[test]
fn twenty_kills_and_an_upgrade_let_no_read_through_and_lose_no_count() {
    let (mut daemon, project) = (Daemon::get(), Project::with(&[".env"]));
    let cgroup = registered("kills", &project);
    let reader = reader(&cgroup, &project, "1000000000", "0.1");
    eventually("the reader has begun", || accounted("kills").0 > 0);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        daemon.kill();
        daemon.start();
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..400)));
    }
    // The links are known by the name of their build.
    daemon.kill();
    let current = link_folders();
    fs::rename(&current[0], current[0].with_file_name("links-earlier")).unwrap();
    daemon.start();
    assert_eq!(link_folders(), current);

    project.add(&["stop"]);
    let issued = refusals(reader);
    ask("release", &json!({"run": "kills"})).unwrap();
    let (recorded, lost) = accounted("kills");
    assert_eq!(recorded + lost, issued, "{lost} lost");
}

#[test]
fn a_full_ring_is_counted_and_keeps_room_for_a_quiet_run() {
    let (mut daemon, project) = (Daemon::get(), Project::with(&[".env"]));
    let (noisy, quiet) = (registered("noisy", &project), registered("quiet", &project));
    daemon.kill();
    assert_eq!(refusals(reader(&noisy, &project, "25000", "0")), 25_000);
    assert_eq!(
        quiet.probe(&project).call(&call!(SYS_openat, libc::AT_FDCWD, ".env", 0)),
        Err(Errno::ACCESS)
    );
    daemon.start();
    for run in ["noisy", "quiet"] {
        ask("release", &json!({"run": run})).unwrap();
    }
    let (recorded, lost) = accounted("noisy");
    assert!(recorded > 0 && lost > 0 && recorded + lost == 25_000, "{recorded} and {lost}");
    assert_eq!(accounted("quiet"), (1, 0));

    // These take the ring round its end.
    let again = registered("round", &project);
    assert_eq!(refusals(reader(&again, &project, "25000", "0.01")), 25_000);
    ask("release", &json!({"run": "round"})).unwrap();
    let (recorded, lost) = accounted("round");
    assert_eq!(recorded + lost, 25_000);
    let is_whole =
        |event: &Value| event["type"] != "filesystem.denied" || event["data"]["path"] == ".env";
    assert!(logged("round").iter().all(is_whole));
}

#[test]
fn ten_thousand_runs_fit_in_100_mb_and_are_all_reclaimed() {
    let daemon = Daemon::get();
    let projects: Vec<_> = (0..100).map(|_| Project::with(&[".env", "a"])).collect();
    let is_clear = || ["runs", "scopes", "table_bytes"].map(metric) == [0; 3];
    // An earlier suite's revoked runs stay until they are released. A child goes with its parent.
    for earlier in ask("runs", &Value::Null).unwrap().as_array().unwrap() {
        _ = ask("release", &json!({"run": earlier["context"]["run"]}));
    }
    eventually("earlier runs are gone", is_clear);
    let register = |first: usize| {
        let (mut connection, policy) = (Connection::to(SOCKET), json!({"deny": ["**/.env"]}));
        let one = |number: usize| {
            let cgroup = Cgroup::new(&format!("/many-{number}"));
            let request = cgroup.registration(&cgroup.0[1..], &projects[number / 100], &policy);
            connection.ask("register", &request).unwrap();
            cgroup
        };
        (first..first + 2500).map(one).collect::<Vec<_>>()
    };
    let cgroups: Vec<_> = std::thread::scope(|scope| {
        let clients = [0, 2500, 5000, 7500].map(|first| scope.spawn(move || register(first)));
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(["runs", "scopes"].map(metric), [10_000; 2]);
    let full = daemon.memory();
    // Past the harness, which keeps what a passing test prints.
    writeln!(std::io::stdout(), "10,000 runs: {full} bytes resident").unwrap();
    assert!(full < 100_000_000);
    for (number, cgroup) in cgroups.iter().enumerate().step_by(3333) {
        let mut inside = cgroup.probe(&projects[number / 100]);
        let [denied, plain] =
            [".env", "a"].map(|path| inside.call(&call!(SYS_openat, libc::AT_FDCWD, path, 0)));
        assert_eq!((denied, plain.is_ok()), (Err(Errno::ACCESS), true));
    }
    drop(cgroups);
    eventually("everything is reclaimed", is_clear);
    eventually("the memory is given back", || daemon.memory() < full - 5_000_000);
    writeln!(std::io::stdout(), "afterwards: {} bytes resident", daemon.memory()).unwrap();
}

#[test]
fn the_go_client_drives_a_run() {
    let (_daemon, project) = (Daemon::get(), Project::with(&[".env", "a"]));
    let source = Project::with(&["fsagent/", "example/"]);
    for (path, text) in [
        ("go.mod", include_str!("../../clients/go/go.mod")),
        ("fsagent/client.go", include_str!("../../clients/go/fsagent/client.go")),
        ("example/main.go", include_str!("../../clients/go/example/main.go")),
    ] {
        fs::write(source.path(path), text).unwrap();
    }
    source.sh("GOCACHE=$PWD/cache CGO_ENABLED=0 go build -o client ./example");
    let cgroup = Cgroup::new("/go");
    let said = project.sh(&format!("{} {} $PWD", source.path("client").display(), cgroup.0));
    let expected = "registered: bpf, launcher needed: false\n\
                    another snapshot: conflict\n\
                    listed: example is tightened\n\
                    released\n";
    assert_eq!(said, expected);
    let kinds: Vec<_> = logged("example").iter().map(|event| event["type"].clone()).collect();
    assert_eq!(kinds[..2], ["filesystem.run_registered", "filesystem.run_tightened"]);
}
