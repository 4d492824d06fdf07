//! The real git, as the front starts it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bstr::{BString, ByteSlice};

use super::copies::ORIGINAL;
use super::scan::Scan;
use super::{COPIES, FRONTS, digest};
use crate::backend::landlock;

/// Keeps git's own folder of programs while `GIT_EXEC_PATH` names the front's.
const EXEC_PATH: &str = "FS_AGENT_GIT_EXEC_PATH";
/// Git's own options that take the next word as their value.
const VALUED: [&str; 7] =
    ["-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source"];

const NAMES: [&str; 4] = ["--name-only", "-z", "--no-renames", "--ignore-submodules"];

fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

fn is_front_folder(folder: &Path) -> bool {
    folder.parent().is_some_and(|parent| parent.ends_with(FRONTS))
}

/// The front's folder, if it is on `PATH`.
pub(super) fn front_folder() -> Option<PathBuf> {
    search_path().into_iter().find(|folder| is_front_folder(folder))
}

/// The folder with the copies of closed settings, if git has to be led to them.
pub(super) fn copies() -> Option<PathBuf> {
    env::var_os(COPIES).map(PathBuf::from)
}

/// The first `git` on `PATH` that is not this program.
pub(super) fn find() -> Option<PathBuf> {
    let folders = search_path().into_iter().filter(|folder| !is_front_folder(folder));
    folders.map(|folder| Path::new(".").join(folder).join("git")).find(|program| {
        rustix::fs::access(program, rustix::fs::Access::EXEC_OK).is_ok()
            && program.is_file()
            && !program.read_link().is_ok_and(|it| env::current_exe().is_ok_and(|own| own == it))
    })
}

/// How many of `words` are git's own options, which stand before the command's name.
pub(super) fn count_options(words: &[OsString]) -> usize {
    let mut count = 0;
    while let Some(word) = words.get(count).filter(|it| it.as_encoded_bytes().starts_with(b"-")) {
        count += if VALUED.iter().any(|valued| word == valued) { 2 } else { 1 };
    }
    count.min(words.len())
}

/// Git, for the repository that a command line is about.
pub(super) struct Git {
    program: PathBuf,
    /// The options before the command's name.
    pub options: Vec<OsString>,
    /// The common folder with the copy of the repository's settings, if those are closed.
    copy: Option<PathBuf>,
}

impl Git {
    /// `makes_repository` is for `init` and `clone`, which ignore the one that they start in.
    pub fn new(program: PathBuf, options: &[OsString], makes_repository: bool) -> Self {
        let copies = copies().filter(|_| !makes_repository);
        let copy = copies.and_then(|copies| Some(copies.join(digest(&git_folder(options)?))));
        let is_served =
            |copy: &Path| landlock::is_enclosed() && File::open(copy.join(ORIGINAL)).is_ok();
        let copy = copy.filter(|copy| copy.exists() && !is_served(copy));
        Self { program, options: options.into(), copy }
    }

    /// Git with no arguments, and without what an outer front has set for another command.
    pub fn bare(&self) -> Command {
        let mut git = Command::new(&self.program);
        if let Some(own) = env::var_os(EXEC_PATH) {
            git.env("GIT_EXEC_PATH", own).env_remove(EXEC_PATH);
        }
        let is_a_copy = |folder: OsString| {
            env::var_os(COPIES).is_some_and(|copies| Path::new(&folder).starts_with(copies))
        };
        if let Some(copy) = &self.copy {
            git.env("GIT_COMMON_DIR", copy);
        } else if env::var_os("GIT_COMMON_DIR").is_some_and(is_a_copy) {
            git.env_remove("GIT_COMMON_DIR");
        }
        git
    }

    /// Has the hooks, aliases and other commands that `git` starts find the front too. Git puts its
    /// folder of programs first on their `PATH`, so the front's folder takes that place.
    pub fn keep_front_first(&self, git: &mut Command) -> Option<()> {
        let front = front_folder()?;
        let own = env::var_os(EXEC_PATH).or_else(|| {
            let said = self.bare().arg("--exec-path").output().ok()?.stdout;
            Some(OsString::from_vec(said.strip_suffix(b"\n")?.into()))
        })?;
        let others = search_path().into_iter().filter(|it| *it != front && *it != own);
        let path = env::join_paths([own.clone().into()].into_iter().chain(others)).ok()?;
        git.env("PATH", path).env("GIT_EXEC_PATH", front).env(EXEC_PATH, own);
        Some(())
    }

