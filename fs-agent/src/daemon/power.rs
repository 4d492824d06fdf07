//! Keeps containers that are as strong as the host's root out of runs: no policy can hold one.

use std::os::fd::AsFd;

use fs_common::rules::{Operation, Reason};

use super::docker::{Container, container_of};
use super::run::RunId;
use super::service::Service;
use super::view::{self, View};
use crate::cgroup::CgroupName;
use crate::confinement::{self, Terms};
use crate::events::{Context, kind};
use crate::protocol::{Code, Failure};

impl Service {
    fn accepts_root(&self, context: &Context) -> bool {
        let accepted = &self.config.allow_docker_socket;
        context.project.as_ref().is_some_and(|project| accepted.contains(project))
    }

    /// Refuses a container of that kind, which has the process `pid`, unless its project may be one.
    pub fn vet(&self, container: &Container, pid: u32, context: &Context) -> Result<(), Failure> {
        let root = view::open_root(pid).map_err(|error| Code::NotFound.because(error))?;
        match container.root_power(self.docker(), root.as_fd()) {
            Some(power) if !self.accepts_root(context) => Err(Code::Unsafe.saying(format!(
                "the container {power}, so it is root on the host and no policy can hold it; \
                 an operator can accept that for a project with allow_docker_socket"
            ))),
            _ => Ok(()),
        }
    }

    /// Kills the container that has started in `cgroup` of the run `name`, if registering it would be
    /// refused. Says whether there is an answer yet.
    pub fn vet_arrival(&self, name: &RunId, cgroup: &CgroupName) -> bool {
        let Some((id, _)) = container_of(cgroup) else { return true };
        let Some(run) = self.state().registry.runs().get(name).cloned() else { return true };
        let Ok(found) = self.docker().container(&id) else { return false };
        let Some(container) = found else { return true };
        match container.pid().map(|pid| self.vet(&container, pid, &run.context)) {
            Some(Ok(())) => true,
            Some(Err(Failure { code: Code::Unsafe, message })) => {
                let is_killed = self.cgroups.kill(cgroup).is_ok();
                let event = run
                    .event(kind::DENIED)
                    .with("operation", Operation::Cgroup.word())
                    .with("result", "denied")
                    .with("reason", Reason::Escape.word())
                    .with("explanation", message)
                    .with("cgroup", cgroup.as_str())
                    .with("count", 1);
                self.pipeline.submit(vec![event]);
                is_killed
            }
            _ => false,
        }
    }

    /// Keeps a privileged container from starting. Where `view` is the host's, also closes the runtimes' sockets, wherever they come to be mounted.
    pub fn close_sockets(
        &self,
        terms: &mut Terms,
        view: &View,
        context: &Context,
    ) -> Result<(), Failure> {
        if self.accepts_root(context) {
            return Ok(());
        }
        terms.refuse_privileged();
        if !view.is_host {
            return Ok(());
        }
        for socket in self.docker().sockets() {
            let route =
                confinement::resolve(socket).map_err(|error| Code::Internal.because(error))?;
            if let Some(place) = view.layout.locate(&route.end) {
                terms.close(&place, "it can start any container");
            }
        }
        Ok(())
    }
}
