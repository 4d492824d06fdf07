//! The guest as an operator sets it up: the package, a Journal, Docker and one image.

use std::fs;
use std::ops::Deref;
use std::process::{Command, Output};
use std::sync::{LazyLock, PoisonError, RwLock};

use bstr::ByteSlice;
use fs_tests::journal::{Journal, State};
use fs_tests::{Backend, Project, require_guest};
use serde_json::{Value, json};

pub const METRICS: &str = "127.0.0.1:9464";
/// Runs what follows as Temporality's kernel, a controller.
pub const AS_KERNEL: &str = "setpriv --reuid=10001 --regid=10001 --clear-groups";
/// Runs what follows as someone who is not a controller.
pub const AS_USER: &str = "setpriv --reuid=10002 --regid=10002 --clear-groups";
const TOKEN: &str = "a-writer";

static HOST: LazyLock<RwLock<Host>> = LazyLock::new(|| RwLock::new(Host::set_up()));

pub struct Host {
    pub journal: Journal,
    /// The id of an image that holds only `busybox` and `git`.
    pub image: String,
}

impl Host {
    /// For a test that leaves the services alone.
    pub fn shared() -> impl Deref<Target = Self> {
        HOST.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a test that stops or changes them.
    pub fn alone() -> impl Deref<Target = Self> {
        HOST.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn set_up() -> Self {
        require_guest();
        let journal = Journal::start();
        journal.state().tokens.insert(TOKEN.into(), vec!["*".into()]);
        fs::create_dir_all("/etc/fs-agent").unwrap();
        // The settings as shipped, with what an operator adds. The package must keep them.
        let settings = "/etc/fs-agent/daemon.toml";
        let text = format!(
            "{}controller_uids = [10001]\nallow_docker_socket = ['trusted']\n\
             metrics_listen = '{METRICS}'\n\
             [events.journal]\nurl = '{}'\ntoken_file = '/etc/fs-agent/journal.token'\n",
            include_str!("../../../packaging/root/etc/fs-agent/daemon.toml"),
            journal.url()
        );
        fs::write(settings, text).unwrap();
        fs::write("/etc/fs-agent/journal.token", TOKEN).unwrap();
        install();
        use_cgroup_driver("systemd");
        let image = sh("cd $(mktemp -d); mkdir bin; cp /bin/busybox bin
            for name in sh cat sleep env id touch grep; do ln -s busybox bin/$name; done
            cp --parents --dereference /usr/bin/git $(ldd /usr/bin/git | grep -o '/[^ ]*') .
            tar c . | docker import -");
        Self { journal, image: image.trim().into() }
    }

    /// Waits until the Journal has `count` refusals to read `path` by `run`, and returns the first.
    #[track_caller]
    pub fn refusal(&self, run: &str, path: &str, count: u64) -> Value {
        let matching = |state: &State| {
            let mut events = events(state, run, "denied");
            events.retain(|event| {
                event["data"]["path"] == path && event["data"]["operation"] == "read"
            });
            events
        };
        self.journal.wait_until(|state| total(&matching(state)) >= count);
        let mut events = matching(&self.journal.state());
        assert_eq!(total(&events), count, "{events:#?}");
        events.remove(0)
    }

    /// Waits until the Journal has an event of `run` whose type ends in `kind`.
    #[track_caller]
    pub fn event(&self, run: &str, kind: &str) -> Value {
        self.journal.wait_until(|state| !events(state, run, kind).is_empty());
        events(&self.journal.state(), run, kind).remove(0)
    }
}

fn events(state: &State, run: &str, kind: &str) -> Vec<Value> {
    let kind = format!("filesystem.{kind}");
    let wanted = |event: &&Value| event["context"]["run"] == run && event["type"] == *kind;
    state.events.iter().filter(wanted).cloned().collect()
}

pub fn total(events: &[Value]) -> u64 {
    events.iter().map(|event| event["data"]["count"].as_u64().unwrap()).sum()
}

/// Installs the package, or upgrades to it.
pub fn install() {
    // Reading the host's package database would take a guest minutes.
    sh("export DPKG_ADMINDIR=/tmp/dpkg DPKG_FORCE=depends
        mkdir -p /tmp/dpkg/info /tmp/dpkg/updates; touch /tmp/dpkg/status
        dpkg --force-confold --install \"$FS_AGENT_TEST_DEB\" || ! journalctl -u fs-agent >&2");
}

/// Restarts Docker, unless it runs with this driver.
pub fn use_cgroup_driver(driver: &str) {
    let settings = json!({
        "data-root": std::env::temp_dir().join("docker"),
        "exec-opts": [format!("native.cgroupdriver={driver}")],
        "iptables": false,
        "bridge": "none",
    });
    let (path, settings) = ("/etc/docker/daemon.json", settings.to_string());
    if fs::read_to_string(path).ok().as_ref() != Some(&settings) {
        fs::create_dir_all("/etc/docker").unwrap();
        fs::write(path, settings).unwrap();
        sh("systemctl reset-failed; systemctl restart docker");
    }
}

pub fn has_bpf() -> bool {
    Backend::current() == Backend::Bpf
}

/// A workspace of Temporality's user, with a secret in `.env`.
pub fn workspace(more: &[&str]) -> Project {
    let project = Project::with(&[&["src/a.c", "Makefile", ".env"], more].concat());
    project.sh("mkdir ../scratch ../cache; chown -R 10001:10001 . ../scratch ../cache");
    project
}

/// The entry of `run` in `fs-agent runs`.
pub fn listed(run: &str) -> Option<Value> {
    let runs: Vec<Value> = serde_json::from_str(&sh("fs-agent runs --json")).unwrap();
    runs.into_iter().find(|entry| entry["context"]["run"] == run)
}

/// How a script ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Its output. It must have succeeded.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn failed(&self, status: i32, words: &str) {
        assert!(self.status == Some(status) && self.stderr.contains(words), "{self:#?}");
    }
}

/// A script that finds only the system's programs, so that Docker's client matches its daemon.
pub fn script(text: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", text]).env("PATH", "/usr/sbin:/usr/bin").current_dir("/");
    shell
}

pub fn attempt(text: &str) -> Outcome {
    let Output { status, stdout, stderr } = script(text).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| bytes.to_str_lossy().into());
    Outcome { status: status.code(), stdout, stderr }
}

#[track_caller]
pub fn sh(text: &str) -> String {
    attempt(text).succeeded()
}
