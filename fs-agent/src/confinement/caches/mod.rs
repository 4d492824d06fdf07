//! Package caches that belong to one workspace, so that a run cannot poison anyone else's.

mod cargo;
mod folder;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};

pub(super) use self::folder::Folder;
use super::links::Links;
use super::{TermsError, User, defaults, paths, settings};
use crate::layout::Layout;

/// Names the caches of the run that this process is in. A child run shares them, since it could
/// not write any others.
const INHERITED: &str = "FS_AGENT_CACHE";
const NAME_LENGTH: usize = 16;

/// The variables that move a tool's cache, and its folder among the private ones.
const VARIABLES: &[(&str, &str)] = &[
    ("XDG_CACHE_HOME", "xdg"),
    ("PIP_CACHE_DIR", "pip"),
    ("UV_CACHE_DIR", "uv"),
    ("npm_config_cache", "npm"),
    ("NPM_CONFIG_CACHE", "npm"),
    ("YARN_CACHE_FOLDER", "yarn"),
    ("BUN_INSTALL_CACHE_DIR", "bun"),
    ("GOPATH", "go"),
    ("GOMODCACHE", "go/pkg/mod"),
    ("GOCACHE", "go-build"),
    ("CCACHE_DIR", "ccache"),
];

/// Names the user's own `CARGO_HOME` to a child run, which must be able to read the crates in it.
const USERS_CARGO_HOME: &str = "FS_AGENT_CARGO_HOME";

#[derive(Clone, Debug)]
pub(super) struct Caches {
    /// The folder that holds the caches of all workspaces. It has no links in it.
    parent: BString,
    folder: BString,
    /// `None` if they are inherited, and so are ready.
    setup: Option<Setup>,
}

/// What a run could do with one of the user's own files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exposure {
    /// It could write there, or redirect the path. A copy might then be of any file at all.
    Writable,
    /// The policy denies it, or something in it. A copy would get round that.
    Denied,
    /// Neither.
    Sound,
}

/// What the caches are filled from.
#[derive(Clone, Debug, Default)]
struct Setup {
    workspace: PathBuf,
    cargo_home: Option<BString>,
    /// The entries of [`defaults::MIXED`] that may be copied.
    settings: Vec<(BString, &'static [&'static str])>,
    /// The run may write the user's `CARGO_HOME`, so it needs no other.
    shares_cargo_home: bool,
}

impl Setup {
    /// The user's files and folders that a run gets only as copies.
    fn needed_copies(&self) -> impl Iterator<Item = &Path> {
        let cargo = self.cargo_home.iter().map(|home| paths::path(home)).filter(|it| it.is_dir());
        let files = self.settings.iter().map(|(file, _)| paths::path(file));
        cargo.chain(files.filter(|file| settings::holds_secrets(&settings::read(file))))
    }
}

/// The run goes on, since its command may be the one that frees the disk.
fn warn_of_missing_copy(source: &Path, caches: &Path, error: &io::Error) {
    let [source, caches] = [source, caches].map(|path| crate::text::quoted(paths::bytes(path)));
    // If stderr is on the same full disk, there is nobody to tell.
    _ = writeln!(
        io::stderr(),
        "fs-agent: cannot copy {source} for the run: {error}; tools may lack its settings, such as \
         a private registry, until {caches} can be written"
    );
}

impl User {
    /// The folder that holds the package caches of all this user's workspaces.
    pub fn caches(&self) -> PathBuf {
        // Containers give a user who has no home folder `/` for one.
        let usual = self.expand(defaults::CACHES.as_bytes()).filter(|p| !p.starts_with(b"//."));
        let homeless = || format!("/tmp/fs-agent-cache-{}/v1", rustix::process::getuid().as_raw());
        paths::path(&usual.unwrap_or_else(|| homeless().into())).into()
    }

