//! The event pipeline against the real journald, a really full disk and a real daemon, in a guest.

use std::fs;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use fs_agent::events::{Batch, Config, Context, Event, Filter, LogReader, Pipeline, kind};
use fs_tests::daemon::{Connection, eventually};
use fs_tests::{agent, require_guest, sh};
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

#[test]
fn a_daemon_starts_on_a_damaged_log_and_shares_it_by_the_peers_uid() {
    require_guest();
    let folder = tempfile::tempdir().unwrap();
    let (log, stderr) = (folder.path().join("events.db"), folder.path().join("stderr"));
    fs::write(&log, "notes\n".repeat(1000)).unwrap();
    let config =
        "registry = 'runs.db'\n[events]\nlog = 'events.db'\nlog_megabytes = 1\njournald = 'none'\n";
    fs::write(folder.path().join("daemon.toml"), config).unwrap();
    // With a `/run` of its own, it leaves nothing behind for the packaged daemon of other suites.
    let (mut daemon, socket) = (Command::new("unshare"), folder.path().join("agent.sock"));
    let script =
        "chmod 755 . && mount -t tmpfs run /run && exec \"$0\" daemon --config daemon.toml";
    daemon.args(["--mount", "sh", "-c", script]).arg(agent());
    daemon.env("FS_AGENT_SOCKET", &socket).current_dir(folder.path());
    let mut daemon = daemon.stderr(fs::File::create(&stderr).unwrap()).spawn().unwrap();
    eventually("the daemon is ready", || {
        assert_eq!(daemon.try_wait().unwrap(), None, "{}", fs::read_to_string(&stderr).unwrap());
        UnixStream::connect(&socket).is_ok()
    });
    assert!(fs::read_to_string(&stderr).unwrap().contains("is damaged: file is not a database"));

    // Sends `count` refusals as the user `uid`, each in a run of its own.
    let report = |uid: u32, count: usize| {
        let event = |run| {
            let run = format!("local-{uid}-{run}").parse().ok();
            refusal(&[b'x'; 1000]).attributed_to(&Context { run, ..Context::default() })
        };
        let events: Vec<Event> = (0..count).map(event).collect();
        // The ids are the thread's own.
        let send = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid)).unwrap();
            let mut connection = Connection::to(socket.to_str().unwrap());
            for batch in events.chunks(50) {
                connection.ask("report", &json!({"events": batch})).unwrap();
            }
        };
        std::thread::scope(|scope| scope.spawn(send).join().unwrap());
    };
    report(1001, 5);
    report(1000, 1500);
    sh(folder.path(), &format!("kill {}", daemon.id()));
    assert!(daemon.wait().unwrap().success());

    let mut reader = LogReader::open(&log, Filter::default()).unwrap();
    let pages = std::iter::repeat_with(|| reader.next_events(|event| event).unwrap());
    let events: Vec<Event> = pages.take_while(|page| !page.is_empty()).flatten().collect();
    let kept =
        |uid| events.iter().filter(|it| it.data().get("reported_by") == Some(&json!(uid))).count();
    assert!(kept(1001) == 5 && kept(1000) < 1000, "{} {}", kept(1001), kept(1000));
    assert_eq!(events.iter().map(|event| event.tally().refusals).sum::<u64>(), 1505);
}
