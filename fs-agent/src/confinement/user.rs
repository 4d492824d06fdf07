//! Who is launching a run: their variables and their folders.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::{BStr, BString, ByteSlice};
use fs_common::automaton::Rights;
use rustc_hash::FxHashMap;

use super::links::{Route, resolve};
use super::{defaults, paths};
use crate::policy::Pattern;

/// The user's own policy, which every run merges.
pub(super) const BASELINE: &str = "$XDG_CONFIG_HOME/fs-agent/baseline.toml";
/// Never writable, whatever the policy grants. A later run may have another `XDG_CONFIG_HOME`.
pub(super) const OWN_SETTINGS: &[&str] =
    &["$XDG_CONFIG_HOME/fs-agent", "~/.config/fs-agent", BASELINE];
/// Where coding agents keep their logins and transcripts. They are closed like credential files.
pub(super) const AGENT_STATE: &[&str] = &["~/.claude", "~/.claude.json", "~/.codex", "~/.gemini"];

/// The environment from which the host defaults are worked out.
#[derive(Clone, Debug)]
pub struct User(FxHashMap<OsString, OsString>);

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for User {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl User {
    /// The user of this process.
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }

    pub(super) fn variable(&self, name: &str) -> Option<&BStr> {
        self.0.get(std::ffi::OsStr::new(name)).map(|value| value.as_bytes().as_bstr())
    }

    /// The absolute path that `text` stands for. It may start with `~` or with `$NAME`, and is
    /// `None` if that is not set to an absolute path and has no usual value.
    pub(super) fn expand(&self, text: &[u8]) -> Option<BString> {
        let (first, rest) = text.split_at(text.find_byte(b'/').unwrap_or(text.len()));
        let name = match first {
            b"~" => "HOME",
            [b'$', name @ ..] => name.to_str().ok()?,
            _ => return Some(text.into()),
        };
        let mut path = match self.variable(name).filter(|value| value.starts_with(b"/")) {
            Some(value) => value.to_owned(),
            None => self.expand(usual(name)?.as_bytes())?,
        };
        path.extend_from_slice(rest);
        Some(path)
    }

    /// The path and the wildcard part of an entry of [`defaults`].
    pub(super) fn entry(&self, text: &'static str) -> Option<(BString, &'static [u8])> {
        let slash = text.find('*').and_then(|star| text[..star].rfind('/'));
        let (folder, tail) = slash.map_or((text, ""), |slash| (&text[..slash], &text[slash + 1..]));
        Some((self.expand(folder.as_bytes())?, tail.as_bytes()))
    }

    /// Whether a grant of `right` on the absolute `path` would be on, in or around a credential
    /// file, or could never hold.
    pub fn is_off_limits(&self, path: &[u8], right: Rights) -> bool {
        let sealed = defaults::SEALED.iter().chain(OWN_SETTINGS).filter(|_| right != Rights::READ);
        let mixed = defaults::MIXED.iter().map(|(entry, _)| entry);
        let entries = defaults::CREDENTIALS.iter().chain(AGENT_STATE).chain(mixed).chain(sealed);
        entries.chain(&[defaults::CACHES]).filter_map(|entry| self.entry(entry)).any(
            |(folder, tail)| {
                let Ok(Route { end, .. }) = resolve(paths::path(&folder)) else { return false };
                paths::holds(path, &end) || Pattern::literal(&end).join(tail).covers(path)
            },
        )
    }

    /// `path` with `~` for the home folder.
    pub fn abbreviate(&self, path: &[u8]) -> BString {
        match self.expand(b"~").and_then(|home| resolve(paths::path(&home)).ok()) {
            Some(Route { end, .. }) if end != "/" && paths::holds(&end, path) => {
                [b"~", &path[end.len()..]].concat().into()
            }
            _ => path.into(),
        }
    }

    /// Where the user's own policy would be, which every run merges.
    pub fn baseline_file(&self) -> Option<PathBuf> {
        self.expand_home(BASELINE.as_bytes())
    }

    /// The absolute path that `path` stands for, which may start with `~`.
    pub fn expand_home(&self, path: &[u8]) -> Option<PathBuf> {
        self.expand(path).map(|path| paths::path(&path).into())
    }

    /// Whether `folder` is the home folder, or holds it.
    pub fn is_at_or_above_home(&self, folder: &[u8]) -> bool {
        let home = self.expand(b"~").and_then(|home| resolve(paths::path(&home)).ok());
        home.is_some_and(|home| paths::holds(folder, &home.end))
    }

    /// See [`state_folder`].
    pub fn state_folder(&self) -> Option<PathBuf> {
        self.expand_home(b"$XDG_STATE_HOME/fs-agent")
    }
}

/// Where fs-agent keeps what it must be able to trust, which no run on the host can write. `None`
/// if the user has no home folder.
pub fn state_folder() -> Option<PathBuf> {
    let variable = |name| Some((name, std::env::var_os(name)?));
    ["XDG_STATE_HOME", "HOME"].into_iter().filter_map(variable).collect::<User>().state_folder()
}

/// The value that tools assume for a variable that is not set.
fn usual(name: &str) -> Option<&'static str> {
    Some(match name {
        "XDG_CONFIG_HOME" => "~/.config",
        "XDG_DATA_HOME" => "~/.local/share",
        "XDG_STATE_HOME" => "~/.local/state",
        "XDG_CACHE_HOME" => "~/.cache",
        "CARGO_HOME" => "~/.cargo",
        "RUSTUP_HOME" => "~/.rustup",
        "PYENV_ROOT" => "~/.pyenv",
        "NVM_DIR" => "~/.nvm",
        "VOLTA_HOME" => "~/.volta",
        "GOPATH" => "~/go",
        "NPM_CONFIG_USERCONFIG" => "~/.npmrc",
        _ => return None,
    })
}
