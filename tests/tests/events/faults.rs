//! A full disk, a failing one and a kill, injected at each write of the log in turn.
//!
//! A child process does the work under strace. Each write gets one of the three faults, or all of
//! them in a long run.

use std::fs;
use std::process::Command;

use fs_tests::journal::Journal;
use fs_tests::{is_long, sh};

use super::*;

const FOLDER: &str = "FS_AGENT_TEST_FAULTS_FOLDER";
const JOURNAL: &str = "FS_AGENT_TEST_FAULTS_JOURNAL";
const CALLS: [&str; 6] = ["pwrite64", "fsync", "fdatasync", "ftruncate", "rename", "unlink"];
const FAULTS: [&str; 3] = ["error=ENOSPC", "error=EIO", "signal=KILL"];
const BATCHES: [&str; 2] = ["first", "second"];
const BATCH_SIZE: usize = 3;

/// Does the child's work, if this is the child.
fn is_child() -> bool {
    is_child_with(config)
}

fn is_child_with(config: impl Fn(&Path) -> Config) -> bool {
    let Some(folder) = std::env::var_os(FOLDER) else { return false };
    if let Ok(url) = std::env::var(JOURNAL) {
        let pipeline = start(&sending_to(&url, folder.as_ref()));
        while metric(&pipeline, "journal_delivered_total") == 0 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        return true;
    }
    let pipeline = start(&config(folder.as_ref()));
    for name in BATCHES {
        let checkpoint = vec![(name.into(), Some(1))];
        let is_stored = store(&pipeline, Batch { checkpoint, ..refusals(name, BATCH_SIZE).into() });
        println!("\n{name} {}", if is_stored { "stored" } else { "failed" });
    }
    // A fault comes once in each thread, so the counts can be written now.
    assert!(store(&pipeline, Vec::new()));
    true
}

/// Runs the calling test as the child on a copy of `template`, once for each fault. `check` gets the
/// copy's folder and what the child printed.
fn inject(template: &Path, journal: Option<&Journal>, check: impl Fn(&Path, &str)) {
    let mut injected = 0;
    for call in CALLS {
        let faults = (1..).flat_map(|nth| {
            let chosen = (0..FAULTS.len()).filter(move |fault| is_long() || *fault == nth % 3);
            chosen.map(move |fault| format!("{call}:{}:when={nth}", FAULTS[fault]))
        });
        for fault in faults {
            let folder = tempfile::tempdir().unwrap();
            for file in template.read_dir().unwrap().map(Result::unwrap) {
                fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
            }
            let mut strace = Command::new("strace");
            strace.args(["-fqq", &format!("--trace={call}"), &format!("--inject={fault}")]);
            strace.arg(std::env::current_exe().unwrap()).env(FOLDER, folder.path());
            strace.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
            let output = strace.envs(journal.map(|it| (JOURNAL, it.url()))).output().unwrap();
            let trace = String::from_utf8_lossy(&output.stderr);
            let is_killed = trace.contains("killed by SIGKILL");
            assert!(output.status.success() || is_killed, "{fault}: {trace}");
            println!("checking {fault}");
            check(folder.path(), &String::from_utf8(output.stdout).unwrap());
            if !is_killed && !trace.contains("(INJECTED)") {
                break;
            }
            injected += 1;
        }
    }
    assert!(injected > 20, "only {injected} faults were injected");
}

/// What was acknowledged is stored, what failed is not, and every refusal is recorded or counted.
/// `earlier` refusals were in the log before.
fn holds_the_rules(earlier: u64) -> impl Fn(&Path, &str) {
    move |folder, printed| {
        let config = config(folder);
        let (pipeline, checkpoint) = Pipeline::start(config.clone()).unwrap();
        assert!(store(&pipeline, refusals("next", 1)));
        let (events, mut issued) = (logged(&config), earlier + 1);
        for name in BATCHES {
            let found = events.iter().filter(|event| event.scope().run == context(name).run);
            let found = found.filter(|event| event.kind() == kind::DENIED).count();
            let said = |word| printed.contains(&format!("{name} {word}"));
            assert!(found == BATCH_SIZE || (found == 0 && !said("stored")), "{name}: {found}");
            assert!(found == 0 || !said("failed"), "{name} failed, and is in the log");
            assert!(checkpoint.contains_key(name) || !(said("stored") || said("failed")));
            issued += checkpoint.get(name).map_or(0, |_| BATCH_SIZE as u64);
        }
        let (recorded, lost) = recorded_and_lost(&events);
        assert_eq!(recorded + lost, issued);
    }
}

