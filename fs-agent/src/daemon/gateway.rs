//! The gateway on the socket.
//!
//! The daemon lends nothing of its own. Paths are looked up from the caller's root, in its mounts,
//! on a thread that has its ids and no capability.

use std::os::fd::OwnedFd;

use bstr::ByteSlice;
use rustix::fs::Mode;

use super::caller::{Caller, Role};
use super::describe::Mounted;
use super::run::{Kind, Member};
use super::service::{Service, Session};
use crate::events::{Context, Event, Label};
use crate::gateway::{Asker, BUDGET, Gateway, OVER_BUDGET, Rules, Stop};
use crate::layout::Layout;
use crate::protocol::{
    Batch, CHECKS_MAX, Checked, Code, Failure, Listed, Listing, Open, Opened, Standing,
};
use crate::text::quoted;
use crate::{launch, sys};

/// The run that a request names, and its project.
type Asked<'a> = [&'a Option<Label>; 2];

/// A member that governs the run in question.
struct Holder {
    member: Member,
    context: Context,
    is_revoked: bool,
}

impl Service {
    pub fn check(&self, session: &Session, request: &Batch) -> Result<Checked, Failure> {
        if request.checks.len() > CHECKS_MAX {
            return Err(Code::Limit.saying(format!("a batch may have {CHECKS_MAX} checks")));
        }
        if let Some(index) = request.checks.iter().position(|check| !check.is_complete()) {
            return Err(Code::Invalid.saying(format!(
                "check {index} has the wrong number of paths: links and moves take two, others one"
            )));
        }
        let check = |gateway: &Gateway| gateway.check(&request.checks);
        let failed = self.with_gateway(session, [&request.run, &request.project], check)?;
        // The budget never comes back, so it shows in the last.
        failed
            .last()
            .map_or(Ok(()), |last| within_budget(&last.stop, "send fewer checks at once"))?;
        Ok(Checked { failed })
    }

    pub fn list(&self, session: &Session, request: &Listing) -> Result<Listed, Failure> {
        let list = |gateway: &Gateway| gateway.list(&request.path.0);
        match self.with_gateway(session, [&request.run, &request.project], list)? {
            Ok(entries) => Ok(Listed::Entries(entries)),
            Err(stop) => within_budget(&stop, "the folder's links take too long to follow")
                .map(|()| Listed::Failed(stop)),
        }
    }

    /// Leaves the descriptor in the session, to be sent with the answer.
    pub fn open(&self, session: &mut Session, request: &Open) -> Result<Opened, Failure> {
        let opened = self.with_gateway(session, [&request.run, &request.project], |gateway| {
            gateway.open(&request.path.0, &request.flags, request.mode.unwrap_or(0o666))
        })?;
        let failed = opened.map(|file| session.descriptor = Some(file.into())).err();
        Ok(Opened { failed })
    }

    fn with_gateway<T: Send>(
        &self,
        session: &Session,
        run: Asked<'_>,
        work: impl FnOnce(&Gateway) -> T + Send,
    ) -> Result<T, Failure> {
        let caller = &session.caller;
        let view = caller.view()?;
        let holders = self.chain(session, run, &view)?;
        let is_inside = session.role != Role::Controller;
        let rules = holders.iter().map(|holder| self.rules(holder, &view, is_inside));
        let mut outer = rules.collect::<Result<Vec<_>, _>>()?;
        let own = outer.pop().ok_or_else(|| Code::NotFound.saying("the run has ended"))?;
        let workspace = quoted(own.layout.workspace().as_os_str().as_encoded_bytes()).to_string();
        let (asker, umask) = asker(caller, view.root)?;
        let journal = |index: usize, events: Vec<Event>| {
            if let Some(serial) = holders[index].member.serial {
                self.state().feed.tell(serial, &events);
            }
            self.pipeline.submit(events);
        };
        let as_caller = || {
            // The ids alone would leave a caller who is root with all of the daemon's.
            let dropped = launch::drop_capabilities().and(sys::umask::set_for_thread(umask));
            dropped.map_err(|error| Code::Internal.because(error))?;
            let gateway =
                Gateway::nested(asker, outer, own, Box::new(journal)).map_err(|error| {
                    Code::Forbidden.saying(format!("the caller cannot reach {workspace}: {error}"))
                })?;
            let inode = |root| rustix::fs::fstat(root).ok().map(|status| status.st_ino);
            if !gateway.workspaces().map(inode).eq(holders.iter().map(|it| Some(it.member.inode))) {
                let moved = format!("{workspace} is no longer the folder that the run began in");
                return Err(Code::Conflict.saying(moved));
            }
            Ok(work(&gateway))
        };
        caller.credentials.act(as_caller).map_err(|error| Code::Internal.because(error))?
    }

