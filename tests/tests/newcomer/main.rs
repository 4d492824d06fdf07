//! What a new user meets: `init`, the commands that explain and escalate, and the manual's examples.

mod agents;
mod commands;
mod documents;
mod git;
mod projects;

use std::process::Command;

use fs_tests::{Project, agent, install};
use serde_json::Value;

/// A project, and a user who has installed the binary outside the checkout.
struct Desk(Project);

impl Desk {
    /// Runs `script` in a new repository, and commits what it does not ignore.
    fn new(script: &str) -> Self {
        let desk = Self(Project::with(&[]));
        install(&agent(), &desk.0.beside("bin/fs-agent"));
        desk.passes(&format!(
            "git init -qb main; git config user.name Tester; git config user.email tester@localhost
             echo TOKEN=real >.env; echo TOKEN= >.env.example; echo .env >.gitignore
             {script}
             git add -A; git commit -qm First"
        ));
        desk
    }

    /// The status of `script`, and both its outputs as a terminal would show them.
    fn sh(&self, script: &str) -> (i32, String) {
        let variable = |name| std::env::var(name).ok();
        let path = format!("{}:{}", self.0.beside("bin").display(), variable("PATH").unwrap());
        let rustup = variable("RUSTUP_HOME").or_else(|| Some(variable("HOME")? + "/.rustup"));
        let done = Command::new("bash")
            .args(["-ec", &format!("exec 2>&1\n{script}")])
            .current_dir(self.0.root())
            .env_clear()
            .envs(rustup.map(|folder| ("RUSTUP_HOME", folder)))
            .envs(variable("RUSTUP_TOOLCHAIN").map(|name| ("RUSTUP_TOOLCHAIN", name)))
            .env("PATH", path)
            .env("HOME", self.0.beside("home"))
            .env("FS_AGENT_SOCKET", self.0.beside("no-daemon.sock"))
            .output()
            .unwrap();
        (done.status.code().unwrap(), String::from_utf8(done.stdout).unwrap())
    }

    #[track_caller]
    fn passes(&self, script: &str) -> String {
        let (status, output) = self.sh(script);
        assert_eq!(status, 0, "{script}\n{output}");
        output
    }

    #[track_caller]
    fn fails(&self, script: &str, status: i32, complaint: &str) {
        let done = self.sh(script);
        assert!(done.0 == status && done.1.contains(complaint), "{script}\n{done:?}");
    }

    #[track_caller]
    fn json(&self, script: &str) -> Vec<Value> {
        self.passes(script).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Demands that `check` gives `verdict` for each of `paths`.
    #[track_caller]
    fn judges(&self, verdict: &str, operation: &str, paths: &str) {
        let (_, output) = self.sh(&format!("fs-agent check {operation} {paths}"));
        assert!(!output.is_empty() && output.lines().all(|it| it.starts_with(verdict)), "{output}");
    }
}
