//! Talks to the daemon.

#![forbid(unsafe_code)]

mod choice;
mod confined;
mod enclosing;
mod forwarder;
mod gateway;
mod link;
mod saved;

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::choice::{is_bpf_required, offers_bpf};
pub use self::confined::Confined;
pub use self::enclosing::{EnclosingError, enclosing};
pub use self::forwarder::Forwarder;
use self::link::Link;
pub use self::saved::deliver_saved;
use crate::events::Event;
use crate::protocol::{self, Failure, Reply, Request};

/// Long enough for a daemon that the socket has only just started.
const PATIENCE: Duration = Duration::from_mins(2);

/// Why the daemon gave no answer, or a refusal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// Nothing listens there.
    #[error("cannot reach the daemon at {0:?}")]
    Unreachable(PathBuf, #[source] io::Error),
    /// The connection broke or timed out.
    #[error("lost contact with the daemon")]
    Lost(#[from] io::Error),
    /// The daemon gave no sign of life for this long.
    #[error("the daemon has not answered for {0:?}")]
    Silent(Duration),
    /// The daemon did not confine a run, and nothing else may.
    #[error("the daemon's settings have require_bpf, and BPF-LSM cannot enforce this run")]
    Required(#[source] Box<ClientError>),
    /// What came is not this protocol.
    #[error("cannot read the daemon's answer")]
    Garbled(#[from] serde_json::Error),
    /// The answer was yes, but not from a daemon that has moved this process.
    #[error("what listens at {0:?} is not a daemon that has confined this process")]
    NotConfined(PathBuf),
    /// This process's cgroup could not be found.
    #[error(transparent)]
    Cgroup(#[from] crate::cgroup::CgroupError),
    /// The daemon said no.
    #[error(transparent)]
    Refused(#[from] Failure),
}

/// A connection.
#[derive(Debug)]
pub struct Client(BufReader<UnixStream>);

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    request: &'a Request,
}

fn encode(request: &Request) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned { version: protocol::VERSION, request })?;
    line.push(b'\n');
    Ok(line)
}

/// Makes one request at `socket` for a caller that can do without the answer. A daemon that has
/// stopped holds it up for under two seconds, and only once.
///
/// # Errors
/// As for [`Client::ask`].
pub fn ask_briefly<T: DeserializeOwned>(
    socket: &Path,
    request: &Request,
) -> Result<T, ClientError> {
    if link::has_timed_out() {
        return Err(ClientError::Silent(choice::BRIEF_SILENCE));
    }
    Link::connect(socket)?.ask(request, choice::BRIEF_SILENCE)
}

impl Client {
    /// Connects to the daemon at `socket`, usually [`protocol::socket`].
    ///
    /// # Errors
    /// If there is none.
    pub fn connect(socket: &Path) -> Result<Self, ClientError> {
        let stream = UnixStream::connect(socket);
        let client = Self(BufReader::new(
            stream.map_err(|error| ClientError::Unreachable(socket.into(), error))?,
        ));
        client.set_patience(Some(PATIENCE))?;
        Ok(client)
    }

    /// How long one read or write may take. `None` is for ever.
    ///
    /// # Errors
    /// If the duration is zero.
    pub fn set_patience(&self, limit: Option<Duration>) -> io::Result<()> {
        self.0.get_ref().set_read_timeout(limit)?;
        self.0.get_ref().set_write_timeout(limit)
    }

    /// Sends `request` and waits for its answer.
    ///
    /// # Errors
    /// If the daemon refuses, or does not answer with a `T`.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, ClientError> {
        // A daemon that turns a connection away says why before it hangs up.
        let sent = self.send(request);
        match self.receive(|_| {}) {
            Err(ClientError::Lost(error)) => Err(sent.err().unwrap_or(error.into())),
            answer => answer,
        }
    }

    /// Sends `request` without waiting.
    ///
    /// # Errors
    /// If the connection is broken.
    pub fn send(&mut self, request: &Request) -> Result<(), ClientError> {
        Ok(self.0.get_mut().write_all(&encode(request)?)?)
    }

    /// Waits for the next answer, and gives the events that come before it to `on_event`.
    ///
    /// # Errors
    /// As for [`Self::ask`].
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        mut on_event: impl FnMut(Event),
    ) -> Result<T, ClientError> {
        let mut line = Vec::new();
        loop {
            line.clear();
            self.0.read_until(b'\n', &mut line)?;
            if !line.ends_with(b"\n") {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            match serde_json::from_slice(&line)? {
                Reply::Ok(answer) => return Ok(answer),
                Reply::Error(failure) => return Err(failure.into()),
                Reply::Event(event) => on_event(*event),
            }
        }
    }
}
