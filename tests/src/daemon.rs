//! A daemon of the test's own, and cgroups to register with it. Only for a guest.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Project, Run, agent, require_guest};

/// Where the daemon listens.
pub const SOCKET: &str = "/run/fs-agent/agent.sock";
/// What it has written to standard error.
pub const STDERR: &str = "/run/daemon.log";
/// Not a measure of speed: emulated guests share the machine.
const PATIENCE: Duration = Duration::from_mins(5);
/// The shortest time between two looks.
const PAUSE: Duration = Duration::from_millis(100);

/// A host has one daemon, so tests take turns with it.
static PROCESS: Mutex<Option<Child>> = Mutex::new(None);

/// The sole use of the daemon.
pub struct Daemon(MutexGuard<'static, Option<Child>>);

impl Daemon {
    /// Waits for its turn, and starts the daemon unless it is running.
    pub fn get() -> Self {
        require_guest();
        let mut daemon = Self(PROCESS.lock().unwrap_or_else(PoisonError::into_inner));
        daemon.start();
        daemon
    }

    /// Starts it unless it is running, and waits until it answers.
    pub fn start(&mut self) {
        let child = self.0.get_or_insert_with(|| {
            let stderr = File::options().append(true).create(true).open(STDERR).unwrap();
            let mut command = Command::new("setpriv");
            command.args(["--pdeathsig", "KILL"]).arg(agent()).arg("daemon");
            command.stdout(stderr.try_clone().unwrap()).stderr(stderr);
            // It ends with the thread that started it, and so with the suite, not with one test.
            let (sender, receiver) = mpsc::channel();
            std::thread::spawn(move || {
                sender.send(command.spawn()).unwrap();
                loop {
                    std::thread::park();
                }
            });
            receiver.recv().unwrap().unwrap()
        });
        eventually("the daemon is ready", || {
            assert!(child.try_wait().unwrap().is_none(), "{}", fs::read_to_string(STDERR).unwrap());
            UnixStream::connect(SOCKET).is_ok()
        });
    }

    /// Sends it `SIGKILL`.
    pub fn kill(&mut self) {
        let mut child = self.0.take().unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }

    /// Its process.
    pub fn pid(&self) -> u32 {
        self.0.as_ref().unwrap().id()
    }

    /// Its resident memory, in bytes.
    pub fn memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }
}

/// A connection that speaks the protocol as the manual gives it.
pub struct Connection(pub BufReader<UnixStream>);

impl Connection {
    /// Connects to `socket`.
    pub fn to(socket: &str) -> Self {
        Self(BufReader::new(UnixStream::connect(socket).unwrap()))
    }

    /// Sends `bytes` and reads one line: its `ok`, or the code of its `error`.
    ///
    /// # Errors
    /// The code, a colon and the message.
    pub fn exchange(&mut self, bytes: &[u8]) -> Result<Value, String> {
        // The daemon hangs up on a request that is too long.
        _ = self.0.get_mut().write_all(bytes);
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        let reply: Value = serde_json::from_str(&line).unwrap();
        let text = |key: &str| reply["error"][key].as_str().unwrap();
        reply.get("ok").cloned().ok_or_else(|| format!("{}: {}", text("code"), text("message")))
    }

    /// Makes one request.
    ///
    /// # Errors
    /// As for [`Self::exchange`].
    pub fn ask(&mut self, op: &str, params: &Value) -> Result<Value, String> {
        self.exchange(format!("{}\n", json!({"version": 1, "op": op, "params": params})).as_bytes())
    }
}

/// Makes one request on a new connection.
///
/// # Errors
/// As for [`Connection::exchange`].
pub fn ask(op: &str, params: &Value) -> Result<Value, String> {
    Connection::to(SOCKET).ask(op, params)
}

/// The value of a metric.
pub fn metric(name: &str) -> u64 {
    let status = ask("status", &Value::Null).unwrap();
    let mut lines = status["metrics"].as_str().unwrap().lines();
    lines.find_map(|line| line.strip_prefix(&format!("fs_agent_{name} "))?.parse().ok()).unwrap()
}

/// The events of `run` in the daemon's log.
pub fn logged(run: &str) -> Vec<Value> {
    let output = Command::new(agent()).args(["events", "--json", "--run", run]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

/// The first event of `run` with the type `filesystem.KIND`, once there is one.
pub fn first_logged(run: &str, kind: &str) -> Value {
    let mut found = None;
    eventually(&format!("{run} has a {kind} event"), || {
        found = logged(run).into_iter().find(|event| event["type"] == format!("filesystem.{kind}"));
        found.is_some()
    });
    found.unwrap()
}

/// Waits until `holds`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never true: {what}");
        std::thread::sleep((start.elapsed() / 4).clamp(PAUSE, 10 * PAUSE));
    }
}

/// A new cgroup. It is removed on drop, if it is empty by then.
pub struct Cgroup(pub String);

impl Cgroup {
    /// Makes the cgroup with the path `name` from the root.
    pub fn new(name: &str) -> Self {
        let cgroup = Self(name.into());
        fs::create_dir(cgroup.folder()).unwrap();
        cgroup
    }

    /// Its folder.
    pub fn folder(&self) -> PathBuf {
        Path::new("/sys/fs/cgroup").join(&self.0[1..])
    }

    /// Moves a process into it.
    pub fn adopt(&self, pid: impl std::fmt::Display) {
        fs::write(self.folder().join("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// A probe in it, with no launcher.
    pub fn probe(&self, project: &Project) -> Run {
        let mut run = project.unconfined();
        self.adopt(run.pid());
        run
    }

    /// The parameters that register it for `run`.
    pub fn registration(&self, run: &str, project: &Project, policy: &Value) -> Value {
        let context = json!({"run": run});
        json!({"target": {"cgroup": self.0}, "workspace": project.root(), "policy": policy, "context": context})
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        _ = fs::remove_dir(self.folder());
    }
}
