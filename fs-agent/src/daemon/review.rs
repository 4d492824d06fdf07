//! Governs a member afresh: when its mounts have changed, and when the kernel has forgotten it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::copies::Occasion;
use super::run::{Member, RunId};
use super::service::{Service, State};
use super::view::{HOST, View};
use crate::backend::bpf::Quota;
use crate::cgroup::CgroupName;
use crate::events::Context;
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
            let (compiled, _) = self.apply_with_copies(&before.1, view, Occasion::Review)?;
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
    pub fn recover(&self, scratch: &Path) -> Result<(), Failure> {
        let mut state = self.state();
        let (epoch, runs) = (Arc::clone(state.registry.epoch()), state.registry.runs().clone());
        let mut ungoverned = Vec::new();
        for (name, mut run) in runs {
            let is_same_epoch = run.epoch.replace(Arc::clone(&epoch)).as_ref() == Some(&epoch);
            let known = ungoverned.len();
            for member in &mut run.members {
                let live = state.kernel.as_ref().map(|kernel| {
                    let serial = member.serial.filter(|&it| kernel.scopes.cgroup(it).is_some());
                    serial.map(|serial| (&kernel.scopes, serial))
                });
                if !is_same_epoch || matches!(live, Some(None)) {
                    (member.serial, member.id) = (None, None);
                    let (cgroup, kind) = (member.cgroup.clone(), member.kind.clone());
                    ungoverned.push((name.clone(), cgroup, kind, run.is_lost));
                } else if let Some(Some((scopes, serial))) = live
                    && run.standing == Standing::Revoked
                {
                    scopes.set_closed(serial, true);
                }
            }
            if !is_same_epoch || ungoverned.len() > known {
                state.registry.put(name, run);
            }
        }
        drop(state);
        for (name, cgroup, kind, is_lost) in ungoverned {
            let Some(workspace) = kind.lasting_workspace() else {
                let is_over = |member: &Member| member.cgroup == cgroup;
                self.drop_members(&mut self.state(), &name, is_over);
                continue;
            };
            if is_lost {
                self.close(&mut self.state(), &name, &cgroup, &scratch.into())?;
                continue;
            }
            let seen = View::of(HOST, workspace, None).and_then(|view| view.expecting(&kind));
            if let Err(failure) = seen.and_then(|view| self.review(&cgroup, None, HOST, &view)) {
                tracing::warn!(
                    "everything is refused in {cgroup} until it is registered again: {failure}"
                );
                self.close(&mut self.state(), &name, &cgroup, &scratch.into())?;
            }
        }
        self.finish_tightening();
        let mut state = self.state();
        self.adopt_scopes(&mut state, &mut HashSet::new());
        state.registry.save();
        Ok(())
    }

    /// Refuses everything to a cgroup whose workspace or policy cannot be found. `stand_in` is its
    /// workspace meanwhile.
    fn close(
        &self,
        state: &mut State,
        name: &RunId,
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
