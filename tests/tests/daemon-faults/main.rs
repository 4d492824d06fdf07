//! The run registry on a failing disk. These tests restart the daemon often, so they run only where
//! it loads no programs.

mod damage;
mod injection;

use std::fs;

use fs_tests::daemon::{Daemon, ask};
use serde_json::{Value, json};

const FOLDER: &str = "/var/lib/fs-agent";

fn policy() -> Value {
    json!({"deny": ["**/.env"]})
}

/// The daemon, with nothing stored.
fn fresh_daemon() -> Daemon {
    let mut daemon = Daemon::get();
    daemon.kill();
    for entry in fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path()) {
        fs::remove_file(&entry).or_else(|_| fs::remove_dir_all(&entry)).unwrap();
    }
    daemon.start();
    daemon
}

/// Each run's name and state.
fn states() -> Vec<String> {
    let runs = ask("runs", &Value::Null).unwrap();
    let state =
        |run: &Value| format!("{} {}", run["context"]["run"], run["state"]).replace('"', "");
    runs.as_array().unwrap().iter().map(state).collect()
}
