//! Delivery to a server that enforces the Journal's contract.

use fs_agent::events::PipelineError;
use fs_tests::journal::{Journal, Outage, State};
use serde_json::json;

use super::*;

fn edited(event: &Event, key: &str, value: &str) -> Event {
    let mut json = json!(event);
    json[key] = value.into();
    serde_json::from_value(json).unwrap()
}

/// Waits for `count` more requests.
fn requests(journal: &Journal, count: usize) {
    let before = journal.state().statuses.len();
    journal.wait_until(|state| state.statuses.len() >= before + count);
}

#[test]
fn every_event_arrives_in_order_and_within_the_limits() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let mut events = refusals("a", 1234);
    events.extend((0..30).map(|_| refusal("b", &"x".repeat(200_000))));
    events.push(refusal("c", "nul\0").with_name("target", b"\xff\n").with("inode", u64::MAX));
    let pipeline = start(&sending_to(&format!("{}/", journal.url()), folder.path()));
    pipeline.submit(events.clone());
    journal.wait_until(|state| state.events.len() == events.len());
    let state = journal.state();
    assert!(state.events == as_json(&events));
    assert!(state.statuses.iter().all(|&status| status == 200), "{:?}", state.statuses);
    assert_eq!(state.repeated, 0);
}

#[test]
fn outages_and_a_restart_lose_nothing() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    let mut events = Vec::new();
    let proxy = [503, 400, 403, 200, 302].map(Outage::Proxy);
    for outage in [Outage::HangUp, Outage::AnswerLost].into_iter().chain(proxy) {
        journal.state().outage = Some(outage);
        let pipeline = start(&config);
        events.extend(refusals("a", 150));
        assert!(store(&pipeline, events[events.len() - 150..].to_vec()));
        requests(&journal, 2);
    }
    let pipeline = start(&config);
    requests(&journal, 1);
    journal.state().outage = None;
    journal.wait_until(|state| state.events.len() >= events.len());
    assert!(journal.state().events == as_json(&events));
    assert!(journal.state().repeated >= 100, "what was stored unanswered came again, unchanged");
    assert!(metric(&pipeline, "journal_failures_total") > 0);
}

#[test]
fn what_a_long_outage_evicts_is_counted_once() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    let config = small(config);
    journal.state().outage = Some(Outage::AnswerLost);
    for _ in 0..2 {
        let pipeline = start(&config);
        pipeline.submit(refusals("a", 100));
        requests(&journal, 1);
        assert!(store(&pipeline, refusals("a", 9900)));
    }
    journal.state().outage = None;
    let pipeline = start(&config);
    pipeline.submit(vec![Event::new(kind::RUN_ENDED, &context("b"))]);
    journal.wait_until(|state| state.events.last().unwrap()["type"] == kind::RUN_ENDED);
    let total = |state: &State| state.count(kind::DENIED) + state.count(kind::EVENTS_LOST);
    journal.wait_until(|state| total(state) >= 20_000);
    assert_eq!(total(&journal.state()), 20_000);
    assert!(journal.state().count(kind::EVENTS_LOST) > 0);
}

#[test]
fn delivered_events_make_room_without_a_loss() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    let config = small(config);
    let pipeline = start(&config);
    for round in 1..=10 {
        pipeline.submit(refusals("a", 1000));
        journal.wait_until(|state| state.events.len() >= round * 1000);
    }
    assert_eq!(journal.state().count(kind::DENIED), 10_000);
    let (recorded, lost) = recorded_and_lost(&logged(&config));
    assert!(recorded < 4000 && lost == 0, "{recorded} {lost}");
}

#[test]
fn a_bad_event_blocks_no_other_and_is_counted() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    journal.state().unstorable = Some("later".into());
    let good = refusals("a", 99);
    let mut events = good.clone();
    events.insert(10, edited(&refusal("a", "invalid"), "type", " "));
    events.insert(20, edited(&refusal("a", "conflict"), "event_id", good[0].id().as_str()));
    events.insert(30, refusal("a", &"x".repeat(1 << 20)));
    events.insert(40, refusal("a", "later"));
    let pipeline = start(&sending_to(journal.url(), folder.path()));
    pipeline.submit(events.clone());
    journal.wait_until(|state| state.count(kind::EVENTS_LOST) == 3);
    assert!(journal.state().events[..99] == as_json(&good));
    assert_eq!(journal.state().events[99]["data"]["cause"], "rejected_by_journal");
    journal.state().unstorable = None;
    journal.wait_until(|state| state.events.last() == Some(&json!(events[40])));
    assert_eq!(journal.state().repeated, 0, "only what was put off came again");
}

#[test]
fn a_journal_that_calls_everything_invalid_gets_it_all_once_mended() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let pipeline = start(&sending_to(journal.url(), folder.path()));
    pipeline.submit(refusals("a", 1));
    journal.wait_until(|state| state.events.len() == 1);
    journal.state().outage = Some(Outage::Mismatch);
    pipeline.submit(refusals("a", 4));
    requests(&journal, 8);
    journal.state().outage = None;
    journal.wait_until(|state| state.count(kind::DENIED) == 5);
    assert_eq!(metric(&pipeline, "events_lost_total"), 0);
}