    /// A command whose output is to be read.
    pub fn query(&self, words: &[&str], more: &[&OsStr]) -> Command {
        let mut git = self.bare();
        git.args(&self.options).args(["-c", "core.quotePath=false"]).args(words).args(more);
        git.env("LC_ALL", "C").stdin(Stdio::null()).stderr(Stdio::null());
        git
    }

    /// What a command prints, if it succeeds.
    pub fn output(&self, words: &[&str], more: &[&OsStr]) -> Option<Vec<u8>> {
        let done = self.query(words, more).output().ok()?;
        done.status.success().then_some(done.stdout)
    }

    /// The one line that a command prints, if it succeeds.
    pub fn line(&self, words: &[&str], more: &[&OsStr]) -> Option<OsString> {
        let said = self.output(words, more)?;
        Some(OsString::from_vec(said.strip_suffix(b"\n").unwrap_or(&said).into()))
    }

    /// The names that a command prints, each ended by NUL. None if it fails.
    pub fn names(&self, words: &[&str], more: &[&OsStr]) -> Vec<BString> {
        let said = self.output(words, more).unwrap_or_default();
        said.split_str("\0").filter(|name| !name.is_empty()).map(Into::into).collect()
    }

    pub fn differences(
        &self,
        words: &[&str],
        sides: &[&OsStr],
        paths: &[OsString],
    ) -> Vec<BString> {
        let paths = paths.iter().map(OsString::as_os_str);
        let more: Vec<_> = sides.iter().copied().chain(["--".as_ref()]).chain(paths).collect();
        self.names(&[words, &NAMES].concat(), &more)
    }

    pub fn between(&self, from: &OsStr, to: &OsStr) -> Vec<BString> {
        self.differences(&["diff-tree", "-r"], &[from, to], &[])
    }

    /// The files that differ from `tree`, or from the index.
    pub fn edited(&self, tree: Option<&OsStr>, paths: &[OsString]) -> Vec<BString> {
        // Otherwise a file counts whose times alone have changed.
        self.output(&["update-index", "-q", "--unmerged", "--refresh"], &[]);
        let command = if tree.is_some() { "diff-index" } else { "diff-files" };
        self.differences(&[command], tree.as_slice(), paths)
    }

    pub fn staged(&self, paths: &[OsString]) -> Vec<BString> {
        self.differences(&["diff-index", "--cached"], &["HEAD".as_ref()], paths)
    }

    /// The folder that paths on the command line start from.
    pub fn folder(&self) -> PathBuf {
        start_folder(&self.options)
    }
}

fn start_folder(options: &[OsString]) -> PathBuf {
    let moves = options.windows(2).filter(|pair| pair[0] == "-C");
    moves.fold(".".into(), |folder: PathBuf, pair| folder.join(&pair[1]))
}

/// The real path of the git folder that git will use. Git cannot be asked, since it would stop at
/// the closed settings.
pub(super) fn git_folder(options: &[OsString]) -> Option<PathBuf> {
    let (scan, folder) = (Scan::new(None, None), start_folder(options).canonicalize().ok()?);
    let apart = options.windows(2).rfind(|pair| pair[0] == "--git-dir").map(|it| it[1].clone());
    let joined = options.iter().find_map(|it| it.as_encoded_bytes().strip_prefix(b"--git-dir="));
    let named = apart.or(joined.map(|it| super::as_path(it).into())).or(env::var_os("GIT_DIR"));
    if let Some(named) = named {
        return scan.git_folder(&folder.join(named));
    }
    folder.ancestors().find_map(|above| {
        let is_one = || above.join("HEAD").is_file() && above.join("objects").is_dir();
        scan.git_folder(&above.join(".git")).or_else(|| is_one().then(|| above.into()))
    })
}
