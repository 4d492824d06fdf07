//! What can be done to a run once it exists. Nothing here widens one that is still registered.

use std::sync::mpsc;
use std::time::Duration;

use super::caller::Role;
use super::run::{Kind, Member, Run, RunId};
use super::service::{Door, Service, Session, State};
use crate::events::{Batch, Context, Done, Event, Label, kind};
use crate::protocol::{Code, Failure, Named, RunSummary, Standing, local_prefix};

/// How long a report waits for the log's disk. Any longer, and the launcher would send it again.
const STORE_TIMEOUT: Duration = Duration::from_millis(500);

impl Role {
    /// Whether the run `name` is the caller's to see and to narrow.
    fn reaches(&self, name: &RunId, run: &Run) -> bool {
        match self {
            Self::Controller => true,
            Self::User(uid) => {
                run.owner == Some(*uid)
                    && run
                        .ancestors
                        .iter()
                        .all(|above| above.as_str().starts_with(&local_prefix(Some(*uid))))
            }
            Self::Inside(own) => own.as_ref() == Some(name),
        }
    }

    /// The run `name`, if the caller may narrow or end it. For a controller that may be a parent
    /// which is not registered itself.
    pub fn controls(
        &self,
        state: &State,
        name: &Label,
        project: Option<&Label>,
    ) -> Result<RunId, Failure> {
        if matches!(self, Self::Inside(_)) {
            return Err(Code::Forbidden
                .saying("a caller inside a run can only ask about it or start a narrower child"));
        }
        let meant = state.registry.runs().iter().filter(|(id, run)| {
            (id.name == *name || *self == Self::Controller && run.ancestors.contains(name))
                && self.reaches(id, run)
        });
        let projects: Vec<_> = meant.map(|(id, _)| id.project.as_ref()).collect();
        let id = RunId::choose(name, project, projects.iter().copied())?;
        if projects.contains(&id.project.as_ref()) { Ok(id) } else { Err(no_run(&id)) }
    }
}

fn no_run(id: &RunId) -> Failure {
    let project = id.project.as_ref().map(|project| format!(" in the project {project}"));
    Code::NotFound.saying(format!("there is no run {id}{}", project.unwrap_or_default()))
}

impl Service {
    pub fn runs(&self, role: &Role) -> Vec<RunSummary> {
        let state = self.state();
        let visible = state.registry.runs().iter().filter(|(name, run)| role.reaches(name, run));
        let summaries = visible.map(|(_, run)| RunSummary {
            context: run.context.clone(),
            parent: run.ancestors.last().cloned(),
            state: if run.is_lost && run.standing != Standing::Revoked {
                Standing::Lost
            } else {
                run.standing
            },
            backend: self.backend(),
            policy_version: run.version.clone(),
            since: run.since,
            cgroups: run.members.iter().map(|member| member.cgroup.clone()).collect(),
        });
        summaries.collect()
    }

    /// It takes effect before anything is written, so it does whatever the disk is like.
    pub fn revoke(&self, role: &Role, named: &Named) -> Result<(), Failure> {
        let mut state = self.state();
        let family =
            state.registry.family(&role.controls(&state, &named.run, named.project.as_ref())?);
        let ids: Vec<_> = family.iter().map(|(id, _)| id.clone()).collect();
        let mut cgroups = Vec::new();
        for (name, mut run) in family {
            for member in &run.members {
                if let (Some(kernel), Some(serial)) = (&state.kernel, member.serial) {
                    kernel.scopes.set_closed(serial, true);
                }
                cgroups.push(member.cgroup.clone());
            }
            if std::mem::replace(&mut run.standing, Standing::Revoked) != Standing::Revoked {
                self.pipeline.submit(vec![run.event(kind::RUN_ENDED).with("cause", "revoked")]);
            }
            state.registry.put(name, run);
        }
        // All are tried before a failure is reported.
        let killed: Vec<_> = cgroups.iter().map(|cgroup| self.cgroups.kill(cgroup)).collect();
        state.registry.store_revocation(&ids)?;
        Ok(killed.into_iter().collect::<Result<(), _>>()?)
    }

