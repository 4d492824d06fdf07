//! A piece of work, and the comparison of its confined and unconfined runs.

use std::collections::{BTreeMap, BTreeSet};
use std::{env, fs};

use bstr::{BString, ByteSlice};
use fs_tests::{Entry, Event, Launch, Project, Snapshot, denied};
use globset::{Glob, GlobSet};
use serde_json::{Value, json};

pub struct Job {
    pub script: &'static str,
    write: &'static [&'static str],
    /// Files that record the time or an inode's number, and so differ between any two runs.
    varying: &'static [&'static str],
}

pub const GIT: Job = Job {
    script: include_str!("jobs/git.sh"),
    write: &[".git/**", "src/**", "docs/**", "clones/**"],
    varying: &["**/.git/index", "**/.git/worktrees/*/index"],
};
pub const CC: Job =
    Job { script: include_str!("jobs/cc.sh"), write: &["src/**", "build/**"], varying: &[] };
pub const CARGO: Job = Job {
    script: include_str!("jobs/cargo.sh"),
    // Cargo makes `target` under a temporary name.
    write: &["src/**", "Cargo.lock", "target*/**"],
    varying: &["target/.rustc_info.json", "target/*/.fingerprint/**"],
};
pub const PYTHON: Job = Job {
    script: include_str!("jobs/python.sh"),
    write: &["src/**", ".venv/**"],
    varying: &["**/*.pyc"],
};
pub const NPM: Job = Job {
    script: include_str!("jobs/npm.sh"),
    write: &["node_modules/**", "package.json", "package-lock.json"],
    varying: &[],
};
pub const EDIT: Job =
    Job { script: include_str!("jobs/edit.sh"), write: &["src/**", "docs/**"], varying: &[] };
pub const SYNC: Job =
    Job { script: include_str!("jobs/sync.sh"), write: &["src/**", "dist/**"], varying: &[] };

/// What a team might keep from an agent in any repository.
fn policy(write: &[&str]) -> Value {
    let names = [
        ".env",
        ".env.*",
        ".netrc",
        ".npmrc",
        ".pypirc",
        "id_rsa*",
        "id_ed25519*",
        "*.key",
        "*.p12",
    ];
    let folders = [".ssh/**", ".aws/**", ".gnupg/**", ".terraform/**", "secrets/**"];
    let others = ["*.tfstate", "*.tfvars", "*secret*.y*ml", "*credentials*.json", ".config/gh/**"];
    let anywhere =
        names.iter().chain(&folders).chain(&others).map(|name| json!(format!("**/{name}")));
    let particular = [
        json!({"path": "**/*.pem", "except": ["**/cacert.pem"]}),
        json!("deploy/production/**"),
        json!("services/*/prod.yaml"),
    ];
    json!({
        "write": write,
        "deny": anywhere.chain(particular).collect::<Vec<_>>(),
        "protect": [".git/hooks", ".github/workflows"],
    })
}

/// Keeps the build that runs this suite from configuring the builds that it runs.
pub fn with_plain_environment(launch: Launch<'_>) -> Launch<'_> {
    let stays =
        |name: &str| ["HOME", "PATH", "TMPDIR"].contains(&name) || name.starts_with("FS_AGENT_");
    let others =
        env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(|name| !stays(name));
    others.fold(launch, |launch, name| launch.without_env(&name)).env("LC_ALL", "C")
}

/// Refusals other than those that only make a tool copy where it would have moved.
pub fn obstacles(events: &[Event]) -> Vec<fs_tests::Refusal> {
    events
        .iter()
        .filter(|event| event.text("errno") == Some("EACCES"))
        .filter_map(Event::refusal)
        .collect()
}

impl Job {
    pub fn compare(&self) {
        // One project for both runs, since builds record their paths.
        let project = Project::with(&[]);
        let (free_output, free_tree, _) = self.run(&project, None);
        let (output, tree, events) = self.run(&project, Some(&policy(self.write)));
        assert_eq!(output, free_output);
        let paths = tree.keys().chain(free_tree.keys());
        let different: BTreeSet<_> =
            paths.filter(|&path| tree.get(path) != free_tree.get(path)).collect();
        assert!(different.is_empty(), "{different:?}");
        assert_eq!(obstacles(&events), [denied("read", ".env")]);
    }

    fn run(
        &self,
        project: &Project,
        policy: Option<&Value>,
    ) -> (String, BTreeMap<BString, Entry>, Vec<Event>) {
        for folder in [project.root(), &project.beside("home")] {
            fs::remove_dir_all(folder).unwrap();
            fs::create_dir(folder).unwrap();
        }
        project.add(&[".env"]);
        let rustup = env::var_os("RUSTUP_HOME")
            .map_or_else(|| env::home_dir().unwrap().join(".rustup"), Into::into);
        let start = |policy| {
            with_plain_environment(Launch::new(project, policy)).env("RUSTUP_HOME", &rustup).start()
        };
        let (status, output) = start(None).sh(&format!("{}\nprepare", self.script));
        assert_eq!(status, 0, "{output}");

        let mut run = start(policy);
        let (status, output) = run.sh(&format!("{}\nwork", self.script));
        assert_eq!(run.sh("cat .env").0 == 0, policy.is_none());
        let ended = run.end();
        assert_eq!(status, 0, "{output}\n{}", ended.stderr);
        (output, self.tree(project), ended.events)
    }

    /// The workspace, less what must differ between two runs.
    fn tree(&self, project: &Project) -> BTreeMap<BString, Entry> {
        let varying =
            GlobSet::new(self.varying.iter().map(|glob| Glob::new(glob).unwrap())).unwrap();
        let mut tree = Snapshot::of(project.root()).0;
        for (path, entry) in &mut tree {
            (entry.times, entry.inode) = ([0; 2], 0);
            if varying.is_match(path.to_path().unwrap()) {
                entry.content.clear();
            }
        }
        tree
    }
}
