//! Keeps the runs in step with the cgroups: reclaims what is gone, and follows restarts.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::run::{Kind, RunId};
use super::service::{Service, State};
use super::view::{self, HOST, View};
use super::volumes::{self, Mark};
use crate::backend::bpf::Retired;
use crate::cgroup::CgroupName;
use crate::protocol::Standing;
use crate::sys;

/// How often Docker is asked whether a stopped container still exists.
const STOPPED_PERIOD: Duration = Duration::from_secs(10);
/// So many members took about a megabyte.
const WORTH_TRIMMING: usize = 512;

#[derive(Default)]
pub struct Sweep {
    stopped: HashMap<CgroupName, Stopped>,
    /// The ids of the cgroups whose containers have been looked at.
    vetted: HashSet<u64>,
    /// See [`Service::adopt_scopes`].
    absent: HashSet<u64>,
    /// The members that have gone since memory was last given back to the system.
    reclaimed: usize,
}

/// The last look at a container that is not running.
struct Stopped {
    /// When Docker was asked.
    asked: Instant,
    /// Changes with its folders on the host, and with each attempt to start it.
    sign: (Vec<Option<Mark>>, [Option<u64>; 2]),
}

/// What the sweep needs of a member while it holds no lock.
struct Seen {
    run: RunId,
    cgroup: CgroupName,
    kind: Kind,
    id: Option<u64>,
    /// The cgroup that its scope last governed.
    latest: Option<u64>,
    /// Its launcher is still connected, and may not have entered it yet.
    has_launcher: bool,
    is_revoked: bool,
    is_lost: bool,
}

impl Sweep {
    /// Returns the processor time that it took to find out what had changed.
    pub fn run(&mut self, service: &Service) -> Duration {
        let start = thread_time();
        let mut over = members(&service.state());
        self.vet(service, &over);
        let mut stopped = std::mem::take(&mut self.stopped);
        over.retain(|seen| self.is_over(service, seen, stopped.remove(&seen.cgroup)));
        let (is_quiet, spent) = (over.is_empty(), thread_time().saturating_sub(start));
        if !is_quiet {
            service.settle();
        }
        let mut state = service.state();
        self.reclaimed += over.len();
        for seen in over {
            service.drop_members(&mut state, &seen.run, |member| {
                member.cgroup == seen.cgroup && member.id == seen.id
            });
        }
        service.adopt_scopes(&mut state, &mut self.absent);
        state.registry.collect();
        state.registry.save();
        let cooling = state.kernel.as_mut().map(|kernel| kernel.scopes.retire());
        drop(state);
        if let Some(cold) = cooling.and_then(Retired::wait)
            && let Some(kernel) = &mut service.state().kernel
        {
            kernel.scopes.free(cold);
        }
        if is_quiet && self.reclaimed >= WORTH_TRIMMING {
            self.reclaimed = 0;
            sys::memory::trim();
        }
        spent
    }

    /// Looks once at each container that has started under a parent, or has started again.
    fn vet(&mut self, service: &Service, members: &[Seen]) {
        let earlier = std::mem::take(&mut self.vetted);
        for seen in members {
            let cgroups = match seen.kind {
                Kind::Parent { .. } => service.cgroups.children(&seen.cgroup),
                Kind::Container { .. } => vec![seen.cgroup.clone()],
                Kind::Own | Kind::Cgroup => continue,
            };
            for cgroup in cgroups {
                if let Ok(Some(id)) = service.cgroups.id(&cgroup)
                    && (earlier.contains(&id) || service.vet_arrival(&seen.run, &cgroup))
                {
                    self.vetted.insert(id);
                }
            }
        }
    }

