//! Narrows a live run and its descendants, all at once.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::blobs::Blob;
use super::caller::Role;
use super::run::{Kind, Member, Run, RunId};
use super::service::{Service, State};
use super::view;
use crate::backend::bpf::{Quota, Serial, Site};
use crate::confinement::{Confinement, Terms};
use crate::events::kind;
use crate::layout::{Layout, Place};
use crate::policy::Policy;
use crate::protocol::{Code, Failure, Tighten, Tightened};

const STILL_OPEN: &str =
    "descriptors that are open already keep their access; revoke the run to end them";

/// A scope's new rules, and what the kernel needs to store them.
struct Change {
    serial: Serial,
    confinement: Arc<Confinement>,
    view: Mounts,
    /// The names of its anchors.
    names: Vec<Place>,
    is_container: bool,
}

/// The mounts that a member has now.
struct Mounts {
    root: OwnedFd,
    layout: Layout,
    is_host: bool,
}

impl Service {
    pub fn tighten(&self, role: &Role, request: &Tighten) -> Result<Tightened, Failure> {
        let layers = &request.policy;
        // Compiling can take a second, so it is done on a copy while others have the lock.
        let (mut state, family, mut changes) = loop {
            let before = affected(&self.state(), role, request)?;
            if let Some(reason) = &self.no_bpf {
                return Err(Code::Unsupported.saying(format!(
                    "a live run can be tightened only with BPF-LSM, and {reason}; revoke it instead"
                )));
            }
            let (mut family, mut changes) = (before.clone(), Vec::new());
            for (id, run) in &mut family {
                run.require_policy(id)?;
                changes.extend(self.narrow(run, layers)?);
            }
            // What happened under the old rules is explained by them.
            let state = self.flushed(None);
            if affected(&state, role, request)? == before {
                break (state, family, changes);
            }
        };
        // Stored first: the kernel cannot take a narrowing back.
        let stored = |(id, _): &(RunId, Run)| (id.clone(), state.registry.runs().get(id).cloned());
        let before: Vec<_> = family.iter().map(stored).collect();
        state.registry.commit(
            family
                .iter()
                .map(|(id, run)| (id.clone(), Some(Run { is_narrowing: true, ..run.clone() })))
                .collect(),
        )?;
        let quota = if *role == Role::Controller { Quota::Full } else { Quota::Half };
        if let Some(kernel) = &mut state.kernel {
            let sites = changes.iter_mut().map(
                |Change { serial, confinement, view, names, is_container }| {
                    let (layout, root, sparse) = (&view.layout, view.root.as_fd(), view.is_host);
                    (
                        *serial,
                        Site {
                            confinement,
                            layout,
                            root,
                            sparse,
                            expected: None,
                            is_container: *is_container,
                        },
                        names,
                    )
                },
            );
            if let Err(error) = kernel.scopes.narrow(sites, quota) {
                state.registry.exchange(before);
                state.registry.save();
                return Err(error.into());
            }
        }
        let mut changes = changes.into_iter();
        let mut answer = Tightened { policy_version: String::new(), note: STILL_OPEN.into() };
        for (member, mut run) in family {
            let scoped = run.members.iter_mut().filter(|member| member.serial.is_some());
            scoped.zip(&mut changes).for_each(|(member, change)| member.set_places(change.names));
            if member.name == request.run {
                answer.policy_version.clone_from(&run.version);
            }
            self.pipeline.submit(vec![
                run.event(kind::RUN_TIGHTENED).with("added", serde_json::to_value(layers).ok()),
            ]);
            state.registry.put(member, Run { is_narrowing: false, ..run });
        }
        state.registry.save();
        Ok(answer)
    }

    /// Gives the kernel the tightenings that were stored just before a crash.
    pub fn finish_tightening(&self) {
        let is_open = |(_, run): &(&RunId, &Run)| run.is_narrowing && !run.is_lost;
        let ids: Vec<_> =
            self.state().registry.runs().iter().filter(is_open).map(|(id, _)| id.clone()).collect();
        for RunId { name, project } in ids.into_iter().filter(|_| self.no_bpf.is_none()) {
            let request = Tighten { run: name, project, policy: Policy::default() };
            if let Err(failure) = self.tighten(&Role::Controller, &request) {
                tracing::error!("cannot finish tightening {}; revoke it: {failure}", request.run);
            }
        }
    }

    /// Adds `layers` to the record of a run, and returns what the kernel must be told.
    fn narrow(&self, run: &mut Run, layers: &Policy) -> Result<Vec<Change>, Failure> {
        run.narrow(layers.clone())?;
        let mut changes = Vec::new();
        for member in &mut run.members {
            let view = self.mounts_of(member)?;
            let Mounts { root, layout, .. } = &view;
            let added = Terms::for_container(layers.clone(), layout, root.as_fd())
                .map_err(|error| Code::Invalid.because(error))?;
            let (confinement, terms) =
                self.compiler.compile(member.terms.parse::<Terms>()?.narrowed(added), layout)?;
            if member.kind == Kind::Own {
                run.version = confinement.version().to_string();
            }
            member.terms = terms;
            let (names, is_container) =
                (member.places(), matches!(member.kind, Kind::Container { .. }));
            changes.extend(member.serial.map(|serial| Change {
                serial,
                confinement,
                view,
                names,
                is_container,
            }));
        }
        Ok(changes)
    }

    fn mounts_of(&self, member: &mut Member) -> Result<Mounts, Failure> {
        let is_host = member.viewer == view::HOST;
        let (host, table) = view::mounted(view::HOST)?;
        // The new rules must also hold in what the host has mounted since the registration.
        if is_host {
            member.mount_table = Blob::new(&table);
        }
        let inside = (!is_host).then(|| self.cgroups.any_process(&member.cgroup)).flatten();
        let root = inside.and_then(|pid| view::open_root(pid).ok()).unwrap_or(host);
        Ok(Mounts { root, layout: member.layout()?, is_host })
    }
}

/// The runs that tightening `name` changes. One that began inside another is narrowed by that
/// one's scope.
fn affected(state: &State, role: &Role, request: &Tighten) -> Result<Vec<(RunId, Run)>, Failure> {
    let id = role.controls(state, &request.run, request.project.as_ref())?;
    let mut family = state.registry.family(&id);
    family.retain(|(other, run)| *other == id || run.owner.is_none());
    Ok(family)
}
