//! Narrows a live run and its descendants, all at once.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::blobs::Blob;
use super::caller::Role;
use super::run::{Kind, Member, Run};
use super::service::{Service, State};
use super::view;
use crate::backend::bpf::{Quota, Serial};
use crate::confinement::{Confinement, Terms};
use crate::events::{Label, kind};
use crate::layout::Place;
use crate::policy::Policy;
use crate::protocol::{Code, Failure, Standing, Tightened};

const STILL_OPEN: &str =
    "descriptors that are open already keep their access; revoke the run to end them";

/// A scope's new rules, and the names of its anchors.
type Change = (Serial, Arc<Confinement>, Vec<Place>);

impl Service {
    pub fn tighten(
        &self,
        role: &Role,
        name: &Label,
        layers: &Policy,
    ) -> Result<Tightened, Failure> {
        // Compiling can take a second, so it is done on a copy while others have the lock.
        let (mut state, family, changes) = loop {
            let before = affected(&self.state(), role, name)?;
            if let Some(reason) = &self.no_bpf {
                return Err(Code::Unsupported.saying(format!(
                    "a live run can be tightened only with BPF-LSM, and {reason}; revoke it instead"
                )));
            }
            let (mut family, mut changes) = (before.clone(), Vec::new());
            for (_, run) in &mut family {
                changes.extend(self.narrow(run, layers)?);
            }
            let state = self.state();
            if affected(&state, role, name)? == before {
                break (state, family, changes);
            }
        };
        // What happened under the old rules is explained by them.
        self.flush(&mut state, None);
        let quota = if *role == Role::Controller { Quota::Full } else { Quota::Half };
        if let Some(kernel) = &mut state.kernel {
            kernel.scopes.narrow(
                changes.iter().map(|(serial, rules, places)| (*serial, &**rules, &places[..])),
                quota,
            )?;
        }
        let mut answer = Tightened { policy_version: String::new(), note: STILL_OPEN.into() };
        for (member, run) in family {
            if member == *name {
                answer.policy_version.clone_from(&run.version);
            }
            self.pipeline.submit(vec![
                run.event(kind::RUN_TIGHTENED).with("added", serde_json::to_value(layers).ok()),
            ]);
            state.registry.put(member, run);
        }
        state.registry.save();
        Ok(answer)
    }

    /// Adds `layers` to the record of a run, and returns what the kernel must be told.
    fn narrow(&self, run: &mut Run, layers: &Policy) -> Result<Vec<Change>, Failure> {
        let mut policy: Policy = run.policy.parse()?;
        policy.narrow(layers.clone());
        (run.policy, run.version) = (Blob::json(&policy.sourced())?, policy.version().to_string());
        if run.standing == Standing::Active {
            run.standing = Standing::Tightened;
        }
        let mut changes = Vec::new();
        for member in &mut run.members {
            let (layout, root) = (member.layout()?, self.root_of(member)?);
            let added = Terms::for_container(layers.clone(), &layout, root.as_fd())
                .map_err(|error| Code::Invalid.because(error))?;
            let (confinement, terms) =
                self.compiler.compile(member.terms.parse::<Terms>()?.narrowed(added), &layout)?;
            if member.kind == Kind::Own {
                run.version = confinement.version().to_string();
            }
            member.terms = terms;
            changes.extend(member.serial.map(|serial| (serial, confinement, member.places())));
        }
        Ok(changes)
    }

    /// The `/` in which the links of a member's workspace lead somewhere.
    fn root_of(&self, member: &Member) -> Result<OwnedFd, Failure> {
        let inside =
            || self.cgroups.any_process(&member.cgroup).filter(|_| member.viewer != view::HOST);
        let root = inside()
            .and_then(|pid| view::open_root(pid).ok())
            .map_or_else(|| view::open_root(view::HOST), Ok);
        root.map_err(|error| Code::Internal.because(error))
    }
}

/// The runs that tightening `name` changes. One that began inside another is narrowed by that
/// one's scope.
fn affected(state: &State, role: &Role, name: &Label) -> Result<Vec<(Label, Run)>, Failure> {
    role.controls(state, name)?;
    let family = state.registry.family(name);
    let family = family.filter(|(other, run)| *other == name || run.owner.is_none());
    Ok(family.map(|(name, run)| (name.clone(), run.clone())).collect())
}
