//! Git inside a run: its settings without their passwords, and commands that are whole or do nothing.
//!
//! The launcher closes each settings file that holds a password, which is what keeps the secret. It
//! also puts this program on the run's `PATH` under the name `git`. That [`front`] leads the real git
//! to copies of the closed files, and stops a command that would fail half-way. A broker does better
//! than the front: whatever opens a closed file gets its copy.

#![forbid(unsafe_code)]

mod arguments;
mod config;
mod copies;
mod edits;
pub mod front;
mod logs;
mod passwords;
mod placeholders;
mod real;
mod scan;
mod secrets;
mod touched;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use fs_common::automaton::Rights;
use sha2::{Digest, Sha256};

pub use self::passwords::close_passwords;
pub(crate) use self::passwords::copy_of;
use self::scan::Scan;
use crate::confinement::{Confinement, Terms, TermsError, resolve, state_folder};
use crate::layout::{Layout, Place};

/// Names the folder of copies to the front.
const COPIES: &str = "FS_AGENT_GIT_SETTINGS";
/// Holds a folder for each path of this program, with a link named `git` in it.
const FRONTS: &str = "git/v1/front";

/// Variables to set for a run.
pub type Variables = Vec<(OsString, OsString)>;

/// Why a run cannot be kept from the passwords in git's settings.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GitError {
    /// The copies could not be written.
    #[error(
        "git's settings hold a password, and a copy without it cannot be written in {0:?}; make \
         room there, set XDG_STATE_HOME, or move the password to a credential helper"
    )]
    Copy(PathBuf, #[source] io::Error),
    /// The folder for the copies could not be looked up.
    #[error(transparent)]
    Terms(#[from] TermsError),
}

/// Keeps a run that this process launches from git's passwords, and gives it the front.
///
/// # Errors
/// If the settings hold a password and cannot be copied without it.
pub fn prepare(terms: &mut Terms, layout: &Layout) -> Result<Variables, GitError> {
    // The run around this one has closed them, and this one needs the same copies.
    if let Some(copies) = env::var_os(COPIES).filter(|_| is_in_a_run()) {
        let settings = Place::Workspace(".git/config".into());
        if Confinement::lazy(terms.clone(), layout.clone()).rights(&settings).contains(Rights::READ)
        {
            share(terms, layout, copies.as_ref())?;
        }
        return Ok(Vec::new());
    }
    let mut scan = Scan::new(None, env::var_os("HOME").map(PathBuf::from));
    let folders = scan.git_folders(layout.workspace());
    let mut variables = passwords::replace(terms, layout, &mut scan, &folders)?;
    let path = env::var_os("PATH").unwrap_or_default();
    if folders.is_empty() || real::front_folder().is_some() || real::find().is_none() {
        return Ok(variables);
    }
    match install_front() {
        Ok(folder) => {
            share(terms, layout, &folder)?;
            let front = folder.join("git");
            if variables.iter().any(|(name, _)| name == COPIES) {
                // A login shell sets `PATH` anew, but bash keeps the functions that it inherits.
                variables.push(("FS_AGENT_GIT".into(), front.into()));
                let function = r#"() { "$FS_AGENT_GIT" "$@"; }"#;
                variables.push(("BASH_FUNC_git%%".into(), function.into()));
            }
            variables.push(("PATH".into(), [folder.into(), path].join(OsStr::new(":"))));
        }
        // Inside another run, the folder is out of reach.
        Err(_) if is_in_a_run() => {}
        Err(error) => eprintln!(
            "fs-agent: git commands will not be checked before they start: cannot write in {}: \
             {error}; make room there, or set XDG_STATE_HOME",
            crate::text::quoted(own_folder().as_os_str().as_bytes())
        ),
    }
    Ok(variables)
}

fn is_in_a_run() -> bool {
    crate::client::enclosing().is_ok_and(|runs| !runs.is_empty())
}

/// The state folder, or a temporary one for a user who has no home folder to write in.
fn own_folder() -> PathBuf {
    let is_usable = |folder: &PathBuf| {
        let existing = folder.ancestors().find(|it| it.exists());
        existing.is_some_and(|it| rustix::fs::access(it, rustix::fs::Access::WRITE_OK).is_ok())
    };
    state_folder().filter(is_usable).unwrap_or_else(temporary_folder)
}

fn temporary_folder() -> PathBuf {
    env::temp_dir().join(format!("fs-agent-state-{}", rustix::process::geteuid().as_raw()))
}

/// The folder `name` in `own`. In a temporary folder, another user could have been first.
fn subfolder(own: &Path, name: &str) -> io::Result<PathBuf> {
    let found = own.metadata().or_else(|_| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(own)?;
        own.metadata()
    })?;
    let is_ours =
        std::os::unix::fs::MetadataExt::uid(&found) == rustix::process::geteuid().as_raw();
    let is_trusted = is_ours || Some(own) == state_folder().as_deref();
    if is_trusted { Ok(own.join(name)) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn install_front() -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    let folder = subfolder(&own_folder(), FRONTS)?.join(digest(&program));
    if folder.as_os_str().as_bytes().contains(&b':') {
        return Err(io::Error::other("PATH cannot hold a name with a colon"));
    }
    if !folder.join("git").read_link().is_ok_and(|target| target == program) {
        make_folder(&folder, |draft| std::os::unix::fs::symlink(&program, draft.join("git")))?;
    }
    Ok(folder)
}

/// Makes `folder` appear whole, with what `fill` puts in it, unless another launch does so first.
fn make_folder(folder: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = folder.with_extension(std::process::id().to_string());
    _ = fs::remove_dir_all(&draft);
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&draft);
    let made = made.and_then(|()| fill(&draft)).and_then(|()| fs::rename(&draft, folder));
    made.or_else(|error| {
        _ = fs::remove_dir_all(&draft);
        if error.kind() == io::ErrorKind::DirectoryNotEmpty { Ok(()) } else { Err(error) }
    })
}

/// Lets the run read `folder`, and keeps it from changing that or any other of its kind.
fn share(terms: &mut Terms, layout: &Layout, folder: &Path) -> Result<(), GitError> {
    let real = resolve(folder)?.end;
    layout.locate(&real).inspect(|place| terms.allow_read(place));
    // The folder `git/v1`.
    let all = folder.ancestors().nth(2).unwrap_or(folder);
    Ok(terms.guard_file(all, layout)?)
}

/// A file name that stands for `path`.
fn digest(path: &Path) -> String {
    faster_hex::hex_string(&Sha256::digest(path.as_os_str().as_bytes())[..12])
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
