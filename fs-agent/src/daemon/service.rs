//! What all of the daemon's threads share, and who may ask for what.

use std::fmt::Write;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use rustix::fs::Gid;
use serde::Serialize;
use serde_json::Value;

use super::caller::{Caller, Role};
use super::compiler::Compiler;
use super::docker::Docker;
use super::feed::{Ends, Feed};
use super::outbox::Outbox;
use super::registry::Registry;
use super::{Config, lock};
use crate::backend::bpf::{Binding, Kernel, ScopeError, Scopes};
use crate::cgroup::{CgroupError, CgroupName, Cgroups};
use crate::events::{Done, Pipeline};
use crate::history;
use crate::observation::Backend;
use crate::protocol::{Code, Failure, Request, Status};

/// How long a stalled disk may hold up the end of a run.
const DISK_PATIENCE: Duration = Duration::from_secs(10);

pub struct Service {
    pub config: Config,
    pub controller_group: Option<Gid>,
    pub cgroups: Cgroups,
    pub compiler: Compiler,
    pub history: history::Cache,
    /// Why BPF-LSM cannot enforce, if it cannot.
    pub no_bpf: Option<String>,
    pub state: Mutex<State>,
    pub pipeline: Pipeline,
}

/// What must change together.
pub struct State {
    pub registry: Registry,
    pub kernel: Option<Kernel>,
    pub feed: Feed,
}

/// Which socket a connection came in on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Main,
    Events,
}

/// One connection.
pub struct Session {
    pub caller: Caller,
    pub door: Door,
    /// As of the latest request. A connection that was once inside a run stays so.
    pub role: Role,
    /// Set once the caller has confined itself.
    pub outbox: Option<Arc<Outbox>>,
    /// Goes out with the next answer.
    pub descriptor: Option<OwnedFd>,
}

