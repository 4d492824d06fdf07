//! The sockets: framing, limits, and sending a run's events to its launcher.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::Value;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use super::caller::{Caller, Role};
use super::request::{Incoming, PATIENCE, SMALL, parse};
use super::service::{Door, Service, Session};
use super::workers::blocking;
use super::{heartbeat, lock};
use crate::protocol::{Code, Failure, Reply};
use crate::sys;

/// What one user, or one run, may take of the daemon. Controllers have a share of their own.
struct Share {
    connections: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

pub struct Server {
    service: Arc<Service>,
    shares: Mutex<HashMap<u32, Weak<Share>>>,
    /// Told when a launcher has gone, so that its cgroup is removed at once.
    pub launcher_left: Notify,
}

impl Server {
    pub fn new(service: Arc<Service>) -> Arc<Self> {
        Arc::new(Self { service, shares: Mutex::default(), launcher_left: Notify::new() })
    }

    pub async fn listen(self: Arc<Self>, listener: UnixListener, door: Door) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(Arc::clone(&self).serve(stream, door))),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn serve(self: Arc<Self>, mut stream: UnixStream, door: Door) {
        if let Err(failure) = self.converse(&mut stream, door).await {
            _ = send(&mut stream, Vec::new(), Err(failure), None).await;
        }
    }

    async fn converse(&self, stream: &mut UnixStream, door: Door) -> Result<(), Failure> {
        let caller = Caller::of(stream.as_fd()).map_err(|error| {
            Code::Forbidden.saying(format!("cannot identify the caller: {error}"))
        })?;
        let service = Arc::clone(&self.service);
        let role = blocking(move || service.role(&caller).map(|role| (caller, role)));
        let (caller, role) =
            heartbeat::during(stream, || heartbeat::is_asked_next(stream), role).await??;
        let share = self.share(&caller, &role);
        let limit = self.service.config.connections_per_user;
        let too_many =
            |_| Code::Limit.saying(format!("a user may have {limit} connections at a time"));
        let _connection = Arc::clone(&share.connections).try_acquire_owned().map_err(too_many)?;

        let mut session = Session { caller, door, role, outbox: None, descriptor: None };
        let mut incoming = Incoming::default();
        let outcome = loop {
            let outbox = session.outbox.clone();
            let line = tokio::select! {
                line = incoming.line(stream, &share.turns) => line,
                Some(events) = async { let outbox = outbox.as_ref()?; outbox.filled.notified().await; Some(outbox.take()) } => {
                    // A stopped launcher may take any time; meanwhile its outbox is bounded.
                    if stream.write_all(&events).await.is_err() {
                        break Ok(());
                    }
                    continue;
                }
            };
            let (line, turn) = match line {
                Ok(Some(line)) => line,
                other => break other.map(drop),
            };
            // A launcher that has given up goes on without the daemon, or asks again.
            let is_launcher = heartbeat::is_asked(&line);
            if is_launcher && heartbeat::has_hung_up(stream) {
                break Ok(());
            }
            let service = Arc::clone(&self.service);
            let work = blocking(move || {
                let (is_large, request) = (line.len() > 16 * SMALL, parse(&line));
                drop(line);
                let answer = request.and_then(|request| service.answer(&mut session, request));
                if is_large {
                    sys::memory::trim();
                }
                (session, answer)
            });
            let answer;
            (session, answer) = heartbeat::during(stream, || is_launcher, work).await?;
            drop(turn);
            let events = outbox.map(|outbox| outbox.take()).unwrap_or_default();
            if send(stream, events, answer, session.descriptor.take()).await.is_err() {
                break Ok(());
            }
        };
        if session.outbox.take().is_some() {
            self.launcher_left.notify_one();
        }
        outcome
    }

    fn share(&self, caller: &Caller, role: &Role) -> Arc<Share> {
        // A run often has its controller's uid, and must not use up the controller's share.
        let (key, turns) =
            if *role == Role::Controller { (u32::MAX, 16) } else { (caller.uid(), 2) };
        let mut shares = lock(&self.shares);
        shares.retain(|_, share| share.strong_count() > 0);
        shares.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let connections = Arc::new(Semaphore::new(self.service.config.connections_per_user));
            let share = Arc::new(Share { connections, turns: Arc::new(Semaphore::new(turns)) });
            shares.insert(key, Arc::downgrade(&share));
            share
        })
    }
}

async fn send(
    stream: &mut UnixStream,
    mut lines: Vec<u8>,
    answer: Result<Value, Failure>,
    descriptor: Option<OwnedFd>,
) -> io::Result<()> {
    let start = lines.len();
    serde_json::to_writer(&mut lines, &answer.map_or_else(Reply::Error, Reply::Ok))?;
    lines.push(b'\n');
    let write = async {
        let Some(descriptor) = descriptor else { return stream.write_all(&lines).await };
        let (events, answer) = lines.split_at(start);
        stream.write_all(events).await?;
        let attach = || attach(stream.as_fd(), answer, descriptor.as_fd());
        let sent = stream.async_io(Interest::WRITABLE, attach).await?;
        stream.write_all(&answer[sent..]).await
    };
    timeout_at(Instant::now() + PATIENCE, write).await?
}

/// Sends the start of `bytes` together with `descriptor`, and says how much that was.
fn attach(socket: BorrowedFd, bytes: &[u8], descriptor: BorrowedFd) -> io::Result<usize> {
    let descriptors = [descriptor];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(sendmsg(socket, &[io::IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}
