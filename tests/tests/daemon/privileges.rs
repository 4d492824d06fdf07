//! A policy must not be imposed on a program that has more rights than whoever asks for it.

use std::fs::{self, File};
use std::os::fd::AsFd;

use fs_agent::confinement::Terms;
use fs_agent::layout::Layout;
use fs_agent::policy::Policy;
use fs_tests::daemon::{Daemon, SOCKET};
use fs_tests::{NOBODY, Project};
use serde_json::{Value, json};

use crate::{FILES, is_bpf, policy};

/// For each case, a new process of that user asks to be confined and prints what came of it.
const CALLER: &str = r"
import ctypes, json, os, socket, sys, threading
def give_up(): assert ctypes.CDLL(None).prctl(38, 1, 0, 0, 0) == 0
def thread(): threading.Thread(target=threading.Event().wait, daemon=True).start()
def relay():
    try: threading.Thread(target=relay, daemon=True).start()
    except RuntimeError: pass
user, cases = int(sys.argv[2]), {
    'unset': [], 'older_thread': [thread, give_up], 'changing_threads': [relay, give_up],
    'setuid': [give_up], 'set': [give_up], 'newer_thread': [give_up, thread]}
for name, steps in cases.items():
    if os.fork():
        os.wait()
        continue
    os.setresgid(user, user, user)
    os.setresuid(user, user, 0 if name == 'setuid' else user)
    for step in steps: step()
    before, daemon = open('/proc/self/cgroup').read(), socket.socket(socket.AF_UNIX)
    daemon.connect(sys.argv[1])
    daemon.sendall(open('request', 'rb').read())
    error = json.loads(daemon.makefile().readline()).get('error', {})
    moved = open('/proc/self/cgroup').read() != before
    print(json.dumps({'case': name, 'moved': moved, **error}), flush=True)
    os._exit(0)
";

#[test]
fn a_caller_is_confined_only_if_none_of_its_threads_can_gain_privileges() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let (layout, root) = (Layout::here(project.root()).unwrap(), File::open("/").unwrap());
    let rules = Policy::from_json(&policy().to_string(), "test").unwrap();
    let terms = Terms::for_container(rules, &layout, root.as_fd()).unwrap();
    let params =
        json!({"workspace": project.root(), "terms": terms, "context": {}, "changes": false});
    let request = json!({"version": 1, "op": "confine", "params": params});
    fs::write(project.path("request"), format!("{request}\n")).unwrap();
    fs::write(project.path("caller"), CALLER).unwrap();

    let printed = project.sh(&format!("/usr/bin/python3 caller {SOCKET} {NOBODY}"));
    assert_eq!(printed.lines().count(), 6, "{printed}");
    for line in printed.lines() {
        let outcome: Value = serde_json::from_str(line).unwrap();
        let expected = match outcome["case"].as_str().unwrap() {
            "set" | "newer_thread" if is_bpf() => json!([null, true]),
            "set" | "newer_thread" => json!(["unsupported", false]),
            _ => json!(["forbidden", false]),
        };
        assert_eq!(json!([outcome["code"], outcome["moved"]]), expected, "{line}");
    }
}