impl Service {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn docker(&self) -> Docker<'_> {
        Docker(&self.config.docker_socket)
    }

    pub fn backend(&self) -> Backend {
        if self.no_bpf.is_none() { Backend::Bpf } else { Backend::Landlock }
    }

    pub fn binding<'a>(&'a self, name: &'a CgroupName, by_name: bool) -> Binding<'a> {
        Binding { cgroups: &self.cgroups, name, by_name }
    }

    /// What `caller` may do from where it is now.
    pub fn role(&self, caller: &Caller) -> Result<Role, Failure> {
        let (cgroup, state) = (caller.cgroup()?, self.state());
        if let Some(run) = state.registry.around(&cgroup) {
            return Ok(Role::Inside(Some(run.clone())));
        }
        let scopes = state.kernel.as_ref().map(|kernel| &kernel.scopes);
        if scopes.is_some_and(|scopes| {
            cgroup.lineage().any(|above| scopes.find(self.binding(&above, false)).is_some())
        }) {
            return Ok(Role::Inside(None));
        }
        let own = &caller.credentials;
        let in_group = self
            .controller_group
            .is_some_and(|group| own.gid == group || own.groups.contains(&group));
        let is_controller =
            own.uid.is_root() || in_group || self.config.controller_uids.contains(&caller.uid());
        Ok(if is_controller { Role::Controller } else { Role::User(caller.uid()) })
    }

    /// Carries out one request. This blocks.
    pub fn answer(&self, session: &mut Session, request: Request) -> Result<Value, Failure> {
        if session.door == Door::Events && !matches!(request, Request::GitHistory) {
            let Request::Report(reported) = request else {
                return Err(Code::Forbidden.saying("this socket only takes reports of events"));
            };
            return encode(self.report(session, reported.events));
        }
        match (self.role(&session.caller)?, &session.role) {
            (Role::Controller | Role::User(_), Role::Inside(_)) => {}
            (role, _) => session.role = role,
        }
        match request {
            Request::Status => encode(Ok(self.status())),
            Request::Register(register) => encode(self.register(session, &register)),
            Request::Confine(confine) => encode(self.confine(session, *confine)),
            Request::Flush => {
                drop(self.flushed(None));
                Ok(Value::Null)
            }
            Request::Tighten(tighten) => encode(self.tighten(&session.role, &tighten)),
            Request::Revoke(named) => encode(self.revoke(&session.role, &named)),
            Request::Release(named) => encode(self.release(&session.role, &named)),
            Request::GitHistory => Ok(self.git_history(&session.role).into()),
            Request::Describe => encode(self.describe(&session.caller)),
            Request::Check(batch) => encode(self.check(session, &batch)),
            Request::List(listing) => encode(self.list(session, &listing)),
            Request::Open(open) => encode(self.open(session, &open)),
            Request::Runs => encode(Ok(self.runs(&session.role))),
            Request::Report(reported) => encode(self.report(session, reported.events)),
        }
    }

    fn status(&self) -> Status {
        let version = env!("CARGO_PKG_VERSION").into();
        Status {
            backend: self.backend(),
            reason: self.no_bpf.clone(),
            version,
            metrics: self.metrics(),
        }
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let state = self.state();
        let (runs, scopes) =
            (state.registry.runs(), state.kernel.as_ref().map(|kernel| &kernel.scopes));
        let gauges = [
            ("bpf_enforcing", "Whether BPF-LSM enforces.", scopes.is_some().into()),
            ("runs", "Registered runs.", runs.len()),
            (
                "runs_lost",
                "Runs whose policy the registry has lost.",
                runs.values().filter(|run| run.is_lost).count(),
            ),
            (
                "scopes",
                "Cgroups governed in the kernel.",
                scopes.map_or(0, |scopes| scopes.serials().count()),
            ),
            (
                "table_bytes",
                "Kernel memory that compiled policies take.",
                scopes.map_or(0, Scopes::table_bytes),
            ),
        ];
        gauges.into_iter().fold(self.pipeline.metrics(), |mut text, (name, help, value)| {
            _ = writeln!(text, "# HELP fs_agent_{name} {help}\n# TYPE fs_agent_{name} gauge\nfs_agent_{name} {value}");
            text
        })
    }

    /// Calls `work` on the feed, if there is a kernel to feed it.
    pub fn with_feed<T>(
        &self,
        state: &mut State,
        work: impl FnOnce(&mut Feed, &mut Ends<'_>) -> T,
    ) -> Option<T> {
        let State { registry, kernel, feed } = state;
        let (compiler, pipeline) = (&self.compiler, &self.pipeline);
        Some(work(feed, &mut Ends { kernel: kernel.as_mut()?, registry, compiler, pipeline }))
    }

    /// The state, once the feed has read every record that the kernel had begun.
    pub fn caught_up(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        let end = state.kernel.as_ref().map_or(0, |kernel| kernel.ring.end());
        while let Some(Some(member)) = self.with_feed(&mut state, |feed, ends| feed.read(ends, end))
        {
            drop(state);
            let rules = self.compiler.of(&member).ok();
            state = self.state();
            let State { registry, feed, .. } = &mut *state;
            feed.open(registry, &member, rules);
        }
        state
    }

    /// The state, once those records have been turned into events.
    pub fn flushed(&self, done: Option<Done>) -> MutexGuard<'_, State> {
        let mut state = self.caught_up();
        self.with_feed(&mut state, |feed, ends| feed.flush(ends, done));
        state
    }

    /// As [`Self::flushed`], and waits for the disk. Until then a run must not be forgotten, or a
    /// daemon that starts after a crash could not say whose its last records were.
    pub fn settle(&self) {
        let (sender, receiver) = mpsc::channel();
        drop(self.flushed(Some(Box::new(move |_| _ = sender.send(())))));
        _ = receiver.recv_timeout(DISK_PATIENCE);
    }
}

fn encode(answer: Result<impl Serialize, Failure>) -> Result<Value, Failure> {
    serde_json::to_value(answer?).map_err(|error| Code::Internal.because(error))
}

impl From<CgroupError> for Failure {
    fn from(error: CgroupError) -> Self {
        let is_missing = matches!(error, CgroupError::Process(..));
        if is_missing { Code::NotFound } else { Code::Internal }.because(error)
    }
}

impl From<ScopeError> for Failure {
    fn from(error: ScopeError) -> Self {
        let code = match error {
            ScopeError::NoSlot | ScopeError::NoRoom(_) | ScopeError::FarCgroup(_) => Code::Limit,
            ScopeError::Taken(_) => Code::Conflict,
            ScopeError::Open(..) | ScopeError::Ambiguous(_) => Code::Invalid,
            _ => Code::Internal,
        };
        code.because(error)
    }
}
