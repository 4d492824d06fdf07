//! The daemon's socket, with BPF-LSM and without it. Each test says what each host must do.

mod access;
mod copies;
mod outages;
mod privileges;
mod projects;
mod readiness;
mod registration;
mod requests;
mod restarts;
mod steering;
mod traffic;

use fs_tests::{Errno, Outcome, Run, call};
use serde_json::{Value, json};

fn policy() -> Value {
    json!({"deny": ["**/.env"], "protect": ["fixed"]})
}

const FILES: &[&str] = &["src/a.c", "src/b.c", "docs/a.md", ".env", "fixed"];

fn open(run: &mut Run, path: &str, flags: i32) -> Outcome {
    run.call(&call!(SYS_openat, libc::AT_FDCWD, path, flags, 0o644)).map(|_| 0)
}

fn read(run: &mut Run, path: &str) -> Outcome {
    open(run, path, libc::O_RDONLY)
}

fn is_bpf() -> bool {
    fs_tests::Backend::current() == fs_tests::Backend::Bpf
}

/// What a registered process with no launcher gets for a forbidden call.
fn refused() -> Outcome {
    if is_bpf() { Err(Errno::ACCESS) } else { Ok(0) }
}

#[track_caller]
fn fails(answer: Result<Value, String>, code: &str, words: &str) {
    let error = answer.unwrap_err();
    assert!(error.starts_with(&format!("{code}:")) && error.contains(words), "{error}");
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}
