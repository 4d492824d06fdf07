//! A launch under BPF-LSM: the launcher has itself confined, and the command inherits that.

use std::os::fd::AsFd;
use std::process::ExitStatus;

use rustix::process::{DumpableBehavior, Uid, set_dumpable_behavior};
use serde::de::IgnoredAny;

use super::{Client, ClientError};
use crate::cgroup::CgroupName;
use crate::confinement::Terms;
use crate::events::{Context, Event, Label, Report};
use crate::launch::{Launch, LaunchError, describe};
use crate::layout::Layout;
use crate::protocol::{self, Confine, Registered, Reported, Request};
use crate::sys::peer;

/// This process, once the daemon has put it under a policy. There is no way back.
#[derive(Debug)]
pub struct Confined {
    client: Client,
    run: Label,
}

impl Confined {
    /// Sets `no_new_privs`, which the daemon requires of every thread. Call it before starting any.
    pub fn prepare() {
        // If this fails, the daemon's refusal says what is missing.
        _ = rustix::thread::set_no_new_privs(true);
    }

    /// Has the daemon confine this process. Allowed changes are reported too if `changes` is set.
    ///
    /// # Errors
    /// If there is no daemon, or it cannot or will not.
    pub fn enter(
        terms: &Terms,
        layout: &Layout,
        context: &Context,
        changes: bool,
    ) -> Result<Self, ClientError> {
        Self::prepare();
        let socket = protocol::socket();
        let mut client = Client::connect(&socket)?;
        // For a nested run, and for `check`.
        let mut terms = terms.clone();
        if let Some(place) = socket
            .canonicalize()
            .ok()
            .and_then(|real| layout.locate(real.as_os_str().as_encoded_bytes()))
        {
            terms.allow_connect(&place);
        }
        let request = Confine {
            workspace: layout.workspace().into(),
            terms,
            context: context.clone(),
            changes,
        };
        let before = CgroupName::of(std::process::id())?;
        let Registered { run, cgroup, .. } = client.ask(&Request::Confine(Box::new(request)))?;
        // Anything can listen at a path, and a relay would have been confined in our place.
        let now = CgroupName::of(std::process::id())?;
        let is_root = peer::uid(client.0.get_ref().as_fd()).is_ok_and(Uid::is_root);
        if !is_root || now == before || !cgroup.as_str().ends_with(now.as_str()) {
            return Err(ClientError::NotConfined(socket));
        }
        // The command must not trace its launcher, which writes the events file.
        _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        Ok(Self { client, run })
    }

    /// Adds the launcher's own events to the daemon's log.
    ///
    /// # Errors
    /// If the daemon has gone.
    pub fn log(&mut self, events: Vec<Event>) -> Result<(), ClientError> {
        self.client.ask::<IgnoredAny>(&Request::Report(Reported { events })).map(drop)
    }

    /// Runs the command, gives its events to `report`, finishes that, and returns its status.
    ///
    /// # Errors
    /// If the command cannot be started or waited for.
    pub fn supervise(self, launch: &Launch, mut report: Report) -> Result<ExitStatus, LaunchError> {
        let Self { mut client, run } = self;
        let mut sender = client
            .set_patience(None)
            .and_then(|()| client.try_clone())
            .map_err(LaunchError::Start)?;
        let running = launch.spawn()?;
        let (status, heard) = std::thread::scope(|scope| {
            let listener = scope.spawn(|| client.receive::<IgnoredAny>(|event| report.add(&event)));
            let status = running.wait();
            // If this fails, the listener has failed too.
            _ = sender.send(&Request::Flush);
            (status, listener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        report.finish();
        if let Err(error) = heard {
            let cause = describe(&error);
            eprintln!(
                "fs-agent: {cause}; the policy held, and `fs-agent events --run {run}` has any later refusals"
            );
        }
        status
    }
}
