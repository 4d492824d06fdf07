//! Governs a member afresh: when its mounts have changed, and when the kernel has forgotten it.

use std::path::Path;

use super::run::Member;
use super::service::{Service, State};
use super::view::{HOST, View};
use crate::backend::bpf::Quota;
use crate::cgroup::CgroupName;
use crate::events::{Context, Label};
use crate::policy::Policy;
use crate::protocol::{Bytes, Failure, Standing};

impl Service {
    /// Governs the member that has `cgroup` by what `view` shows.
    pub fn review(
        &self,
        cgroup: &CgroupName,
        id: Option<u64>,
        viewer: u32,
        view: &View,
    ) -> Result<(), Failure> {
        let holding = |state: &State| {
            let (name, known) = state.registry.holder(cgroup)?;
            Some((name.clone(), state.registry.runs()[name].clone(), known.kind.clone()))
        };
        // Compiling can take a second, so it is done on a copy while others have the lock.
        let (mut guard, (name, mut run, kind), (confinement, terms)) = loop {
            let Some(before) = holding(&self.state()) else { return Ok(()) };
            let compiled = self.apply(before.1.policy.parse()?, &before.1.context, view)?;
            let state = self.flushed(None);
            if holding(&state).as_ref() == Some(&before) {
                break (state, before, compiled);
            }
        };
        let state = &mut *guard;
        // What is running has the folders that it started with, whatever the host has now.
        let is_governed = run.members.iter().any(|it| it.cgroup == *cgroup && it.serial.is_some());
        if viewer == HOST && is_governed && self.cgroups.any_process(cgroup).is_some() {
            return Ok(());
        }
        let mut member = Member::new(cgroup.clone(), kind, id, viewer, view, terms);
        self.govern(state, &mut member, &confinement, view, &[], Quota::Full)?;
        if let (Some(kernel), Some(serial)) = (&state.kernel, member.serial) {
            kernel.scopes.set_closed(serial, run.standing == Standing::Revoked);
        }
        run.members.retain(|known| known.cgroup != *cgroup);
        run.members.push(member);
        state.registry.put(name, run);
        Ok(())
    }

    /// Brings the stored runs in line with the kernel at start. After a reboot, containers and the
    /// parents for them are governed again before Docker can start any.
    pub fn recover(&self, is_same_epoch: bool, scratch: &Path) -> Result<(), Failure> {
        let mut state = self.state();
        let mut runs: Vec<_> =
            state.registry.runs().iter().map(|(name, run)| (name.clone(), run.clone())).collect();
        let mut ungoverned = Vec::new();
        for (name, run) in &mut runs {
            for member in &mut run.members {
                let is_live = |serial| {
                    state
                        .kernel
                        .as_ref()
                        .is_some_and(|kernel| kernel.scopes.cgroup(serial).is_some())
                };
                if !is_same_epoch || member.serial.is_some_and(|serial| !is_live(serial)) {
                    (member.serial, member.id) = (None, None);
                    ungoverned.push((name.clone(), member.cgroup.clone(), member.kind.clone()));
                }
            }
        }
        for (name, run) in runs {
            state.registry.put(name, run);
        }
        drop(state);
        for (name, cgroup, kind) in ungoverned {
            let Some(workspace) = kind.lasting_workspace() else {
                let is_over = |member: &Member| member.cgroup == cgroup;
                self.drop_members(&mut self.state(), &name, "exited", is_over);
                continue;
            };
            let seen = View::of(HOST, workspace, None).and_then(|view| view.expecting(&kind));
            if let Err(failure) = seen.and_then(|view| self.review(&cgroup, None, HOST, &view)) {
                tracing::warn!(
                    "everything is refused in {cgroup} until it is registered again: {failure}"
                );
                self.close(&mut self.state(), &name, &cgroup, &scratch.into())?;
            }
        }
        self.state().registry.save();
        Ok(())
    }

    /// Governs a cgroup whose workspace cannot be found, with `stand_in` for it.
    fn close(
        &self,
        state: &mut State,
        name: &Label,
        cgroup: &CgroupName,
        stand_in: &Bytes,
    ) -> Result<(), Failure> {
        let view = View::of(std::process::id(), stand_in, None)?;
        let (confinement, _) = self.apply(Policy::default(), &Context::default(), &view)?;
        let Some(mut run) = state.registry.take(name) else { return Ok(()) };
        for member in run.members.iter_mut().filter(|member| member.cgroup == *cgroup) {
            self.govern(state, member, &confinement, &view, &[], Quota::Full)?;
            if let (Some(kernel), Some(serial)) = (&state.kernel, member.serial) {
                kernel.scopes.set_closed(serial, true);
            }
        }
        state.registry.put(name.clone(), run);
        Ok(())
    }
}
