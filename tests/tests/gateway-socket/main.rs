//! The gateway on the daemon's socket, with BPF-LSM and without.

#[macro_use]
#[path = "../conformance/operations.rs"]
mod operations;
mod callers;
#[path = "../gateway/cases.rs"]
mod cases;
#[path = "../gateway/door.rs"]
mod door;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use fs_agent::client::Client;
use fs_agent::events::Label;
use fs_agent::gateway::{Check, Entry, Failed, Flag, Stop};
use fs_agent::protocol;
use fs_tests::{Backend, Event, Project, agent, require_guest};
use serde_json::{Value, json};

/// Without BPF-LSM no daemon is running, so the suite has one that ends with it.
static SOCKET: LazyLock<PathBuf> = LazyLock::new(|| {
    require_guest();
    if Backend::current() == Backend::Bpf {
        return protocol::socket();
    }
    let socket = Path::new("/run/fs-agent/gateway/agent.sock");
    let mut daemon = Command::new("setpriv");
    daemon.args(["--pdeathsig", "TERM"]).arg(agent()).arg("daemon").env("FS_AGENT_SOCKET", socket);
    thread::spawn(move || daemon.stdout(Stdio::null()).status().unwrap());
    eventually(|| Client::connect(socket).ok());
    socket.into()
});

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let pause = || thread::sleep(Duration::from_millis(100));
    (0..1200)
        .find_map(|_| {
            attempt().or_else(|| {
                pause();
                None
            })
        })
        .expect("it never happened")
}

/// A controller's connection, and a run that it has registered on an empty cgroup.
struct Way {
    client: Client,
    run: Label,
    cgroup: String,
}

impl Way {
    /// The run's cgroup is inside the cgroup `above`.
    fn within(above: &str, workspace: &Path, policy: &Value, task: Option<&str>) -> Self {
        let (client, run) = (Client::connect(&SOCKET).unwrap(), Label::random());
        let cgroup = format!("{above}/{}", run.as_str());
        fs::create_dir(format!("/sys/fs/cgroup{cgroup}")).unwrap();
        let params = json!({
            "target": {"cgroup": cgroup}, "workspace": workspace, "policy": policy,
            "context": {"run": run, "task": task},
        });
        let mut way = Self { client, run, cgroup };
        way.ask("register", &params);
        way
    }

    fn ask(&mut self, op: &str, params: &Value) {
        let request = serde_json::from_str(&json!({"op": op, "params": params}).to_string());
        self.client.ask::<Value>(&request.unwrap()).unwrap();
    }
}

impl door::Door for Way {
    fn for_task(project: &Project, policy: &Value, task: Option<&str>) -> Self {
        Self::within("", project.root(), policy, task)
    }

    fn check(&mut self, checks: Vec<Check>) -> Vec<Failed> {
        self.client.check(Some(&self.run), checks).unwrap()
    }

    fn list(&mut self, path: &str) -> Result<Vec<Entry>, Stop> {
        self.client.list(Some(&self.run), path.as_bytes()).unwrap()
    }

    fn open(&mut self, path: &[u8], flags: &[Flag]) -> Result<File, Stop> {
        self.client.open(Some(&self.run), path, flags, 0o666).unwrap()
    }

    fn events(mut self) -> Vec<Event> {
        self.ask("release", &json!({"run": self.run}));
        let mut events = eventually(|| {
            let words = ["events", "--json", "--run", self.run.as_str()];
            let log = Command::new(agent()).args(words).output().unwrap().stdout;
            let log = serde_json::Deserializer::from_slice(&log).into_iter();
            let events: Vec<_> = log.map(|event| Event(event.unwrap())).collect();
            events.iter().any(|event| event.is("run_ended")).then_some(events)
        });
        events.retain(|event| !event.is("run_registered") && !event.is("run_ended"));
        events
    }
}