    /// The parent and the name of a workspace's folder, which a run around this one has put in `variable`.
    pub(super) fn inherited_folder(&self, variable: &str) -> Option<(&[u8], &[u8])> {
        self.variable(variable)?.rsplit_once_str("/").filter(|(parent, name)| {
            parent.starts_with(b"/")
                && name.len() == NAME_LENGTH
                && name.iter().all(u8::is_ascii_hexdigit)
        })
    }
}

/// The name of a folder that belongs to the workspace.
pub(super) fn workspace_name(layout: &Layout) -> String {
    paths::digest(paths::workspace(layout))[..NAME_LENGTH].into()
}

impl Caches {
    pub fn new(user: &User, layout: &Layout, links: &mut Links<'_>) -> Result<Self, TermsError> {
        if let Some((parent, name)) = user.inherited_folder(INHERITED) {
            let parent = links.route(parent)?.end;
            return Ok(Self { folder: paths::join(&parent, name), parent, setup: None });
        }
        let parent = links.route(paths::bytes(&user.caches()))?.end;
        let name = workspace_name(layout);
        let setup = Setup { workspace: layout.workspace().into(), ..Setup::default() };
        Ok(Self { folder: paths::join(&parent, name), parent, setup: Some(setup) })
    }

    /// Chooses which of the user's files to fill the caches from. The launcher copies them with
    /// all of its own rights, so only sound ones will do.
    pub fn plan(&mut self, user: &User, mut exposure: impl FnMut(&[u8]) -> Exposure) {
        let Some(setup) = &mut self.setup else { return };
        let mut is = |path: &[u8], wanted| exposure(path) == wanted;
        let cargo_home = user.expand(b"$CARGO_HOME");
        setup.shares_cargo_home =
            cargo_home.as_ref().is_some_and(|home| is(home, Exposure::Writable));
        setup.cargo_home = cargo_home.filter(|home| {
            cargo::SOURCES.iter().all(|name| is(&paths::join(home, name), Exposure::Sound))
        });
        for &(entry, variables) in defaults::MIXED.iter().filter(|(_, to)| !to.is_empty()) {
            let path = user.expand(entry.as_bytes()).filter(|path| is(path, Exposure::Sound));
            setup.settings.extend(path.map(|path| (path, variables)));
        }
    }

    pub fn parent(&self) -> &[u8] {
        &self.parent
    }

    pub fn folder(&self) -> &[u8] {
        &self.folder
    }

    /// If the folder cannot be made there are no variables, and tools are refused their usual
    /// caches. Settings and downloads that cannot be copied are named on stderr.
    pub fn prepare(&self) -> Vec<(OsString, OsString)> {
        let Some(setup) = &self.setup else { return Vec::new() };
        let path = paths::path(&self.folder);
        let folder = match Folder::own(path) {
            Ok(folder) => folder,
            Err(error) => {
                setup.needed_copies().for_each(|source| warn_of_missing_copy(source, path, &error));
                return Vec::new();
            }
        };
        let mut variables = vec![(INHERITED, path.to_owned())];
        variables.extend(VARIABLES.iter().map(|&(name, to)| (name, path.join(to))));
        variables.extend((!setup.shares_cargo_home).then(|| ("CARGO_HOME", path.join("cargo"))));
        if let Some(home) = setup.cargo_home.as_ref().map(|home| paths::path(home)) {
            if let Err(error) = cargo::fill(&folder, home, &setup.workspace) {
                warn_of_missing_copy(home, path, &error);
            }
            variables.push((USERS_CARGO_HOME, home.into()));
        }
        for (file, names) in &setup.settings {
            let (text, copy) = (settings::read(paths::path(file)), names[0].to_lowercase());
            if !settings::holds_secrets(&text) {
                continue;
            }
            match folder.ensure(copy.as_ref(), &settings::without_secrets(&text)) {
                Ok(()) => variables.extend(names.iter().map(|&name| (name, path.join(&copy)))),
                Err(error) => warn_of_missing_copy(paths::path(file), path, &error),
            }
        }
        variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
    }
}
