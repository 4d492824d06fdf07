//! The durable log.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

const CHILD_FOLDER: &str = "FS_AGENT_TEST_EVENTS_FOLDER";

/// The calling test again, as a process of its own that finds `folder` in the environment.
fn child(folder: &Path) -> Command {
    let mut command = Command::new("sh");
    // A write past the file size limit must fail, not kill.
    command.args(["-c", "trap '' XFSZ; exec \"$@\"", "sh"]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(CHILD_FOLDER, folder);
    command
}

fn marked(events: Vec<Event>, key: &str, value: Option<u64>) -> Batch {
    Batch { events, checkpoint: vec![(key.into(), value)], done: None }
}

#[test]
fn events_and_the_checkpoint_outlive_the_daemon() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(&folder.path().join("made/on/demand"));
    let mut events = refusals("a", 120);
    events.insert(60, Event::new(kind::RUN_TIGHTENED, &context("b")));
    let pipeline = start(&config);
    pipeline.submit(marked(Vec::new(), "gone", Some(1)));
    assert!(store(&pipeline, marked(events.clone(), "ring", Some(u64::MAX))));
    assert_eq!(logged(&config), events);
    pipeline.submit(marked(Vec::new(), "gone", None));
    drop(pipeline);
    assert_eq!(logged(&config), events);
    assert_eq!(Pipeline::start(config).unwrap().1, [("ring".into(), u64::MAX)].into());
}

#[test]
fn only_the_owner_and_the_group_may_read_the_log() {
    let folder = tempfile::tempdir().unwrap();
    let own = rustix::process::getegid().as_raw();
    let other = if rustix::process::geteuid().is_root() { own + 1 } else { own };
    for (group, mode) in [(Some(other), 0o640), (None, 0o600)] {
        assert!(store(&start(&Config { group, ..config(folder.path()) }), refusals("a", 1)));
        let files = folder.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap());
        let access: Vec<_> = files.map(|file| (file.mode() & 0o777, file.gid())).collect();
        assert_eq!(access, [(mode, other); 3]);
    }
}

#[test]
fn a_database_that_is_no_log_of_this_version_is_left_alone_and_events_are_counted() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    let leaves_alone = |content: &[u8]| {
        std::fs::write(&config.log, content).unwrap();
        let pipeline = start(&config);
        assert!(!store(&pipeline, refusals("a", 3)));
        assert_eq!(std::fs::read(&config.log).unwrap(), content);
        std::fs::remove_file(&config.log).unwrap();
        assert!(store(&pipeline, refusals("a", 1)));
        assert_eq!(recorded_and_lost(&logged(&config)), (1, 3));
        drop(pipeline);
        std::fs::remove_file(beside(&config, "-wal")).unwrap();
    };
    // The header of an empty database, with its user version and application id.
    let database = |stamp: &[u8; 12]| {
        let mut page = b"SQLite format 3\0\x02\0\x01\x01\0\x40\x20\x20".to_vec();
        page.resize(512, 0);
        page[60..72].copy_from_slice(stamp);
        page[100..107].copy_from_slice(b"\x0d\0\0\0\0\x02\0");
        page
    };
    leaves_alone(&database(b"\0\0\0\x01\0\0\0\0else"));
    leaves_alone(&database(b"\0\0\0\x03\0\0\0\0fsag"));
}

#[test]
fn a_noisy_run_evicts_only_itself_and_every_refusal_stays_counted() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config { log_megabytes: 1.try_into().unwrap(), ..config(folder.path()) };
    let (pipeline, quiet) = (start(&config), refusals("quiet", 20));
    pipeline.submit(quiet.clone());
    for size in [100, 20_000, 1, 5_000].repeat(2) {
        assert!(store(&pipeline, refusals("noisy", size)));
    }
    let events = logged(&config);
    assert_eq!(events[..20], quiet);
    assert!(events[20..].iter().all(|event| event.scope().run == context("noisy").run));
    let (recorded, lost) = recorded_and_lost(&events);
    assert_eq!(recorded + lost, 20 + 2 * 25_101);
    assert!(recorded > 1000, "most of the log is in use: {recorded}");
    assert_eq!(metric(&pipeline, "refusals_total"), recorded + lost);
    assert_eq!(metric(&pipeline, "events_lost_total"), lost);
    assert!(config.log.metadata().unwrap().len() < 5 << 18);
}

