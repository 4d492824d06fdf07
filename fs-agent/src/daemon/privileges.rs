//! Checks that a process has no more rights than its user, and can never get more.
//!
//! Without that, a user could put `sudo` under a policy that hides the files which restrict it.

use std::fs;

use bstr::ByteSlice;

use super::caller::Caller;
use crate::protocol::{Code, Failure};

/// How often the threads are looked at before a process that keeps changing them is refused.
const ATTEMPTS: usize = 16;

impl Caller {
    /// Fails unless every thread has `no_new_privs` and only the caller's ids.
    ///
    /// The flag cannot be cleared, and new threads inherit it. So it is enough to show that all
    /// threads had it at one moment. A listing alone does not show that, since it can miss a thread
    /// that starts meanwhile. Here the same threads pass before and after the kernel counts them.
    pub fn require_no_new_privs(&self) -> Result<(), Failure> {
        for _ in 0..ATTEMPTS {
            let before = self.checked_threads()?;
            let count = self.status("status").and_then(|status| number(&status, "Threads:"));
            // Checked again, since a thread that runs `execve` takes the first thread's id.
            if before.is_some()
                && before.as_ref().map(Vec::len) == count
                && self.checked_threads()? == before
            {
                return self.is_alive();
            }
        }
        self.is_alive()?;
        Err(Code::Forbidden.saying("the caller's threads kept changing while they were checked"))
    }

    /// The id and start time of each thread, or `None` if one ended meanwhile.
    fn checked_threads(&self) -> Result<Option<Vec<(String, usize)>>, Failure> {
        let Ok(entries) = fs::read_dir(format!("/proc/{}/task", self.pid)) else { return Ok(None) };
        let mut threads = Vec::new();
        for entry in entries.flatten() {
            let id = entry.file_name().to_string_lossy().into_owned();
            let (Some(status), Some(start)) =
                (self.status(&format!("task/{id}/status")), self.start_time(&id))
            else {
                return Ok(None);
            };
            if number(&status, "NoNewPrivs:") != Some(1) {
                return Err(Code::Forbidden.saying(
                    "every thread of a process must set no_new_privs before it can be confined",
                ));
            }
            // A setuid program may have set the flag after it gained its rights.
            let has_only = |key, id: u32| {
                let ids = field(&status, key);
                ids.is_some_and(|ids| ids.split('\t').all(|own| own.parse() == Ok(id)))
            };
            if !has_only("Uid:", self.uid()) || !has_only("Gid:", self.credentials.gid.as_raw()) {
                return Err(Code::Forbidden
                    .saying("a process with another user's or group's id cannot be confined"));
            }
            threads.push((id, start));
        }
        Ok(Some(threads))
    }

    fn status(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(format!("/proc/{}/{name}", self.pid)).ok()
    }

    /// Tells a thread from a later one that got its id.
    fn start_time(&self, thread: &str) -> Option<usize> {
        let stat = self.status(&format!("task/{thread}/stat"))?;
        let (_, after_name) = stat.rsplit_once_str(")")?;
        after_name.fields().nth(19)?.to_str().ok()?.parse().ok()
    }
}

/// The kernel escapes a newline in the process's name, so no line can be forged.
fn field<'a>(status: &'a [u8], key: &str) -> Option<&'a str> {
    let mut lines = status.split_str("\n");
    Some(lines.find_map(|line| line.strip_prefix(key.as_bytes()))?.to_str().ok()?.trim())
}

fn number(status: &[u8], key: &str) -> Option<usize> {
    field(status, key)?.parse().ok()
}
