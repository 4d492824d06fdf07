//! Requests from an `fs-agent` inside the run.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::backend::landlock::journal::{Journal, Sink};
use crate::backend::landlock::nested::{Enclosure, Narrowing, Request, VERSION};
use crate::confinement::Confinement;
use crate::launch;
use crate::layout::Layout;
use crate::resolve::{Caller, Ward};
use crate::sys::seccomp::Reply;

const REQUEST_MAX: usize = 64 << 20;
/// How long a nested launcher may leave its events unread before the enclosing run gets them.
const PATIENCE: Duration = Duration::from_secs(5);

type Answer = Result<OwnedFd, Box<dyn Error>>;

pub fn answer(call: &Call, request: Arg, size: Arg) -> Outcome {
    let file = match size.size() {
        0 => document(&Ok(())),
        size if size > REQUEST_MAX => return Err(Errno::TOOBIG),
        size => serve(call, &call.read(request, size)?),
    };
    let file = file.or_else(|error| document::<()>(&Err(launch::describe(&*error))));
    Ok(Reply::File { file: file.map_err(|_| Errno::NOMEM)?, close_on_exec: true })
}

/// The broker opens files outside any Landlock domain that the run might build for itself, so the
/// run is told that there is no Landlock rather than left believing in a sandbox.
pub fn allow_landlock(call: &Call) -> Outcome {
    if is_launcher(call) { Ok(Reply::Continue) } else { Err(Errno::OPNOTSUPP) }
}

fn is_launcher(call: &Call) -> bool {
    call.profile().is_ok_and(|profile| Some(profile.process) == call.layer.launcher)
}

fn serve(call: &Call, request: &[u8]) -> Answer {
    let (version, request): (u32, &RawValue) = serde_json::from_slice(request)?;
    if version != VERSION {
        return Err(format!("it speaks version {VERSION}, not {version}").into());
    }
    match serde_json::from_str(request.get())? {
        Request::Describe => {
            let runs = call.layer.wards.iter().zip(&call.layer.journals).map(|(ward, journal)| {
                let workspace = ward.confinement().layout().workspace().into();
                let terms = ward.confinement().terms().clone();
                Enclosure { terms, workspace, refusals: journal.recent() }
            });
            document(&Ok(runs.collect::<Vec<_>>()))
        }
        Request::Narrow(narrowing) => narrow(call, *narrowing),
        Request::Conclude if is_launcher(call) => {
            call.layer.journal().conclude();
            document(&Ok(()))
        }
        Request::Conclude => Err("only a nested run's launcher can end its events".into()),
    }
}

fn narrow(
    call: &Call,
    Narrowing { terms, workspace, context, wants_changes }: Narrowing,
) -> Answer {
    call.will_wait();
    let broker = call.broker;
    let confinement = Arc::new(Confinement::new(terms, Layout::here(workspace.as_ref())?)?);
    let ward = Ward::new(&broker.resolver, Arc::clone(&confinement))?;
    let ward = ward.inheriting(broker.procfs.streams(call.thread)?);
    let (mut stream, theirs) = UnixStream::pair()?;
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(&line(&Ok(()))?)?;
    let (sink, outer) = (Sink::Nested { stream, wants_changes }, call.layer.journal());
    let journal = Journal::new(context, confinement, sink, Some(Arc::clone(outer)));
    let launcher = call.profile()?.process;
    call.confirmed()?;
    broker.layers.add(&broker.procfs, (launcher, &call.layer), ward, journal)?;
    Ok(theirs.into())
}

/// An answer in a file, which never has to wait for its reader.
fn document<T: Serialize>(answer: &Result<T, String>) -> Answer {
    let file = File::from(memfd_create("fs-agent", MemfdFlags::CLOEXEC)?);
    file.write_all_at(&line(answer)?, 0)?;
    Ok(file.into())
}

fn line<T: Serialize>(answer: &Result<T, String>) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(answer).map(|json| [&json[..], b"\n"].concat())
}
