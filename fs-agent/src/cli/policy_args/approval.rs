//! Keeps a project's approved policy outside the workspace, as two lines of JSON: a [`Header`] and
//! the policy. Beside it is the text of the user's own file, which no launch replaces.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::shown;
use crate::confinement::User;
use crate::policy::Policy;

#[derive(Debug, Serialize, Deserialize)]
struct Header {
    /// Only for people who look through the folder.
    project: String,
    /// Of the file that the policy was read from. `None` if no file has exactly these rules.
    sha256: Option<String>,
    /// Whether the project's first file had host grants, and none has been approved since.
    is_provisional: bool,
    /// Whether the user has ever run `policy approve` for the project.
    #[serde(default)]
    is_explicit: bool,
}

/// How a project came to have an approved policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consent {
    /// It stands in for a first policy whose host grants await approval.
    Provisional,
    /// By `init` or a launch.
    Automatic,
    /// By `policy approve`.
    Explicit,
}

/// A project's approved policy.
#[derive(Debug)]
pub struct Approved {
    header: Header,
    /// Not parsed until it is needed, which is seldom.
    policy: String,
}

impl Approved {
    /// Whether it was read from exactly this text.
    pub fn is_from(&self, text: &str) -> bool {
        self.header.sha256.as_ref().is_some_and(|it| *it == digest(text))
    }

    /// How it was approved. A narrower policy that replaces it inherits that.
    pub fn consent(&self) -> Consent {
        match self.header {
            Header { is_provisional: true, .. } => Consent::Provisional,
            Header { is_explicit: true, .. } => Consent::Explicit,
            _ => Consent::Automatic,
        }
    }

    /// The rules.
    ///
    /// # Errors
    /// If the record is damaged.
    pub fn policy(&self) -> io::Result<Policy> {
        Ok(serde_json::from_str(&self.policy)?)
    }
}

/// Where the approved policy of one project is kept.
#[derive(Debug)]
pub struct Approval<'a> {
    project: &'a Path,
    user: &'a User,
    /// `None` if the user has no state folder.
    record: Option<PathBuf>,
}

impl<'a> Approval<'a> {
    /// For the project at the absolute path `project`, which has no link in it.
    pub fn of(project: &'a Path, user: &'a User) -> Self {
        Self { project, user, record: user.approval_file(project) }
    }

    /// The file that holds it.
    ///
    /// # Errors
    /// If the user has no state folder.
    pub fn path(&self) -> io::Result<&Path> {
        let homeless = || io::Error::other("neither HOME nor XDG_STATE_HOME is set");
        self.record.as_deref().ok_or_else(homeless)
    }

    /// Whether there is one. This works inside a run too.
    pub fn exists(&self) -> bool {
        self.path().is_ok_and(Path::exists)
    }

    /// The approved policy, which must exist.
    ///
    /// # Errors
    /// If it is unreadable or damaged.
    pub fn read(&self) -> io::Result<Approved> {
        let text = fs::read_to_string(self.path()?)?;
        let (header, policy) = text.split_once('\n').ok_or(ErrorKind::UnexpectedEof)?;
        Ok(Approved { header: serde_json::from_str(header)?, policy: policy.into() })
    }

    /// Makes `policy` the approved one. `text` is that of the file that has exactly these rules.
    ///
    /// # Errors
    /// If the state folder cannot be written, as inside a run. The earlier policy then stays.
    pub fn keep(&self, policy: &Policy, text: Option<&str>, consent: Consent) -> io::Result<()> {
        let header = Header {
            project: self.project.to_string_lossy().into(),
            sha256: text.map(digest),
            is_provisional: consent == Consent::Provisional,
            is_explicit: consent == Consent::Explicit,
        };
        let lines = [serde_json::to_string(&header)?, serde_json::to_string(&policy.sourced())?];
        replace(self.path()?, &(lines.join("\n") + "\n"))
    }

    /// Saves `text` as the user's own file, since a run may delete or rewrite the project's.
    ///
    /// # Errors
    /// If the state folder cannot be written.
    pub fn save_text(&self, text: &str) -> io::Result<()> {
        replace(&self.path()?.with_extension("toml"), text)
    }

    /// The file that [`Self::save_text`] wrote, if there is one.
    pub fn saved_text(&self) -> Option<PathBuf> {
        Some(self.record.as_ref()?.with_extension("toml")).filter(|file| file.exists())
    }

    /// Whether an earlier release recorded an approval of exactly these rules.
    pub fn has_v1_record(&self, policy: &Policy) -> bool {
        self.v1_record(policy).is_some_and(|record| record.is_file())
    }

    /// Removes the approved policy, and an earlier release's approval of `policy`. Returns whether
    /// there was either.
    ///
    /// # Errors
    /// If the state folder cannot be written.
    pub fn forget(&self, policy: Option<&Policy>) -> io::Result<bool> {
        let records =
            policy.and_then(|it| self.v1_record(it)).into_iter().chain(self.record.clone());
        let records: Vec<_> =
            records.chain(self.saved_text()).filter(|record| record.exists()).collect();
        records.iter().try_for_each(fs::remove_file)?;
        Ok(!records.is_empty())
    }

    fn v1_record(&self, policy: &Policy) -> Option<PathBuf> {
        self.user.v1_approval_file(self.project, policy)
    }
}

/// Writes all of `text` to `path`, or leaves what was there.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    // A write past the caller's limit would end the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < text.len() as u64) {
        return Err(ErrorKind::FileTooLarge.into());
    }
    let folder = path.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let draft = path.with_extension(std::process::id().to_string());
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))?;
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(|error| {
        io::Error::other(format!(
            "{} was replaced, but may not survive a crash: {error}",
            shown(path)
        ))
    })
}

fn digest(text: &str) -> String {
    faster_hex::hex_string(&Sha256::digest(text))
}
