//! A full disk, an I/O error and a kill at each write of the registry in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use fs_tests::daemon::{Cgroup, Daemon, ask};
use fs_tests::{Project, agent, is_long};
use serde_json::json;

use crate::{FOLDER, fresh_daemon, states};

const WRITES: &str = "write,pwrite64,ftruncate,fsync,fdatasync,fchmod,/^rename,/^unlink";
/// How each is injected, whether it goes on, and how a message names it.
const FAULTS: [(&str, &str, &str); 3] = [
    ("error=ENOSPC", "+", "No space|disk is full|disk I/O"),
    ("error=EIO", "", "output error|disk I/O"),
    ("signal=KILL", "", ""),
];
/// The commands that take a run from each state to the next.
const STEPS: [(&str, &[&str], &[&str]); 3] = [
    ("register r --cgroup /injected --workspace . --deny .env", &[], &["r active"]),
    ("revoke r", &["r active"], &["r revoked"]),
    ("release r", &["r revoked"], &[]),
];

fn command(project: &Project, words: &str) -> Output {
    let words = words.replace("register", "register --run");
    Command::new(agent()).args(words.split(' ')).current_dir(project.root()).output().unwrap()
}

/// Brings the run to the state before `step`.
fn prepare(project: &Project, step: usize) {
    _ = ask("release", &json!({"run": "r"}));
    for (words, ..) in &STEPS[..step] {
        assert!(command(project, words).status.success(), "{words}");
    }
}

fn trace(daemon: &Daemon, project: &Project, options: &[String]) -> Child {
    let mut strace = Command::new("strace");
    strace.args(["-fy", "-s0", &format!("-etrace={WRITES}"), &format!("-p{}", daemon.pid())]);
    strace.args(options).arg("-o").arg(project.beside("trace"));
    let mut strace = strace.stderr(Stdio::piped()).spawn().unwrap();
    let mut said = String::new();
    BufReader::new(strace.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
    assert!(said.contains("attached"), "{said}");
    strace
}

/// Kills the daemon while the fault lasts, so that no later write mends anything.
fn restart(daemon: &mut Daemon, project: &Project, mut strace: Child) -> String {
    daemon.kill();
    strace.wait().unwrap();
    daemon.start();
    fs::read_to_string(project.beside("trace")).unwrap()
}

/// How often `trace` has each call on the registry, and the options that select those files.
fn writes(trace: &str) -> (BTreeMap<String, usize>, Vec<String>) {
    let (mut calls, mut files) = (BTreeMap::new(), BTreeSet::new());
    let is_registry = |word: &&str| word.starts_with(&format!("{FOLDER}/runs.db"));
    for line in trace.lines() {
        if let Some(file) = line.split(['<', '>', '"']).find(is_registry) {
            let call = line.split('(').next().unwrap().split(' ').next_back().unwrap();
            *calls.entry(call.into()).or_default() += 1;
            files.insert(format!("-P{file}"));
        }
    }
    (calls, files.into_iter().collect())
}

#[test]
fn what_was_answered_is_stored_and_what_failed_changed_nothing() {
    let (mut daemon, project) = (fresh_daemon(), Project::with(&[".env"]));
    let _cgroup = Cgroup::new("/injected");
    let (mut turn, mut outcomes) = (0, BTreeSet::new());
    for (step, (words, before, after)) in STEPS.into_iter().enumerate() {
        prepare(&project, step);
        let strace = trace(&daemon, &project, &[]);
        assert!(command(&project, words).status.success());
        let (calls, files) = writes(&restart(&mut daemon, &project, strace));
        assert!(calls.contains_key("pwrite64"), "{calls:?}");
        // The short run takes the first and the last call of each kind, with one fault each.
        let points = calls.iter().flat_map(|(call, &count)| {
            let taken = move |nth: &usize| is_long() || *nth == 1 || *nth == count;
            (1..=count).filter(taken).map(move |nth| (call, nth))
        });
        for (call, nth) in points {
            turn += 1;
            let faults = if is_long() { &FAULTS[..] } else { &FAULTS[turn % 3..][..1] };
            for (fault, lasts, causes) in faults {
                prepare(&project, step);
                let inject = format!("-einject={call}:{fault}:when={nth}{lasts}");
                let strace =
                    trace(&daemon, &project, &[&files[..], std::slice::from_ref(&inject)].concat());
                let output = command(&project, words);
                let said = String::from_utf8_lossy(&output.stderr);
                let is_killed = said.contains("lost contact");
                let meanwhile = (!is_killed).then(states);
                restart(&mut daemon, &project, strace);
                let (stored, case) = (states(), format!("{words}, {inject}: {said}"));
                if is_killed {
                    assert!(stored == before || stored == after, "{case}: {stored:?}");
                } else if output.status.success() {
                    assert!(meanwhile.unwrap() == after && stored == after, "{case}: {stored:?}");
                } else {
                    assert!(causes.split('|').any(|cause| said.contains(cause)), "{case}");
                    assert!(said.contains("runs.db") && said.contains("ask again"), "{case}");
                    // A revocation holds whatever the disk does.
                    let is_revocation = said.contains("is revoked and killed");
                    assert_eq!(
                        meanwhile.unwrap(),
                        if is_revocation { after } else { before },
                        "{case}"
                    );
                    assert!(is_revocation || stored == before, "{case}: {stored:?}");
                }
                outcomes.insert((is_killed, output.status.success()));
                assert!(stored == after || command(&project, words).status.success(), "{case}");
            }
        }
    }
    assert_eq!(outcomes.len(), 3, "{outcomes:?}");
}
