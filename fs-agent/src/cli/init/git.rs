//! Finds the files of a working tree that this repository runs, or takes settings from.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bstr::ByteSlice;

use super::literal;
use crate::confinement::resolve;

/// The settings whose value is a path.
const PATHS: &str = r"^(core\.hookspath|include(if\..*)?\.path)$";
/// The settings whose value is a command line.
const COMMANDS: &str = concat!(
    r"^(filter\..*\.(clean|smudge|process)|merge\..*\.driver|diff\..*\.(textconv|command)",
    r"|diff\.external|credential\.(.*\.)?helper|hook\..*\.command|(diff|merge)tool\..*\.(cmd|path)",
    r"|core\.(fsmonitor|editor|pager|sshcommand|askpass|gitproxy|alternaterefscommand)|pager\..*",
    r"|sequence\.editor|gpg\.(.*\.)?program|interactive\.difffilter|trailer\..*\.(cmd|command)",
    r"|remote\..*\.(uploadpack|receivepack)|submodule\..*\.update|alias\..*)$"
);

/// Patterns for the hooks, scripts and included settings that lie in `workspace`, outside
/// `.git/hooks`.
pub(super) fn trusted_files(workspace: &Path) -> BTreeSet<String> {
    // Git runs its hooks and helpers from the top of the working tree, which may be further up.
    let top = git(workspace, &["rev-parse", "--show-toplevel"]);
    let top = top.strip_suffix(b"\n").map_or(workspace, path);
    let usual = top.join(".git/hooks");
    let mut paths = Vec::new();
    for Setting { file, key, value } in settings(top, "--type=path", PATHS) {
        let base = if key.starts_with(b"include") { file.parent().unwrap_or(top) } else { top };
        paths.push(base.join(path(&value)));
    }
    // A hook is often a link to a tracked script.
    let hooks = paths.iter().chain([&usual]).filter_map(|folder| folder.read_dir().ok());
    let links = hooks.flatten().flatten().map(|hook| hook.path()).filter(|hook| hook.is_symlink());
    paths.extend(links.collect::<Vec<_>>());
    for Setting { key, value, .. } in settings(top, "--no-type", COMMANDS) {
        if !key.starts_with(b"alias.") || value.starts_with(b"!") {
            paths.extend(scripts(&value, top));
        }
    }
    // Each link on the way counts, or a run could point it elsewhere.
    let routes = paths.iter().filter_map(|path| resolve(path).ok());
    let names = routes.flat_map(|route| route.links.into_iter().chain([route.end]));
    let pattern = |name: &[u8]| {
        let real = Some(path(name)).filter(|real| !real.starts_with(&usual))?;
        let inner = real.strip_prefix(workspace).ok()?.as_os_str().as_bytes();
        (!inner.is_empty()).then(|| format!("./{}", literal(inner)))
    };
    names.filter_map(|name| pattern(&name)).collect()
}

/// The files that a command line may run. It is not parsed as a shell would: each word, and each
/// quoted part, counts if there is such a file.
fn scripts(line: &[u8], top: &Path) -> Vec<PathBuf> {
    let line = line.strip_prefix(b"!").unwrap_or(line);
    let words = || line.fields_with(|char| char.is_whitespace() || "\"'`;&|<>()}=".contains(char));
    let quoted = line.fields_with(|char| "\"'".contains(char));
    let home = std::env::home_dir().unwrap_or_default();
    let places = |word: &[u8]| {
        let (first, rest) = word.split_once_str("/").unwrap_or((b"", word));
        match first {
            b"~" | b"$HOME" => vec![home.join(path(rest))],
            // What stands before the slash, such as `$PWD` or `$(git rev-parse --show-toplevel)`.
            [] | [b'$', ..] => vec![top.join(path(word)), top.join(path(rest))],
            _ => vec![top.join(path(word))],
        }
    };
    let mut files: Vec<_> =
        words().chain(quoted).flat_map(places).filter(|it| it.is_file()).collect();
    // A run could make the program, if it is missing.
    let is_relative = |word: &&[u8]| word.contains(&b'/') && !matches!(word[0], b'~' | b'$');
    let program = words().next().filter(is_relative).map(|word| top.join(path(word)));
    files.extend(program.filter(|file| !file.exists() && !line.starts_with(b"\"")));
    files
}

struct Setting {
    file: PathBuf,
    key: Vec<u8>,
    value: Vec<u8>,
}

/// The settings whose names match `keys`. `git config` runs no hook or helper.
fn settings(top: &Path, kind: &str, keys: &str) -> Vec<Setting> {
    let output = git(top, &["config", "--null", "--show-origin", kind, "--get-regexp", keys]);
    let fields: Vec<_> = output.split_str("\0").collect();
    let setting = |&[origin, setting]: &[&[u8]; 2]| {
        let (key, value) = setting.split_once_str("\n")?;
        let file = top.join(path(origin.strip_prefix(b"file:")?));
        Some(Setting { file, key: key.into(), value: value.into() })
    };
    fields.as_chunks().0.iter().filter_map(setting).collect()
}

/// What git prints, which is nothing if it fails or is not installed.
fn git(folder: &Path, arguments: &[&str]) -> Vec<u8> {
    output(folder, arguments).unwrap_or_default()
}

/// What git prints, if it succeeds.
fn output(folder: &Path, arguments: &[impl AsRef<OsStr>]) -> Option<Vec<u8>> {
    let mut git = Command::new("git");
    git.args(arguments).current_dir(folder).env("GIT_NO_LAZY_FETCH", "1").stderr(Stdio::null());
    git.output().ok().filter(|output| output.status.success()).map(|output| output.stdout)
}

/// Whether `passes` holds for the staged version of `file` and for each that a commit or a stash
/// has. False if git cannot tell, or if there are too many.
pub(super) fn all_versions(file: &Path, passes: impl Fn(&[u8]) -> bool) -> bool {
    const VERSIONS_MAX: usize = 500;
    const LOG: &str = "--literal-pathspecs log --all --reflog --full-history --root -m --raw --format= \
                       --no-abbrev --no-renames --no-follow --no-color --no-show-signature --";
    let (Some(folder), Some(name)) = (file.parent(), file.file_name()) else { return false };
    let arguments: Vec<_> = LOG.split(' ').map(OsStr::new).chain([name]).collect();
    let Some(log) = output(folder, &arguments) else { return false };
    let staged = [b":./", name.as_bytes()].concat();
    // A line has two modes, then the old and the new object. Zeros stand for no file.
    let objects = log.lines().flat_map(|line| line.fields().skip(2).take(2));
    let objects = objects.filter(|id| id.iter().any(|&digit| digit != b'0'));
    let objects: BTreeSet<_> = objects.chain([&staged[..]]).collect();
    objects.len() <= VERSIONS_MAX
        && objects.iter().all(|id| {
            let arguments = ["cat-file".as_ref(), "blob".as_ref(), OsStr::from_bytes(id)];
            output(folder, &arguments).is_some_and(|text| passes(&text))
        })
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
