//! A command line in the form that the kernel takes, so that running it allocates nothing.

use std::env;
use std::ffi::{CString, NulError, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::Relay;
use crate::sys::process::{Strings, execute};

const DEFAULT_PATH: &str = "/usr/local/bin:/bin:/usr/bin";

/// A command that is ready for `execve`.
#[derive(Debug)]
pub(crate) struct Program {
    /// Where its file may be, in order.
    places: Vec<CString>,
    /// Whether they come from `PATH`.
    is_searched: bool,
    arguments: Strings,
    environment: Strings,
}

impl Program {
    /// `variables` are set on top of this process's own.
    pub(super) fn new(
        name: &OsStr,
        arguments: &[OsString],
        variables: &[(OsString, OsString)],
    ) -> Result<Self, NulError> {
        let mut environment: Vec<_> = env::vars_os().collect();
        for variable in variables {
            environment.retain(|(key, _)| *key != variable.0);
            environment.push(variable.clone());
        }
        let is_searched = !(name.is_empty() || name.as_bytes().contains(&b'/'));
        let places = if is_searched {
            let path = environment.iter().find(|(key, _)| key == "PATH").map(|(_, path)| &**path);
            // An empty entry stands for the current folder.
            let files = env::split_paths(path.unwrap_or(DEFAULT_PATH.as_ref()))
                .map(|folder| if folder.as_os_str().is_empty() { ".".into() } else { folder })
                .map(|folder| folder.join(name))
                // A broker would have to answer each try.
                .skip_while(|file| {
                    file.is_absolute() && access(file, Access::EXISTS) == Err(Errno::NOENT)
                })
                .map(|file| CString::new(file.as_os_str().as_bytes()));
            files.collect::<Result<_, _>>()?
        } else {
            vec![CString::new(name.as_bytes())?]
        };
        let words = [name].into_iter().chain(arguments.iter().map(OsString::as_os_str));
        let settings = environment
            .iter()
            .map(|(key, value)| [key.as_bytes(), b"=", value.as_bytes()].concat());
        Ok(Self {
            places,
            is_searched,
            arguments: Strings::new(words.map(OsStr::as_bytes))?,
            environment: Strings::new(settings)?,
        })
    }

    /// Turns a new child into the command, or says why not.
    pub(crate) fn take_over(&self, relay: &Relay) -> Errno {
        relay.signals().restore();
        self.execute()
    }

    /// Replaces this process as `execvp` does, or says why not.
    pub(super) fn execute(&self) -> Errno {
        let mut worst = Errno::NOENT;
        for place in &self.places {
            match execute(place, &self.arguments, &self.environment) {
                Errno::ACCESS => worst = Errno::ACCESS,
                Errno::NOENT => {}
                Errno::NOTDIR | Errno::STALE | Errno::NODEV | Errno::TIMEDOUT
                    if self.is_searched => {}
                error => return error,
            }
        }
        worst
    }
}
