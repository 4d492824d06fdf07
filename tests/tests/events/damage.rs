//! A log that is damaged, while the daemon runs or between two starts.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fs_tests::journal::{Journal, Outage, State};
use fs_tests::sh;

use super::*;

/// Enough to fill the main file as well as the write-ahead file.
const STORED: u64 = 16_000;

fn filled(config: &Config) -> Pipeline {
    let pipeline = start(config);
    for _ in 0..8 {
        let checkpoint = vec![("ring".into(), Some(7))];
        assert!(store(&pipeline, Batch { checkpoint, ..refusals("a", 2000).into() }));
    }
    // The connection that made the log has all of it in its cache.
    drop(pipeline);
    let pipeline = start(config);
    assert!(store(&pipeline, Vec::new()));
    pipeline
}

fn set_aside(config: &Config) -> Vec<PathBuf> {
    let files = config.log.parent().unwrap().read_dir().unwrap().map(|file| file.unwrap().path());
    files.filter(|file| file.to_str().unwrap().contains(".damaged-")).collect()
}

/// The one event that tells of the damage.
fn notice(events: &[Event]) -> &Event {
    let mut notices = events.iter().filter(|event| event.text("cause") == Some("log_damaged"));
    let first = notices.next().expect("the damage is reported");
    assert_eq!(notices.next(), None);
    first
}

#[test]
fn whatever_is_done_to_it_while_the_daemon_runs_is_noticed_and_counted() {
    // The command, the explanation, and whether every event can be saved.
    let cases = [
        ("rm events.db", "its file was removed", true),
        ("rm events.db*", "was removed", true),
        ("rm -r \"$PWD\"", "was removed", true),
        ("rm events.db-wal", "write-ahead file was removed", true),
        ("echo notes >other; mv other events.db", "its file was replaced", true),
        (": >events.db", "its file was emptied", false),
        (": >events.db-wal", "write-ahead file was emptied", false),
        ("truncate -s 2000001 events.db", "its file was cut short", false),
        (
            "dd if=/dev/zero of=events.db bs=16k seek=90 count=9 conv=notrunc",
            "another program",
            false,
        ),
    ];
    for (script, explanation, is_whole) in cases {
        let folder = tempfile::tempdir().unwrap();
        let config = config(&folder.path().join("log"));
        let (pipeline, newest) = (filled(&config), refusal("b", "last"));
        // The clock that dates files has steps of some milliseconds.
        sh(config.log.parent().unwrap(), &format!("sleep 0.02; {script}"));
        assert!(store(&pipeline, vec![newest.clone()]), "{script}");

        let events = logged(&config);
        let (recorded, lost) = recorded_and_lost(&events);
        assert_eq!(recorded + lost, STORED + 1, "{script}");
        assert!(recorded > 1000 || script.starts_with(':'), "{script}: {recorded} were saved");
        // The latest pages may still be in the cache.
        let may_be_whole = is_whole || script.ends_with("-wal");
        assert!(if lost == 0 { may_be_whole } else { !is_whole }, "{script}: {lost} were lost");
        assert_eq!(events.last(), Some(&newest));
        let told = events.iter().filter_map(|event| event.text("explanation"));
        assert!({ told }.any(|why| why.contains(explanation)), "{script}");
        assert_eq!(metric(&pipeline, "events_lost_total"), lost);
        assert!(metric(&pipeline, "log_replacements_total") > 0);
        assert_eq!(config.log.metadata().unwrap().mode() & 0o777, 0o600);
        drop(pipeline);
        assert_eq!(Pipeline::start(config).unwrap().1["ring"], 7, "{script}");
    }
}

#[test]
fn delivery_goes_on_after_a_cut() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    journal.state().outage = Some(Outage::HangUp);
    let pipeline = filled(&config);
    truncate(&config.log, 500_000);
    assert!(store(&pipeline, vec![refusal("b", "last")]));
    journal.state().outage = None;
    let has_last =
        |state: &State| state.events.last().is_some_and(|it| it["data"]["path"] == "last");
    journal.wait_until(has_last);
    let state = journal.state();
    assert!(state.count(kind::EVENTS_LOST) > 0);
    assert_eq!(state.count(kind::DENIED) + state.count(kind::EVENTS_LOST), STORED + 1);
}