    fn is_over(&mut self, service: &Service, seen: &Seen, last: Option<Stopped>) -> bool {
        if seen.kind == Kind::Own && !seen.has_launcher {
            service.cgroups.remove_if_empty(&seen.cgroup);
        }
        let Ok(now) = service.cgroups.id(&seen.cgroup) else { return false };
        // Without BPF-LSM, nothing else stops a revoked run's container from being started again.
        if seen.is_revoked && (now == seen.id || seen.kind.lasting_workspace().is_some()) {
            _ = service.cgroups.kill(&seen.cgroup);
        }
        // Under a parent, the kernel still has the rules for each container that starts.
        let starts_unknown = match seen.kind {
            Kind::Container { .. } => now != seen.id,
            Kind::Parent { .. } => seen.latest.is_none(),
            Kind::Own | Kind::Cgroup => false,
        };
        if seen.is_lost && starts_unknown {
            service.refuse_everything(&seen.cgroup);
            _ = service.cgroups.kill(&seen.cgroup);
        }
        let Kind::Container { id, inside, outside, volumes } = &seen.kind else {
            return seen.kind.lasting_workspace().is_none() && now != seen.id;
        };
        if now.is_some() && now == seen.id {
            return false;
        }
        let sources = volumes.iter().map(|volume| &volume.source);
        let sign = (volumes::marks(sources.chain([outside])), [seen.latest, now]);
        let last = last.filter(|last| last.sign == sign && (seen.id.is_none() || seen.is_lost));
        let is_known = last.is_some();
        if let Some(last) =
            last.filter(|last| now.is_none() && last.asked.elapsed() < STOPPED_PERIOD)
        {
            self.stopped.insert(seen.cgroup.clone(), last);
            return false;
        }
        let (viewer, workspace) = match service.docker().container(id) {
            Ok(None) => return now.is_none(),
            Ok(Some(container))
                if let Some(pid) = container.pid()
                    && now.is_some() =>
            {
                (pid, inside)
            }
            // It will start with what the host has by then.
            _ => {
                self.stopped.insert(seen.cgroup.clone(), Stopped { asked: Instant::now(), sign });
                if is_known {
                    return false;
                }
                (HOST, outside)
            }
        };
        if seen.is_lost {
            return false;
        }
        let id = now.filter(|_| viewer != HOST);
        let view = View::of(viewer, workspace, None).and_then(|view| view.expecting(&seen.kind));
        let outcome = view.and_then(|view| service.review(&seen.cgroup, id, viewer, &view));
        match outcome {
            Ok(()) => {}
            Err(failure) if viewer != HOST && view::open_root(viewer).is_ok() => {
                tracing::warn!("everything is refused in {} for now: {failure}", seen.cgroup);
                service.refuse_everything(&seen.cgroup);
            }
            Err(failure) => {
                tracing::debug!("cannot follow the container in {} yet: {failure}", seen.cgroup);
            }
        }
        false
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn members(state: &State) -> Vec<Seen> {
    let (runs, scopes) = (state.registry.runs().iter(), state.kernel.as_ref().map(|it| &it.scopes));
    let seen = runs.flat_map(|(name, run)| {
        run.members.iter().map(move |member| {
            let outbox = member.serial.and_then(|serial| state.feed.outboxes.get(&serial));
            let has_launcher = outbox.is_some_and(|outbox| outbox.strong_count() > 0);
            Seen {
                run: name.clone(),
                cgroup: member.cgroup.clone(),
                kind: member.kind.clone(),
                id: member.id,
                latest: scopes
                    .zip(member.serial)
                    .and_then(|(scopes, serial)| scopes.cgroup(serial)),
                has_launcher,
                is_revoked: run.standing == Standing::Revoked,
                is_lost: run.is_lost,
            }
        })
    });
    seen.collect()
}

impl Service {
    fn refuse_everything(&self, cgroup: &CgroupName) {
        let state = self.state();
        let serial = state.registry.holder(cgroup).and_then(|(_, own)| own.serial);
        if let (Some(kernel), Some(serial)) = (&state.kernel, serial) {
            kernel.scopes.set_closed(serial, true);
        }
    }
}