    /// What governs the run that the caller asks about, outermost first.
    fn chain(
        &self,
        session: &Session,
        [asked, project]: Asked<'_>,
        view: &Mounted,
    ) -> Result<Vec<Holder>, Failure> {
        let (name, cgroup) = match (&session.role, asked) {
            (Role::Inside(Some(own)), _)
                if asked.as_ref().is_none_or(|asked| *asked == own.name)
                    && (project.is_none() || *project == own.project) =>
            {
                (own.clone(), session.caller.cgroup()?)
            }
            (Role::Controller, Some(name)) => {
                let name = self.state().registry.resolve(name, project.as_ref())?;
                let members =
                    self.state().registry.runs().get(&name).map(|run| run.members.clone());
                let missing = || Code::NotFound.saying(format!("there is no live run {name}"));
                let members = members.ok_or_else(missing)?;
                let is_seen = |member: &&Member| matches!(member.workspace_in(view), Ok(Some(_)));
                let member =
                    members.iter().rfind(is_seen).or(members.last()).ok_or_else(missing)?;
                (name, member.cgroup.clone())
            }
            (Role::Controller, None) => {
                return Err(Code::Invalid.saying("a caller outside every run must name one"));
            }
            _ => {
                return Err(Code::Forbidden
                    .saying("the gateway of a run is for controllers and for callers inside it"));
            }
        };
        let state = self.state();
        let holders = self.holders(&state, &cgroup)?;
        if holders.last().is_none_or(|(innermost, _)| *innermost != name) {
            return Err(Code::NotFound.saying(format!("the run {name} no longer holds {cgroup}")));
        }
        let holders = holders.into_iter().map(|(name, member)| {
            let run = &state.registry.runs()[&name];
            let is_revoked = run.standing == Standing::Revoked;
            Holder { member, context: run.context.clone(), is_revoked }
        });
        Ok(holders.collect())
    }

    fn rules(&self, holder: &Holder, view: &Mounted, is_inside: bool) -> Result<Rules, Failure> {
        let Holder { member, context, is_revoked } = holder;
        let workspace = member.workspace_in(view)?.ok_or_else(|| {
            let workspace = quoted(&member.workspace.0);
            Code::NotFound.saying(format!("the caller has no mount of the workspace {workspace}"))
        })?;
        // What has been mounted since a run began is closed to it, here as in the kernel.
        let has_same_view =
            workspace == member.workspace && !matches!(member.kind, Kind::Parent { .. });
        let layout = if is_inside && has_same_view {
            member.layout()?
        } else {
            Layout::new(workspace.0, &view.table).map_err(|error| Code::Invalid.because(error))?
        };
        let confinement = self.compiler.of(member)?;
        Ok(Rules { confinement, layout, context: context.clone(), is_revoked: *is_revoked })
    }
}

fn within_budget(stop: &Stop, advice: &str) -> Result<(), Failure> {
    let spent = || Code::Limit.saying(format!("a request may take {BUDGET:?}; {advice}"));
    if stop.errno == OVER_BUDGET.raw_os_error() { Err(spent()) } else { Ok(()) }
}

/// The caller's name and umask.
fn asker(caller: &Caller, root: OwnedFd) -> Result<(Asker, Mode), Failure> {
    let read = |name| std::fs::read(format!("/proc/{}/{name}", caller.pid)).unwrap_or_default();
    let (mut program, status) = (read("comm"), read("status"));
    caller.is_alive()?;
    program.pop();
    let umask = status.lines().find_map(|line| line.strip_prefix(b"Umask:\t")?.to_str().ok());
    let umask = umask.and_then(|digits| u32::from_str_radix(digits, 8).ok());
    let umask = umask.ok_or_else(|| Code::Internal.saying("cannot read the caller's umask"))?;
    Ok((Asker { pid: caller.pid, program: program.into(), root }, Mode::from_raw_mode(umask)))
}
