//! The gateway's requests. `run` may be `None` for a caller inside the run.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::{Client, ClientError};
use crate::events::Label;
use crate::gateway::{Check, Entry, Failed, Flag, Stop};
use crate::protocol::{Batch, Bytes, Checked, Listed, Listing, Open, Opened, Request};

impl Client {
    /// As [`crate::gateway::Gateway::check`].
    ///
    /// # Errors
    /// If the daemon does not take the request.
    pub fn check(
        &mut self,
        run: Option<&Label>,
        checks: Vec<Check>,
    ) -> Result<Vec<Failed>, ClientError> {
        Ok(self
            .ask::<Checked>(&Request::Check(Batch { run: run.cloned(), project: None, checks }))?
            .failed)
    }

    /// As [`crate::gateway::Gateway::list`].
    ///
    /// # Errors
    /// If the daemon does not take the request.
    pub fn list(
        &mut self,
        run: Option<&Label>,
        path: &[u8],
    ) -> Result<Result<Vec<Entry>, Stop>, ClientError> {
        let listing = Listing { run: run.cloned(), project: None, path: Bytes(path.into()) };
        Ok(match self.ask(&Request::List(listing))? {
            Listed::Entries(entries) => Ok(entries),
            Listed::Failed(stop) => Err(stop),
        })
    }

    /// As [`crate::gateway::Gateway::open`]. No other request may be waiting for its answer.
    ///
    /// # Errors
    /// If the daemon does not take the request, or this process has no descriptor free.
    pub fn open(
        &mut self,
        run: Option<&Label>,
        path: &[u8],
        flags: &[Flag],
        mode: u32,
    ) -> Result<Result<File, Stop>, ClientError> {
        let (run, path) = (run.cloned(), Bytes(path.into()));
        self.send(&Request::Open(Open {
            run,
            project: None,
            path,
            flags: flags.into(),
            mode: Some(mode),
        }))?;
        let file = self.peek_file()?;
        match self.receive::<Opened>(|_| {})?.failed {
            Some(stop) => Ok(Err(stop)),
            None => Ok(Ok(file.ok_or_else(|| io::Error::other("no descriptor arrived"))?)),
        }
    }

    /// The descriptor that comes with the next byte, which stays unread.
    fn peek_file(&self) -> io::Result<Option<File>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        rustix::io::retry_on_intr(|| {
            recvmsg(self.0.get_ref(), &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
        })?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
            _ => None,
        }))
    }
}
