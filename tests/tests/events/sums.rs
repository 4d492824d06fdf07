//! Changes reach the Journal summed up, and the log keeps each one.

use fs_agent::events::Changes;
use fs_tests::journal::{Journal, Outage};
use serde_json::{Value, json};

use super::*;

fn sending(changes: Changes, journal: &Journal, folder: &Path) -> Config {
    let mut config = sending_to(journal.url(), folder);
    config.journal.as_mut().unwrap().changes = changes;
    config
}

/// Stores `events` as if a while ago, so that their changes are due.
pub fn store_earlier(config: &Config, events: &[Event]) {
    let pipeline = start(&Config { journal: None, ..config.clone() });
    assert!(events.chunks(5000).all(|batch| store(&pipeline, batch.to_vec())));
    drop(pipeline);
    run_sql(config, "UPDATE outbox SET stored_at = stored_at - 10");
}

#[test]
fn refusals_go_whole_and_changes_for_each_file_or_generated_folder() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    let mut events = vec![
        change("a", "create", "src/a.tmp"),
        refusal("a", ".venv/key"),
        change("a", "write", "src/a.c").with("count", 5),
        change("a", "rename", "src/a.tmp").with("target", "src/a.c"),
        change("b", "write", "src/a.c"),
        change("a", "write", "").with_name("path", b"\xff"),
        change("a", "mkdir", ".venv"),
    ];
    events.extend((0..500).map(|number| change("a", "create", &format!(".venv/lib/{number}"))));
    let pipeline = start(&config);
    pipeline.submit(events.clone());
    journal.wait_until(|state| state.count(kind::CHANGED) >= 510);

    let received = journal.state().events.clone();
    assert_eq!(received[0], json!(events[1]));
    let brief = |event: &Value| {
        let data = &event["data"];
        let path = data.get("path_hex").unwrap_or(&data["path"]);
        json!([event["context"]["run"], path, data["folder"], data["count"], data["operations"]])
    };
    let expected = json!([
        ["a", "src/a.tmp", null, 1, {"create": 1, "renamed_away": 1}],
        ["a", "src/a.c", null, 6, {"write": 5, "rename": 1}],
        ["b", "src/a.c", null, 1, {"write": 1}],
        ["a", "ff", null, 1, {"write": 1}],
        ["a", ".venv", true, 501, {"mkdir": 1, "create": 500}],
    ]);
    assert_eq!(received[1..].iter().map(brief).collect::<Value>(), expected);
    assert!(logged(&config) == events);
}

#[test]
fn a_sum_is_sent_again_unchanged_after_a_restart_with_other_settings() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending(Changes::FileChanged, &journal, folder.path());
    let events = [change("a", "create", "a.c"), change("a", "write", "a.c")];
    store_earlier(&config, &events);
    journal.state().outage = Some(Outage::AnswerLost);
    let pipeline = start(&config);
    journal.wait_until(|state| state.count(kind::FILE_CHANGED) == 2);
    drop(pipeline);
    assert_eq!(logged(&config), events, "a sum that waits is not among the log's events");

    journal.state().outage = None;
    let (pipeline, later) =
        (start(&sending(Changes::Each, &journal, folder.path())), change("a", "write", "a.c"));
    pipeline.submit(vec![later.clone()]);
    journal.wait_until(|state| state.events.len() > 1);
    let state = journal.state();
    assert_eq!(state.events[0]["data"]["path"], "a.c");
    assert_eq!(state.events[1..], [json!(later)]);
    assert!(state.repeated > 0 && !state.statuses.contains(&207));
}

#[test]
fn changes_in_a_log_that_overflows_are_each_counted_once() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let pipeline = start(&small(sending_to(journal.url(), folder.path())));
    for round in 0..4 {
        let changes = (0..2500).map(|number| change("a", "write", &format!("{round}/{number}")));
        assert!(store(&pipeline, changes.collect::<Vec<_>>()));
    }
    let total = |state: &fs_tests::journal::State| {
        state.count(kind::CHANGED) + state.count(kind::EVENTS_LOST)
    };
    journal.wait_until(|state| total(state) >= 10_000);
    assert_eq!(total(&journal.state()), 10_000);
}
