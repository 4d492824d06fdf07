//! Reads requests from a connection, in bounded time and memory.

use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use bytes::BytesMut;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::heartbeat;
use crate::protocol::{self, Code, Failure, REQUEST_MAX, Request};

/// How long a client has to finish a request that it has begun, or to take an answer.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// A longer request is read only while it holds one of its sender's turns.
pub const SMALL: usize = 64 << 10;
/// Once parsed, two bytes of JSON can take 32, and an object 600. These keep that to some 30 MB.
const VALUES_MAX: usize = 600_000;
const OBJECTS_MAX: usize = 40_000;
/// An error repeats the string that it is about, at up to six times its length.
const STRING_MAX: usize = 1 << 20;
/// The log writes each of these as six bytes.
const DELETES_MAX: usize = 3 << 20;

/// A request that is arriving. It keeps its state here, so that waiting for it can be cancelled.
#[derive(Default)]
pub struct Incoming {
    bytes: BytesMut,
    searched: usize,
    deadline: Option<Instant>,
    turn: Option<OwnedSemaphorePermit>,
}

impl Incoming {
    /// The next line and the turn to work on it, or `None` once the client has gone.
    pub async fn line(
        &mut self,
        stream: &mut UnixStream,
        turns: &Arc<Semaphore>,
    ) -> Result<Option<(BytesMut, Option<OwnedSemaphorePermit>)>, Failure> {
        loop {
            let end = self.bytes[self.searched..].find_byte(b'\n').map(|at| self.searched + at + 1);
            if end.unwrap_or(self.bytes.len()) > REQUEST_MAX {
                return Err(Code::Limit.saying(format!("a request may have {REQUEST_MAX} bytes")));
            }
            if self.turn.is_none() && (end.is_some() || self.bytes.len() > SMALL) {
                let (turn, bytes) = (Arc::clone(turns).acquire_owned(), &self.bytes);
                self.turn =
                    heartbeat::during(stream, || heartbeat::is_asked(bytes), turn).await.ok();
                self.deadline = None;
            }
            if let Some(end) = end {
                // A copy of the rest, so that an idle connection does not keep a large buffer.
                let mut line = std::mem::take(self);
                self.bytes = line.bytes[end..].into();
                line.bytes.truncate(end);
                return Ok(Some((line.bytes, line.turn)));
            }
            self.searched = self.bytes.len();
            self.bytes.reserve(4096);
            let is_idle = self.bytes.is_empty();
            let read = stream.read_buf(&mut self.bytes);
            let read = if is_idle {
                read.await
            } else {
                let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
                timeout_at(deadline, read).await.map_err(|_| {
                    Code::Limit.saying(format!("a request must arrive within {PATIENCE:?}"))
                })?
            };
            match read {
                Ok(0) if !is_idle => {
                    return Err(Code::Invalid.saying("a request must end with a newline"));
                }
                Ok(0) | Err(_) => return Ok(None),
                Ok(_) => {}
            }
        }
    }
}

pub fn parse(line: &[u8]) -> Result<Request, Failure> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    check_size(line)?;
    let invalid = |error| Code::Invalid.because(error);
    match serde_json::from_slice::<Versioned>(line).map_err(invalid)?.version {
        protocol::VERSION => serde_json::from_slice(line).map_err(invalid),
        other => Err(Code::Invalid.saying(format!(
            "this daemon speaks version {} of the protocol, not {other}",
            protocol::VERSION
        ))),
    }
}

/// Refuses JSON that would take much more memory than its text. It allocates nothing.
fn check_size(line: &[u8]) -> Result<(), Failure> {
    let (mut values, mut objects, mut longest) = (0, 0, 0);
    let mut bytes = line.iter().enumerate();
    while let Some((start, byte)) = bytes.next() {
        match byte {
            b',' | b':' => values += 1,
            // A list takes room for four values at once.
            b'[' => values += 2,
            b'{' => objects += 1,
            b'"' => {
                let mut is_escaped = false;
                let end = bytes.find(|&(_, &byte)| {
                    let was_escaped = is_escaped;
                    is_escaped = byte == b'\\' && !was_escaped;
                    byte == b'"' && !was_escaped
                });
                longest = longest.max(end.map_or(line.len(), |(end, _)| end) - start - 1);
            }
            _ => {}
        }
    }
    let limits = [
        (values, VALUES_MAX, "values"),
        (objects, OBJECTS_MAX, "objects"),
        (longest, STRING_MAX, "bytes in one string"),
        (line.find_iter(b"\x7f").count(), DELETES_MAX, "DEL characters"),
    ];
    match limits.into_iter().find(|(count, limit, _)| count > limit) {
        Some((_, limit, what)) => Err(Code::Limit
            .saying(format!("a request may have about {limit} {what}; send less at once"))),
        None => Ok(()),
    }
}
