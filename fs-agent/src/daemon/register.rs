//! Puts somebody else's cgroup under a run's policy.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::blobs::Blob;
use super::caller::Role;
use super::copies::Occasion;
use super::plan::plan;
use super::run::{Kind, Member, Run, RunId};
use super::service::{Service, Session, State};
use super::view::View;
use crate::backend::bpf::{Quota, Stream};
use crate::cgroup::CgroupName;
use crate::confinement::{Confinement, Terms};
use crate::events::{Context, Event, Label, kind};
use crate::policy::Policy;
use crate::protocol::{Bytes, Code, Failure, Register, Registered, Standing, local_prefix};

impl Service {
    pub fn register(&self, session: &Session, request: &Register) -> Result<Registered, Failure> {
        if session.role != Role::Controller {
            return Err(Code::Forbidden.saying("only root and the configured controllers may register a run, and not from inside one"));
        }
        let name = request
            .context
            .run
            .as_ref()
            .ok_or_else(|| Code::Invalid.saying("the context must name the run"))?;
        if name.as_str().starts_with(&local_prefix(None)) {
            return Err(Code::Invalid.saying(format!(
                "names that begin with {:?} are for `fs-agent run`",
                local_prefix(None)
            )));
        }
        let snapshot = request.policy.version().to_string();
        if let Some(claimed) =
            request.policy_version.as_ref().filter(|claimed| **claimed != snapshot)
        {
            return Err(Code::Invalid
                .saying(format!("the policy's version is {snapshot}, not {claimed:?}")));
        }
        let workspace = request.workspace.clone().unwrap_or_else(|| Bytes("/workspace".into()));
        loop {
            let (_, planned) = plan(&self.state().registry, name, request)?;
            let found = self.find(&request.target, &workspace, &planned.context)?;
            for (pid, whose) in
                [(std::process::id(), "the daemon"), (session.caller.pid, "the caller")]
            {
                if found.cgroup.contains(&CgroupName::of(pid)?) {
                    return Err(
                        Code::Invalid.saying(format!("{whose} is in the cgroup {}", found.cgroup))
                    );
                }
            }
            let occasion = Occasion::Registration { accepts: request.allow_git_history };
            let ((confinement, terms), accepted) =
                self.apply_with_copies(&planned, &found.view, occasion)?;

            let mut state = self.state();
            let (name, run) = &plan(&state.registry, name, request)?;
            // The run, or its parent, was tightened while the lock was not held.
            if run.policy.key() != planned.policy.key() {
                continue;
            }
            let id = self.cgroups.id(&found.cgroup)?;
            let mut member =
                Member::new(found.cgroup, found.kind, id, found.viewer, &found.view, terms);
            if let Some(known) = self.already(&state, name, run, &member)? {
                let (answer, cgroup) =
                    (self.registered(&state, name, run, known), known.cgroup.clone());
                // A parent's folder may have been replaced.
                if matches!(known.kind, Kind::Parent { .. }) {
                    if known.inode != member.inode && self.cgroups.any_process(&cgroup).is_some() {
                        return Err(Code::Conflict.saying(format!(
                            "the workspace has been replaced; stop the containers in {cgroup} first"
                        )));
                    }
                    drop(state);
                    self.review(&cgroup, None, found.viewer, &found.view)?;
                    self.state().registry.save();
                }
                return answer;
            }
            let scopes = state.kernel.as_ref().map(|kernel| &kernel.scopes);
            let had_scope = scopes.and_then(|it| it.find(self.binding(&member.cgroup, false)));
            self.govern(&mut state, &mut member, &confinement, &found.view, &[], Quota::Full)?;
            if matches!(member.kind, Kind::Parent { .. }) {
                // Only a convenience: the kernel governs it whoever makes it.
                _ = self.cgroups.create(&member.cgroup);
            }
            let admitted = self.admit(&mut state, name, run.clone(), member.clone(), accepted);
            if admitted.is_err() && had_scope.is_none() {
                self.ungovern(&mut state, &member);
            }
            return admitted;
        }
    }

    /// Compiles `policy` for a cgroup that is left to its own mounts outside the workspace.
    pub fn apply(
        &self,
        policy: Policy,
        context: &Context,
        view: &View,
    ) -> Result<(Arc<Confinement>, Blob), Failure> {
        let (layout, root) = (&view.layout, view.root.as_fd());
        let task = context.task.as_ref().map(Label::as_str);
        let terms = Terms::for_container(policy, layout, root)
            .and_then(|terms| terms.for_task(task, layout, root));
        let mut terms = terms.map_err(|error| Code::Invalid.because(error))?;
        self.close_sockets(&mut terms, view, context)?;
        crate::git::close_passwords(&mut terms, layout, root);
        self.compiler.compile(terms, &view.layout)
    }

