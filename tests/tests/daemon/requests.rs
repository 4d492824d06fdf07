//! Requests that are huge or mangled.

use std::fs;
use std::io::Write;

use fs_tests::daemon::{Connection, Daemon, SOCKET, STDERR, ask};
use serde_json::{Value, json};

use crate::{fails, policy};

fn peak_memory(daemon: &Daemon) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

const EVENT: &str = r#""schema": "temporality.event/1", "event_id": "1", "type": "other",
    "occurred_at": "2026-01-01T00:00:00Z", "source": {"id": "a", "integration": "b", "version": "c"}"#;

#[test]
fn no_request_takes_much_more_memory_than_its_own_size() {
    let daemon = Daemon::get();
    let event = EVENT.replace('\n', "");
    let report = |item: &str, count: usize| {
        let data = format!(r#"{{"a": [{}0]}}"#, item.repeat(count));
        format!(
            r#"{{"version": 1, "op": "report", "params": {{"events": [{{{event}, "data": {data}}}]}}}}"#
        )
    };
    let long = format!(r#"{{"version": 1, "op": "{}"}}"#, "\u{7f}".repeat(15 << 20));
    fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5").unwrap();
    let before = peak_memory(&daemon);
    for (request, code, words) in [
        (report("0,", 8_000_000), "limit", "values"),
        (report(r#"{"":0},"#, 200_000), "limit", "objects"),
        (long, "limit", "in one string"),
        (report(&format!("\"{}\",", "\u{7f}".repeat(1 << 19)), 8), "limit", "DEL"),
        // These are parsed whole.
        (report("0,", 590_000), "forbidden", "cannot report"),
        (report("[[[0]]],", 84_000), "forbidden", "cannot report"),
        (report(r#"{"":0},"#, 39_000), "forbidden", "cannot report"),
    ] {
        fails(Connection::to(SOCKET).exchange(format!("{request}\n").as_bytes()), code, words);
    }
    let growth = peak_memory(&daemon) - before;
    assert!(growth < 64 << 20, "{growth}");
}

#[test]
fn every_mangled_request_gets_one_answer() {
    const PIECES: &[&[u8]] = &[
        b"\"",
        b"\\",
        b"{",
        b"}",
        b"[",
        b"]",
        b",",
        b":",
        b" ",
        b"\r",
        b"\0",
        b"\xff",
        b"null",
        b"-1",
        b"1e999",
        b"\\ud800",
        b"\\u0000",
        b"18446744073709551616",
        &[b'['; 200],
    ];
    let _daemon = Daemon::get();
    let event: Value = serde_json::from_str(&format!("{{{EVENT}}}")).unwrap();
    let context = json!({"run": "fuzz", "actor": {"id": "u", "type": "user"}});
    let seeds = [
        ("status", Value::Null),
        (
            "register",
            json!({"target": {"cgroup": "/fuzz/absent"}, "policy": policy(), "context": context}),
        ),
        ("tighten", json!({"run": "fuzz", "policy": {"write": [["a/**"], ["[b-c]*"]]}})),
        ("revoke", json!({"run": "fuzz"})),
        ("check", json!({"run": "fuzz", "checks": [["rename", "a", [255]]]})),
        ("open", json!({"run": "fuzz", "path": "a", "flags": ["read"], "mode": 420})),
        ("report", json!({"events": [event]})),
    ];
    let (mut random, mut connection) = (fastrand::Rng::with_seed(14), Connection::to(SOCKET));
    let mut parsed = 0;
    for _ in 0..if fs_tests::is_long() { 200_000 } else { 600 } {
        let (op, params) = &seeds[random.usize(..seeds.len())];
        let mut line = json!({"version": 1, "op": op, "params": params}).to_string().into_bytes();
        for _ in 0..random.usize(1..3) {
            let at = random.usize(..line.len());
            let end = line.len().min(at + random.usize(..3));
            line.splice(at..end, PIECES[random.usize(..PIECES.len())].iter().copied());
        }
        line.push(b'\n');
        let (head, tail) = line.split_at(random.usize(..line.len()));
        connection.0.get_mut().write_all(head).unwrap();
        let error = connection.exchange(tail).err().unwrap_or_default();
        assert!(!error.starts_with("internal"), "{}: {error}", line.escape_ascii());
        parsed += usize::from(!error.starts_with("invalid"));
    }
    assert!(parsed > 10, "{parsed}");
    // An answer too many or too few would show here.
    assert!(connection.ask("status", &Value::Null).unwrap()["metrics"].is_string());
    assert!(!ask("runs", &Value::Null).unwrap().to_string().contains("fuzz"));
    assert!(!fs::read_to_string(STDERR).unwrap().contains("panicked"));
}