#[test]
fn a_start_saves_what_can_be_read_and_sets_the_file_aside() {
    let cases = [
        "truncate -s 2000001 events.db",
        "dd if=/dev/zero of=events.db bs=16k seek=90 count=9 conv=notrunc",
    ];
    for (script, has_wal) in cases.into_iter().flat_map(|script| [(script, true), (script, false)])
    {
        let folder = tempfile::tempdir().unwrap();
        let config = config(folder.path());
        drop(filled(&config));
        if !has_wal {
            run_sql(&config, "PRAGMA wal_checkpoint(TRUNCATE)");
        }
        sh(folder.path(), script);
        let damaged = fs::read(&config.log).unwrap();
        let (pipeline, checkpoint) = Pipeline::start(config.clone()).unwrap();
        assert_eq!(checkpoint["ring"], 7);
        assert!(store(&pipeline, refusals("b", 1)));

        let events = logged(&config);
        let (recorded, lost) = recorded_and_lost(&events);
        assert!(recorded > 1000 && lost > 0, "{script}: {recorded}, {lost}");
        assert_eq!(recorded + lost, STORED + 1, "{script}");
        assert!(!notice(&events).data().contains_key("at_least"));
        assert!(set_aside(&config).iter().any(|file| fs::read(file).unwrap() == damaged));
    }
}

#[test]
fn a_start_on_a_log_of_which_nothing_is_readable_says_so_and_keeps_three_copies() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    assert!(store(&start(&config), refusals("a", 5)));
    let garbage = "yes notes | head -c 50000 >events.db; rm events.db-wal";
    for script in [": >events.db", "rm events.db", garbage, garbage, garbage] {
        sh(folder.path(), &format!("sleep 0.02; {script}"));
        assert!(store(&start(&config), refusals("a", 1)), "{script}");
        let events = logged(&config);
        assert_eq!((events.len(), &notice(&events).data()["at_least"]), (2, &true.into()));
    }
    assert_eq!(set_aside(&config).len(), 3);
}

#[test]
fn an_emptied_shared_memory_file_costs_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (config, events) = (config(folder.path()), refusals("a", 100));
    let pipeline = start(&config);
    assert!(store(&pipeline, events.clone()));
    // The writer must be idle: a cut in the middle of an access raises SIGBUS.
    std::thread::sleep(std::time::Duration::from_millis(200));
    truncate(&beside(&config, "-shm"), 0);
    assert!(store(&pipeline, refusals("a", 1)));
    assert!(logged(&config).starts_with(&events));
}

#[test]
fn a_damaged_line_is_counted_and_blocks_no_other() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let (config, mut events) = (sending_to(journal.url(), folder.path()), refusals("a", 5));
    assert!(store(&start(&Config { journal: None, ..config.clone() }), events.clone()));
    run_sql(&config, "UPDATE chunks SET lines = CAST(replace(lines, 'secrets/1', '\"') AS BLOB)");
    let _pipeline = start(&config);
    journal.wait_until(|state| state.count(kind::EVENTS_LOST) == 1);
    events.remove(1);
    assert!(journal.state().events[..4] == as_json(&events));
}

#[test]
fn a_log_that_cannot_be_made_does_not_stop_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let (config, obstacle) = (config(&folder.path().join("log")), folder.path().join("log"));
    fs::write(&obstacle, "").unwrap();
    let pipeline = start(&config);
    assert!(!store(&pipeline, refusals("a", 4)));
    fs::remove_file(obstacle).unwrap();
    assert!(store(&pipeline, refusals("a", 1)));
    assert_eq!(recorded_and_lost(&logged(&config)), (1, 4));
}
