//! Puts the calling process under a policy, in a new cgroup inside the one that it is in.
//!
//! There it keeps its resource limits, and any run around it still applies.

use std::sync::Arc;

use super::caller::Role;
use super::outbox::Outbox;
use super::plan::new_run;
use super::run::{Kind, Member, RunId};
use super::service::{Service, Session};
use super::view::{self, View};
use crate::backend::bpf::Quota;
use crate::events::Label;
use crate::protocol::{Code, Confine, Failure, Registered, local_prefix};

impl Service {
    pub fn confine(&self, session: &mut Session, request: Confine) -> Result<Registered, Failure> {
        let (caller, is_controller) = (&session.caller, session.role == Role::Controller);
        if !is_controller {
            caller.require_no_new_privs()?;
        }
        if let Some(reason) = &self.no_bpf {
            return Err(
                Code::Unsupported.saying(format!("the daemon cannot use BPF-LSM: {reason}"))
            );
        }
        let Confine { workspace, terms, mut context, changes } = request;
        if session.outbox.is_some() {
            return Err(Code::Conflict.saying("this connection has confined its process already"));
        }
        if !is_controller
            && (context.actor.is_some()
                || context.execution_identity.is_some()
                || context.project.is_some()
                || context.parent_event.as_ref().is_some_and(|event| {
                    !event.as_str().starts_with(&local_prefix(Some(caller.uid())))
                }))
        {
            return Err(Code::Forbidden
                .saying("only a controller may name an actor, a project or a parent event"));
        }
        // In a user namespace the caller does not know the id that the host has for it.
        let asked = context
            .run
            .take()
            .filter(|name| name.as_str().starts_with(&local_prefix(Some(caller.uid()))));
        let name = asked.unwrap_or_else(|| crate::protocol::local_run(caller.uid()));
        context.run = Some(name.clone());

        let view = View::of(caller.pid, &workspace, Some(&caller.credentials))?;
        let policy = terms.policy().clone();
        let (confinement, terms) = self.compiler.compile(terms, &view.layout)?;
        let streams = view::streams(caller.pid);
        let home = caller.cgroup()?;
        let cgroup = home.child(&format!("fs-agent-{}", &Label::random().as_str()[..16]));

        let mut state = self.state();
        let runs = state.registry.runs();
        if runs.contains_key(&state.registry.resolve(&name, None)?) {
            return Err(Code::Conflict.saying(format!("there is a run {name} already")));
        }
        let is_own = |run: &&super::run::Run| run.owner == Some(caller.uid());
        if !is_controller && runs.values().filter(is_own).count() >= self.config.runs_per_user {
            return Err(Code::Limit
                .saying(format!("a user may have {} runs at a time", self.config.runs_per_user)));
        }
        let parent = state.registry.around(&home).and_then(|parent| runs.get_key_value(parent));
        let mut run = new_run(context, &policy, parent)?;
        run.context.actor = run.context.actor.or_else(|| caller.actor());
        run.owner = Some(caller.uid());
        let name = RunId { name, project: run.context.project.clone() };
        // The kernel asks the runs around this one separately, and its events name its own rules.
        run.version = confinement.version().to_string();

        self.cgroups.create(&cgroup)?;
        let quota = if is_controller { Quota::Full } else { Quota::Half };
        let mut member = Member::new(
            cgroup.clone(),
            Kind::Own,
            self.cgroups.id(&cgroup)?,
            caller.pid,
            &view,
            terms,
        );
        self.govern(&mut state, &mut member, &confinement, &view, &streams, quota)
            .inspect_err(|_| self.cgroups.remove_if_empty(&cgroup))?;
        let outbox = Arc::new(Outbox::new(run.context.clone(), changes));
        state.feed.outboxes.extend(member.serial.map(|serial| (serial, Arc::downgrade(&outbox))));
        let answer = self.admit(&mut state, &name, run, member, None)?;
        // Moving a process can take milliseconds. The sweep spares a cgroup that has an outbox.
        drop(state);
        caller.is_alive()?;
        self.cgroups.enter(&cgroup, caller.pid)?;
        // If it ended just before, its number may have gone to a process that was never checked.
        caller.is_alive().inspect_err(|_| _ = self.cgroups.kill(&cgroup))?;
        (session.role, session.outbox) = (Role::Inside(Some(name)), Some(outbox));
        Ok(answer)
    }
}
