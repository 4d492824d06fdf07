//! The event pipeline against the real journald and a really full disk, in a guest.

use std::sync::mpsc;
use std::time::Duration;

use fs_agent::events::{Batch, Config, Context, Event, Filter, LogReader, Pipeline, kind};
use fs_tests::{require_guest, sh};
use serde_json::{Value, json};

fn refusal(path: &[u8]) -> Event {
    Event::new(kind::DENIED, &Context::default()).with("operation", "read").with_name("path", path)
}

#[test]
fn journalctl_finds_a_refusal_by_its_fields() {
    require_guest();
    let folder = tempfile::tempdir().unwrap();
    let config = Config { log: folder.path().join("events.db"), ..Config::default() };
    let event = refusal(b"a\nPRIORITY=0");
    let query = format!("journalctl -t fs-agent -o json FS_AGENT_EVENT_ID={}", event.id());
    Pipeline::start(config).unwrap().0.submit(vec![event]);
    let attempts = (0..100).map(|_| {
        std::thread::sleep(Duration::from_millis(200));
        sh(folder.path(), &query)
    });
    let entry: Value = attempts.flat_map(|text| serde_json::from_str(&text)).next().unwrap();
    let fields = ["MESSAGE", "PRIORITY", "FS_AGENT_PATH"].map(|key| &entry[key]);
    assert_eq!(json!(fields), json!([r"refused read a\nPRIORITY=0", "4", "a\nPRIORITY=0"]));
}

#[test]
fn a_full_disk_loses_no_count_even_across_a_restart() {
    require_guest();
    let folder = tempfile::tempdir().unwrap();
    let disk = folder.path().join("disk");
    sh(
        folder.path(),
        "truncate -s 16M image; mkfs.ext4 -q image; mkdir disk; mount -o loop image disk",
    );
    let config = Config { log: disk.join("events.db"), journald: None, ..Config::default() };
    let store = |pipeline: &Pipeline, count: u64| {
        let (sender, receiver) = mpsc::channel();
        pipeline.submit(Batch {
            events: (0..count).map(|_| refusal(b"key")).collect(),
            checkpoint: vec![("last".into(), Some(count))],
            done: Some(Box::new(move |is_durable| sender.send(is_durable).unwrap())),
        });
        receiver.recv().unwrap()
    };
    assert!(store(&Pipeline::start(config.clone()).unwrap().0, 10));
    sh(&disk, "! cat /dev/zero >filler; sync");
    let (pipeline, checkpoint) = Pipeline::start(config.clone()).unwrap();
    assert_eq!(checkpoint["last"], 10);
    assert!(!store(&pipeline, 5000));
    sh(&disk, "rm filler; sync");
    assert!(store(&pipeline, 1));
    let events = LogReader::open(&config.log, Filter::default())
        .unwrap()
        .next_events(|event| event)
        .unwrap();
    let lost = events.iter().filter(|event| event.text("cause") == Some("log_unwritable"));
    assert_eq!((events.len(), lost.map(|event| event.tally().refusals).sum()), (12, 5000_u64));
    drop(pipeline);
    sh(folder.path(), "umount -l disk");
}