#[test]
fn a_spell_of_refusals_that_ends_in_the_middle_of_a_batch_loses_nothing() {
    for status in [400, 413, 422] {
        let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
        let pipeline = start(&sending_to(journal.url(), folder.path()));
        pipeline.submit(refusals("a", 1));
        journal.wait_until(|state| state.events.len() == 1);
        journal.state().outage = Some(Outage::Spell(status, 300));
        pipeline.submit(refusals("a", 1000));
        journal
            .wait_until(|state| state.events.len() >= 1001 || state.count(kind::EVENTS_LOST) > 0);
        assert_eq!(journal.state().count(kind::DENIED), 1001, "{status}");
        assert_eq!(metric(&pipeline, "events_lost_total"), 0);
    }
}

#[test]
fn an_event_that_is_too_large_for_a_proxy_waits_and_blocks_no_other() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    journal.state().outage = Some(Outage::SizeLimit(413, 4000));
    let (pipeline, large) =
        (start(&sending_to(journal.url(), folder.path())), refusal("a", &"x".repeat(4000)));
    pipeline.submit([vec![large.clone()], refusals("a", 60)].concat());
    journal.wait_until(|state| state.events.len() == 60);
    journal.state().outage = None;
    journal.wait_until(|state| state.events.len() > 60);
    assert_eq!(journal.state().events[60], json!(large));
}

#[test]
fn a_journal_that_is_slow_for_each_event_gets_smaller_batches() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    journal.state().outage = Some(Outage::SizeLimit(504, 20_000));
    let (pipeline, events) = (start(&sending_to(journal.url(), folder.path())), refusals("a", 300));
    pipeline.submit(events.clone());
    journal.wait_until(|state| state.events == as_json(&events));
}

#[test]
fn a_journal_that_is_slow_for_each_request_is_waited_for() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    journal.state().outage = Some(Outage::Slow(std::time::Duration::from_millis(1200)));
    let mut config = sending_to(journal.url(), folder.path());
    config.journal.as_mut().unwrap().timeout_seconds = 1.try_into().unwrap();
    let (pipeline, events) = (start(&config), refusals("a", 101));
    pipeline.submit(events.clone());
    journal.wait_until(|state| state.events == as_json(&events));
}

#[test]
fn a_project_that_the_token_lacks_waits_for_a_better_token() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    journal.state().tokens =
        [("narrow".into(), vec!["shop".into()]), ("wide".into(), vec!["*".into()])].into();
    let (mut config, file) =
        (sending_to(journal.url(), folder.path()), folder.path().join("token"));
    config.journal.as_mut().unwrap().token_file = Some(file.clone());
    let bank = Context { project: "bank".parse().ok(), ..Context::default() };
    let mut events = refusals("a", 60);
    events.insert(30, Event::new(kind::RUN_ENDED, &bank));
    std::fs::write(&file, "stale").unwrap();
    let pipeline = start(&config);
    pipeline.submit(events.clone());
    journal.wait_until(|state| state.statuses.contains(&401));
    std::fs::write(&file, "\u{feff}narrow\r\n").unwrap();
    journal.wait_until(|state| state.events.len() == 60);
    std::fs::write(&file, "wide\n").unwrap();
    journal.wait_until(|state| state.events.len() > 60);
    assert_eq!(journal.state().events[60], json!(events[30]));
    assert_eq!(metric(&pipeline, "events_lost_total"), 0);
}

#[test]
fn https_is_spoken_only_with_a_trusted_server() {
    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start_tls());
    let (mut config, file) =
        (sending_to(journal.url(), folder.path()), folder.path().join("ca.pem"));
    let events = refusals("a", 150);
    let pipeline = start(&config);
    pipeline.submit(events.clone());
    requests(&journal, 1);
    drop(pipeline);
    config.journal.as_mut().unwrap().ca_file = Some(file.clone());
    std::fs::write(&file, Journal::start_tls().certificate()).unwrap();
    let pipeline = start(&config);
    requests(&journal, 2);
    drop(pipeline);
    assert_eq!(journal.state().events.len(), 0);
    std::fs::write(&file, journal.certificate()).unwrap();
    let _pipeline = start(&config);
    journal.wait_until(|state| state.events == as_json(&events));
}

#[test]
fn a_setting_that_can_never_work_stops_the_start() {
    let folder = tempfile::tempdir().unwrap();
    for url in ["", "127.0.0.1:8080", "ftp://127.0.0.1", "http://", "http://127.0.0.1/?a=b"] {
        let started = Pipeline::start(sending_to(url, folder.path()));
        assert!(matches!(started, Err(PipelineError::Url(_))), "{url}");
    }
    let mut config = sending_to(Journal::start_tls().url(), folder.path());
    config.journal.as_mut().unwrap().ca_file = Some("/dev/null".into());
    assert!(matches!(Pipeline::start(config), Err(PipelineError::Certificates(..))));
}
