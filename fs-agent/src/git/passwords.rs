//! Closes the files of git's that hold a password, and puts copies without it in their place.

use std::env;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bstr::BString;
use fs_common::automaton::Rights;
use rustc_hash::FxHashMap;

use super::copies::{Copies, Source};
use super::scan::{GitFolder, Scan, SettingsFile, Unsearched};
use super::{COPIES, GitError, Variables, logs, own_folder, share, subfolder, temporary_folder};
use crate::confinement::{Confinement, Terms};
use crate::layout::{Layout, Place};
use crate::text::quoted;

const WHY: &str = "it holds a password, which belongs in a credential helper";

/// The copy of each file that [`replace`] has closed. A process launches one run, and is its broker
/// or forks that later.
static SERVED: OnceLock<FxHashMap<BString, BString>> = OnceLock::new();

/// The copy that a broker opens in place of the file at the `real` path, if there is one.
pub(crate) fn copy_of(real: impl FnOnce() -> Option<BString>) -> Option<&'static [u8]> {
    Some(SERVED.get()?.get(&real()?)?)
}

/// Closes the files with a password in the repository of a container whose `/` is `root`. Nothing
/// is written, so git stops there until the password is moved.
pub fn close_passwords(terms: &mut Terms, layout: &Layout, root: BorrowedFd<'_>) {
    let mut scan = Scan::new(Some(root), None);
    for folder in scan.git_folders(layout.workspace()) {
        let has_password = scan.read(&folder.settings());
        for log in logs::with_passwords(&mut scan, &folder, has_password) {
            close(terms, layout, &log.real);
        }
    }
    close_settings(terms, layout, &scan);
}

/// Closes what holds a password among the settings of `folders`, the user and the system. Returns
/// the variables that lead git to the copies.
pub(super) fn replace(
    terms: &mut Terms,
    layout: &Layout,
    scan: &mut Scan<'_>,
    folders: &[GitFolder],
) -> Result<Variables, GitError> {
    let (mut repositories, mut shared) = (Vec::new(), Vec::new());
    for folder in folders {
        let has_password = scan.read(&folder.settings());
        repositories.extend(has_password.then_some(folder));
        for log in logs::with_passwords(scan, folder, has_password) {
            // A run could have pointed `.git` at someone else's repository.
            if log.real.starts_with(layout.workspace()) && log.mask().is_ok() {
                eprintln!("fs-agent: overwrote a password in git's log {}", shown(&log.real));
            } else {
                close(terms, layout, &log.real);
            }
        }
    }
    for (variable, paths) in shared_settings() {
        // Git passes over the usual files if the variable names another, but `cat` does not.
        scan.read(&paths);
        let paths = named(variable).map_or(paths, |path| vec![path]);
        shared.extend(scan.read(&paths).then_some((variable, paths)));
    }
    for (path, _) in
        scan.unsearched.iter().filter(|(_, why)| **why == Unsearched::TooLarge).take(10)
    {
        eprintln!(
            "fs-agent: {} is too large to search for passwords, so it is closed to runs; shorten or \
             remove it outside a run",
            shown(path)
        );
    }
    if repositories.is_empty() && shared.is_empty() {
        close_settings(terms, layout, scan);
        return Ok(Vec::new());
    }

    let before = Confinement::lazy(terms.clone(), layout.clone());
    let is_readable = |file: &SettingsFile| {
        locate(layout, &file.real).is_some_and(|it| before.rights(&it).contains(Rights::READ))
    };
    let is_the_projects = |file: &SettingsFile| {
        is_readable(file) && (!file.is_private || file.real.starts_with(layout.workspace()))
    };
    let mut copies = Copies::default();
    for (variable, paths) in &shared {
        copies.add_file(variable.as_ref(), paths, &Source { scan, may_copy: &is_readable });
    }
    // Where the policy denies the settings themselves, git is not meant to work.
    repositories.retain(|it| scan.files.get(&it.settings()[0]).is_some_and(is_the_projects));
    let source = Source { scan, may_copy: &is_the_projects };
    for folder in &repositories {
        copies.add_repository(folder, &source);
    }
    let files = scan.files.values().filter(|file| file.has_password && is_the_projects(file));
    let served: Vec<_> = files.map(|file| (&file.real, copies.add_as_it_is(file))).collect();
    let closed = close_settings(terms, layout, scan);
    let store = |own: PathBuf| subfolder(&own, "git/v1/settings").and_then(|it| copies.store(&it));
    // Inside another run, the state folder is out of reach.
    let stored = store(own_folder()).or_else(|error| store(temporary_folder()).or(Err(error)));
    let (folder, is_new) = stored.map_err(|error| GitError::Copy(own_folder(), error))?;
    let bytes = |path: &Path| BString::from(path.as_os_str().as_bytes());
    _ = SERVED
        .set(served.iter().map(|(real, name)| (bytes(real), bytes(&folder.join(name)))).collect());
    share(terms, layout, &folder)?;
    for path in closed.iter().filter(|_| is_new) {
        eprintln!(
            "fs-agent: {} holds a password, so it is closed to runs; they get a copy without the \
             password",
            shown(path)
        );
    }
    let variables = shared.iter().map(|(name, _)| (name.into(), folder.join(name).into()));
    Ok(variables.chain([(COPIES.into(), folder.clone().into())]).collect())
}

/// The user's settings files and the system's, each after the variable that replaces them.
fn shared_settings() -> [(&'static str, Vec<PathBuf>); 2] {
    let home = named("HOME");
    let xdg = named("XDG_CONFIG_HOME").or_else(|| Some(home.as_ref()?.join(".config")));
    let user = [xdg.map(|it| it.join("git/config")), home.map(|it| it.join(".gitconfig"))];
    let system = vec!["/etc/gitconfig".into(), "/usr/local/etc/gitconfig".into()];
    [("GIT_CONFIG_GLOBAL", user.into_iter().flatten().collect()), ("GIT_CONFIG_SYSTEM", system)]
}

fn named(variable: &str) -> Option<PathBuf> {
    std::path::absolute(env::var_os(variable)?).ok()
}

/// Closes what has a password or was not searched. Returns the files with a password.
fn close_settings<'a>(terms: &mut Terms, layout: &Layout, scan: &'a Scan<'_>) -> Vec<&'a Path> {
    for (path, why) in &scan.unsearched {
        let why = match why {
            Unsearched::TooLarge => "it is too large to search for git's passwords",
            Unsearched::Unreadable => "it could not be searched for git's passwords",
        };
        locate(layout, path).inspect(|place| terms.close(place, why));
    }
    // Without the line that names it, the next launch would not find the file with the password.
    for place in scan.leading_to_passwords().iter().filter_map(|it| locate(layout, &it.real)) {
        terms.guard(&place);
    }
    let files = scan.files.values().filter(|file| file.has_password);
    let mut paths: Vec<&Path> = files.map(|file| &*file.real).collect();
    paths.sort_unstable();
    paths.dedup();
    for path in &paths {
        close(terms, layout, path);
        // Git writes the next version of the file here.
        close(terms, layout, &path.with_added_extension("lock"));
    }
    paths
}

fn close(terms: &mut Terms, layout: &Layout, path: &Path) {
    locate(layout, path).inspect(|place| terms.close(place, WHY));
}

fn locate(layout: &Layout, path: &Path) -> Option<Place> {
    layout.locate(path.as_os_str().as_bytes())
}

fn shown(path: &Path) -> impl std::fmt::Display {
    quoted(path.as_os_str().as_bytes())
}