    /// The member that makes registering `member` a repeat, if there is one.
    fn already<'a>(
        &self,
        state: &'a State,
        name: &RunId,
        run: &'a Run,
        member: &Member,
    ) -> Result<Option<&'a Member>, Failure> {
        let conflict =
            |why: String| Err(Code::Conflict.saying(format!("the cgroup {} {why}", member.cgroup)));
        if let Kind::Parent { workspace, .. } = &member.kind {
            let same = |other: &&Member| matches!(&other.kind, Kind::Parent { workspace: own, .. } if own == workspace);
            return Ok(run.members.iter().find(same));
        }
        match state.registry.holder(&member.cgroup) {
            // The cgroup was removed and made again since the last sweep.
            Some((_, known)) if known.kind == Kind::Cgroup && known.id != member.id => Ok(None),
            Some((holder, _)) if state.registry.runs()[holder].is_adopted() => Ok(None),
            Some((holder, _)) if holder != name => conflict(format!("belongs to the run {holder}")),
            Some((_, known))
                if known.kind != member.kind
                    || known.kind == Kind::Cgroup && known.workspace != member.workspace =>
            {
                conflict("is registered with another workspace".into())
            }
            Some((_, known)) if known.id != member.id && self.no_bpf.is_none() => Ok(None),
            known => Ok(known.map(|(_, known)| known)),
        }
    }

    /// Makes the kernel enforce for `member`, if it can enforce at all.
    pub fn govern(
        &self,
        state: &mut State,
        member: &mut Member,
        confinement: &Confinement,
        view: &View,
        streams: &[Stream],
        quota: Quota,
    ) -> Result<(), Failure> {
        let Some(scopes) = state.kernel.as_mut().map(|kernel| &mut kernel.scopes) else {
            return Ok(());
        };
        let binding = self.binding(&member.cgroup, member.kind.lasting_workspace().is_some());
        // It has a scope if it is a restarted container's, or if a crash cut a registration short.
        let serial = scopes.find(binding);
        let known = serial.and_then(|serial| state.registry.by_serial(serial));
        let mut places = known.map(|(_, known)| known.places()).unwrap_or_default();
        member.serial = Some(match serial {
            Some(serial) => {
                scopes.replace(serial, view.site(confinement), &mut places)?;
                scopes.set_closed(
                    serial,
                    known.is_some_and(|(run, _)| run.standing == Standing::Revoked),
                );
                serial
            }
            None => scopes.add(binding, view.site(confinement), streams, quota, &mut places)?,
        });
        member.set_places(places);
        Ok(())
    }

    /// Records a member that is now governed, in place of any earlier one of the same cgroup.
    pub fn admit(
        &self,
        state: &mut State,
        name: &RunId,
        mut run: Run,
        member: Member,
        accepted: Option<Event>,
    ) -> Result<Registered, Failure> {
        let answer = self.registered(state, name, &run, &member)?;
        let earlier = state
            .registry
            .holder(&member.cgroup)
            .map(|(holder, known)| (holder.clone(), known.serial));
        let mut changes = Vec::new();
        match earlier {
            Some((holder, serial)) if serial != member.serial || serial.is_none() => {
                self.drop_members(state, &holder, |known| known.cgroup == member.cgroup);
            }
            // It was adopted for this scope alone.
            Some((holder, _)) if holder != *name => changes.push((holder, None)),
            _ => {}
        }
        let event = run
            .event(kind::RUN_REGISTERED)
            .with("backend", serde_json::to_value(self.backend()).ok())
            .with("cgroup", member.cgroup.as_str())
            .with_name("workspace", &member.workspace.0)
            .with("parent_run", run.ancestors.last().map(Label::as_str));
        run.context.parent_event.get_or_insert_with(|| event.id().clone());
        run.members.retain(|known| known.cgroup != member.cgroup);
        run.members.push(member);
        let is_launchers = run.owner.is_some();
        changes.push((name.clone(), Some(run)));
        if is_launchers {
            // It ends with its processes, and until then the kernel keeps its rules.
            state.registry.exchange(changes);
            state.registry.save();
        } else {
            state.registry.commit(changes)?;
        }
        self.pipeline.submit([event].into_iter().chain(accepted).collect::<Vec<_>>());
        Ok(answer)
    }

    fn registered(
        &self,
        state: &State,
        name: &RunId,
        run: &Run,
        member: &Member,
    ) -> Result<Registered, Failure> {
        let parent = run.ancestors.last().map(|it| RunId { name: it.clone(), ..name.clone() });
        let absent = parent.filter(|parent| !state.registry.runs().contains_key(parent));
        Ok(Registered {
            run: name.name.clone(),
            note: absent.map(|parent| {
                format!("the parent {parent} is not registered, so this is the run's whole policy")
            }),
            backend: self.backend(),
            policy_version: run.version.clone(),
            policy: run.policy.parse()?,
            cgroup: member.cgroup.clone(),
            cgroup_parent: if let Kind::Parent { flag, .. } = &member.kind {
                Some(flag.clone())
            } else {
                None
            },
        })
    }
}