#[test]
fn while_the_log_is_made() {
    if !is_child() {
        inject(tempfile::tempdir().unwrap().path(), None, holds_the_rules(0));
    }
}

#[test]
fn while_events_are_added_and_moved_to_the_main_file() {
    if !is_child() {
        let template = tempfile::tempdir().unwrap();
        let (config, mut earlier) = (config(template.path()), 0);
        let pipeline = start(&config);
        // At this size, the child's first commit also copies the write-ahead file's pages over.
        while beside(&config, "-wal").metadata().unwrap().len() < 4 << 20 {
            assert!(store(&pipeline, refusals("earlier", 1)));
            earlier += 1;
        }
        drop(pipeline);
        inject(template.path(), None, holds_the_rules(earlier));
    }
}

#[test]
fn while_old_events_are_evicted() {
    let config = |folder: &Path| small(config(folder));
    if is_child_with(config) {
        return;
    }
    // The log is filled under the default limit, so the child finds it past its own.
    let template = tempfile::tempdir().unwrap();
    let (roomy, mut earlier) = (super::config(template.path()), 0);
    while roomy.log.metadata().map_or(0, |it| it.len()) < 1 << 20 {
        assert!(store(&start(&roomy), refusals("earlier", 300)));
        run_sql(&roomy, "PRAGMA wal_checkpoint(TRUNCATE)");
        earlier += 300;
    }
    inject(template.path(), None, |folder, printed| {
        holds_the_rules(earlier)(folder, printed);
        let is_finished = printed.contains("first stored") && printed.contains("second stored");
        assert!(!is_finished || recorded_and_lost(&logged(&config(folder))).1 > 0);
    });
}

#[test]
fn while_the_log_is_upgraded() {
    if !is_child() {
        let template = tempfile::tempdir().unwrap();
        migration::restore(&config(template.path()));
        inject(template.path(), None, |folder, printed| {
            holds_the_rules(5)(folder, printed);
            assert!(logged(&config(folder)).starts_with(&migration::dumped_events()));
        });
    }
}

#[test]
fn while_a_damaged_log_is_replaced() {
    if !is_child() {
        let template = tempfile::tempdir().unwrap();
        let config = config(template.path());
        assert!(store(&start(&config), refusals("earlier", 300)));
        run_sql(&config, "PRAGMA wal_checkpoint(TRUNCATE)");
        sh(template.path(), "truncate -s -20000 events.db");
        inject(template.path(), None, holds_the_rules(300));
    }
}

#[test]
fn while_changes_are_summed_up_and_delivered() {
    if is_child() {
        return;
    }
    let (template, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let events = [refusal("a", "key"), change("a", "create", "a.c"), change("a", "write", "a.c")];
    sums::store_earlier(&config(template.path()), &events);
    inject(template.path(), Some(&journal), |folder, _| {
        let (config, last) = (sending_to(journal.url(), folder), refusal("b", "last"));
        let pipeline = start(&config);
        journal.wait_until(|state| state.count(kind::CHANGED) >= 2);
        pipeline.submit(vec![last.clone()]);
        journal.wait_until(|state| state.count(kind::DENIED) >= 2);
        drop(pipeline);
        let state = std::mem::take(&mut *journal.state());
        assert_eq!((state.events.len(), state.count(kind::CHANGED)), (3, 2));
        assert_eq!(logged(&config), [&events[..], &[last]].concat());
    });
}