#[test]
fn endless_small_runs_age_out_and_stay_counted() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config { log_megabytes: 1.try_into().unwrap(), ..config(folder.path()) };
    let pipeline = start(&config);
    for round in 0..20 {
        let runs = (0..500).map(|run| refusal(&format!("{round}/{run}"), ".env"));
        assert!(store(&pipeline, runs.collect::<Vec<_>>()));
    }
    let events = logged(&config);
    let (recorded, lost) = recorded_and_lost(&events);
    assert_eq!(recorded + lost, 10_000);
    let kept = events.iter().filter(|event| event.kind() == kind::DENIED);
    let newest =
        kept.filter(|event| event.scope().run.as_ref().unwrap().as_str().starts_with("19/"));
    assert_eq!(newest.count(), 500);
    assert!(config.log.metadata().unwrap().len() < 5 << 18);
}

#[test]
fn a_disk_that_takes_no_more_costs_details_but_no_count() {
    let Some(folder) = std::env::var_os(CHILD_FOLDER) else {
        let folder = tempfile::tempdir().unwrap();
        let output = child(folder.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let config = config(folder.path());
        assert_eq!(recorded_and_lost(&logged(&config)), (15, 3007));
        return assert_eq!(Pipeline::start(config).unwrap().1["ring"], 3);
    };
    let (config, unlimited) = (config(folder.as_ref()), getrlimit(Resource::Fsize));
    let limit = |bytes| setrlimit(Resource::Fsize, Rlimit { current: bytes, ..unlimited }).unwrap();
    limit(Some(0));
    let pipeline = start(&config);
    assert!(!store(&pipeline, marked(refusals("a", 7), "ring", Some(1))));
    limit(unlimited.current);
    assert!(store(&pipeline, marked(refusals("a", 10), "ring", Some(2))));
    limit(Some(512 << 10));
    assert!(!store(&pipeline, marked(refusals("a", 3000), "ring", Some(3))));
    limit(unlimited.current);
    assert!(store(&pipeline, refusals("a", 5)));
    assert_eq!(metric(&pipeline, "events_lost_total"), 3007);
}

#[test]
fn a_daemon_that_resumes_from_the_checkpoint_loses_and_doubles_nothing_when_killed() {
    let small = |folder: &Path| Config { log_megabytes: 1.try_into().unwrap(), ..config(folder) };
    if let Some(folder) = std::env::var_os(CHILD_FOLDER) {
        let (pipeline, checkpoint) = Pipeline::start(small(folder.as_ref())).unwrap();
        let first = checkpoint.get("ring").copied().unwrap_or(0);
        for position in (first..).step_by(70).skip(1) {
            let batch = marked(refusals("a", 70), "ring", Some(position));
            if position % 490 == 0 && store(&pipeline, Vec::new()) {
                println!("\nstoring");
            }
            pipeline.submit(batch);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let (config, mut random) = (small(folder.path()), fastrand::Rng::with_seed(1));
    let mut position = 0;
    for _ in 0..20 {
        let mut daemon = child(folder.path()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(daemon.stdout.as_mut().unwrap()).lines();
        assert!(lines.map(Result::unwrap).any(|line| line == "storing"));
        std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        daemon.kill().unwrap();
        daemon.wait().unwrap();
        let (recorded, lost) = recorded_and_lost(&logged(&config));
        position = Pipeline::start(config.clone()).unwrap().1.get("ring").copied().unwrap_or(0);
        assert_eq!(recorded + lost, position);
    }
    assert!(position > 0);
}