    pub fn release(&self, role: &Role, named: &Named) -> Result<(), Failure> {
        if *role != Role::Controller {
            return Err(
                Code::Forbidden.saying("only a controller outside every run may release one")
            );
        }
        self.settle();
        let mut state = self.state();
        let id = state.registry.resolve(&named.run, named.project.as_ref())?;
        let run = state.registry.runs().get(&id).cloned().ok_or_else(|| no_run(&id))?;
        state.registry.commit(vec![(id, None)])?;
        for member in &run.members {
            self.ungovern(&mut state, member);
        }
        self.announce_end(&run, "released");
        Ok(())
    }

    /// Takes the policy off a member's cgroup.
    pub fn ungovern(&self, state: &mut State, member: &Member) {
        if matches!(member.kind, Kind::Own | Kind::Parent { .. }) {
            self.cgroups.remove_if_empty(&member.cgroup);
        }
        if let (Some(kernel), Some(serial)) = (&mut state.kernel, member.serial) {
            kernel.scopes.remove(serial);
            state.feed.forget(kernel, serial);
        }
    }

    /// Stops governing some of a run's cgroups, and ends the run with its last one.
    pub fn drop_members(&self, state: &mut State, name: &RunId, is_over: impl Fn(&Member) -> bool) {
        let Some(mut run) = state.registry.take(name) else { return };
        for member in run.members.extract_if(.., |member| is_over(member)) {
            self.ungovern(state, &member);
        }
        // Registering it afresh must not undo a tightening or a revocation, so such a run stays.
        if run.members.is_empty() && (run.standing == Standing::Active || run.owner.is_some()) {
            self.announce_end(&run, "exited");
        } else {
            state.registry.put(name.clone(), run);
        }
    }

    fn announce_end(&self, run: &Run, cause: &str) {
        if run.standing != Standing::Revoked {
            self.pipeline.submit(vec![run.event(kind::RUN_ENDED).with("cause", cause)]);
        }
    }

    /// Logs a launcher's events as those of the run that it is in, or of its user.
    pub fn report(&self, session: &Session, events: Vec<Event>) -> Result<(), Failure> {
        let allowed = [
            kind::DENIED,
            kind::CHANGED,
            kind::EVENTS_LOST,
            kind::GIT_HISTORY_ACCEPTED,
            kind::UNPROTECTED,
        ];
        // Under BPF-LSM it is the kernel that tells what a run did.
        let is_watched = session.door == Door::Main && session.outbox.is_some();
        let allowed = match &session.role {
            _ if is_watched => &[kind::GIT_HISTORY_ACCEPTED, kind::UNPROTECTED][..],
            Role::Inside(_) if session.door == Door::Main => &[],
            _ => &allowed,
        };
        let is_task_step = |event: &Event| {
            event.kind().starts_with(kind::WORKSPACE) && !matches!(session.role, Role::Inside(_))
        };
        if let Some(event) =
            events.iter().find(|it| !allowed.contains(&it.kind()) && !is_task_step(it))
        {
            return Err(Code::Forbidden
                .saying(format!("this caller cannot report {:?} events", event.kind())));
        }
        let registered = match &session.role {
            Role::Inside(Some(name)) => {
                self.state().registry.runs().get(name).map(|run| run.context.clone())
            }
            _ => None,
        };
        let prefix = local_prefix(Some(session.caller.uid()));
        let own =
            |label: Option<&Label>| label.filter(|it| it.as_str().starts_with(&prefix)).cloned();
        let attributed = events.into_iter().map(|event| {
            let context = registered.clone().unwrap_or_else(|| Context {
                actor: session.caller.actor(),
                run: own(event.scope().run.as_ref()),
                parent_event: own(event.scope().parent_event_id.as_ref()),
                task: event.scope().task.clone(),
                ..Context::default()
            });
            let event = event.with("reported_by", session.caller.uid());
            // Later events name these as their causes, and no other user's ids begin like them.
            match own(Some(event.id())).filter(|_| is_task_step(&event)) {
                Some(id) => event.attributed_to(&context).with_id(id),
                None => event.attributed_to(&context),
            }
        });
        // The launcher forgets what is confirmed, so a kill must not lose it after that.
        let (stored, is_stored) = mpsc::channel();
        let done: Done = Box::new(move |_| _ = stored.send(()));
        self.pipeline.submit(Batch { done: Some(done), ..attributed.collect::<Vec<_>>().into() });
        _ = is_stored.recv_timeout(STORE_TIMEOUT);
        Ok(())
    }
}
