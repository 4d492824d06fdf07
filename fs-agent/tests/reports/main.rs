//! `check` and the `policy` commands, as a user runs them.

mod approval;
mod baseline;
mod check;
mod init;
mod lint;
mod policy;
mod secrets;
mod suggest;
mod terminal;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A workspace `w` beside a home folder.
struct Project(TempDir);

#[derive(Debug)]
struct Outcome {
    status: i32,
    out: String,
    error: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, error] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Self { status: output.status.code().unwrap(), out, error }
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

fn program() -> String {
    std::env::var("FS_AGENT_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_fs-agent").into())
}

impl Project {
    /// Runs `script` in the new workspace.
    fn new(script: &str) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        for folder in ["w", "home"] {
            std::fs::create_dir(project.path(folder)).unwrap();
        }
        assert!(project.command("sh").args(["-ec", script]).status().unwrap().success());
        project
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path("w").join(name), text).unwrap();
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path("w")).env_clear();
        command.env("HOME", self.path("home")).env("PATH", "/usr/bin:/bin");
        command
    }

    fn ask(&self, line: &str) -> Outcome {
        self.ask_with(line.split(' '))
    }

    /// Runs `script` in the workspace, where `agent` is the binary and `run` starts a run with it.
    fn sh(&self, script: &str) -> Outcome {
        let functions = r#"agent() { "$0" "$@"; }; run() { "$0" run --backend landlock "$@"; }"#;
        Outcome::of(self.command("sh").args(["-ec", &format!("{functions}\n{script}"), &program()]))
    }

    /// What `script` prints. It must succeed.
    #[track_caller]
    fn passes(&self, script: &str) -> String {
        let outcome = self.sh(script);
        assert_eq!(outcome.status, 0, "{script}\n{outcome:?}");
        outcome.out
    }

    /// Demands that a command of `script` gets `EACCES`, and returns the messages.
    #[track_caller]
    fn is_refused(&self, script: &str) -> String {
        let Outcome { status, out, error } = self.sh(script);
        let is_refusal = error.contains("Permission denied") && matches!(status, 1 | 2);
        assert!(is_refusal && out.is_empty(), "{script}: {status}\n{out}{error}");
        error
    }

    fn ask_with(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome {
        Outcome::of(self.command(program()).args(arguments))
    }
}
