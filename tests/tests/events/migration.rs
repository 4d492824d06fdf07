//! A log in format 1 opens whole.

use fs_tests::journal::Journal;

use super::shares::flood_under_new_names;
use super::*;

const DUMP: &str = include_str!("format-1.sql");

/// Makes the log from the dump, and returns its events.
pub fn restore(config: &Config) -> Vec<Event> {
    run_sql(config, &format!("\n{DUMP}"));
    dumped_events()
}

pub fn dumped_events() -> Vec<Event> {
    let events = DUMP.lines().filter_map(|line| Some(&line[line.find("{\"schema\"")?..]));
    events.map(|json| serde_json::from_str(json).unwrap()).collect()
}

#[test]
fn its_events_checkpoint_and_place_in_the_delivery_are_kept() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    let events = restore(&config);
    assert_eq!(events.len(), 7);
    assert_eq!(logged(&config), events, "it can be read before any daemon has upgraded it");
    let (_pipeline, checkpoint) = Pipeline::start(config.clone()).unwrap();
    assert_eq!(checkpoint, [("ring/1".into(), 4096)].into());
    journal.wait_until(|state| state.events.len() >= 5);
    let received = journal.state().events.clone();
    assert!(received.len() == 5 && as_json(&events[2..]).iter().all(|it| received.contains(it)));
    assert_eq!(logged(&config), events);
}

#[test]
fn its_events_count_against_their_users() {
    let folder = tempfile::tempdir().unwrap();
    let config = small(config(folder.path()));
    let events = restore(&config);
    flood_under_new_names(&start(&config), 0);
    let kept = logged(&config);
    assert!(kept.starts_with(&events[1..6]));
    assert!(!kept.contains(&events[6]), "the oldest event of the user who floods goes");
}
