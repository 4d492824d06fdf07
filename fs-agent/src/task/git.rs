//! Runs git on a repository that an agent may have written, without running anything of its.
//!
//! Git takes its settings, hooks and attributes from the *common folder*. It is given one of ours,
//! which links to the repository's objects and references and to nothing else. So no filter, merge
//! driver or monitor is defined. No command is run where it could enter a submodule, and should one
//! do so all the same, [`SETTINGS`] and [`OFFLINE`] hold there too.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Output};

use bstr::{BString, ByteSlice};

use super::TaskError;
use super::error::at;
use super::process::{self, Ended, holding};

/// The settings that only say how files are stored, or who is committing.
const HARMLESS: &str = r"^(user\.(name|email)|extensions\.(objectformat|refstorage)|core\.(autocrlf|eol|filemode|symlinks|excludesfile|sharedrepository))$";
const SHARED: [&str; 6] = ["objects", "refs", "packed-refs", "logs", "shallow", "info/exclude"];
/// These outrank the settings of any repository.
const SETTINGS: [(&str, &str); 2] = [("core.hooksPath", "/dev/null"), ("core.fsmonitor", "false")];
/// For an object that is missing, git would run whatever a repository names as the way to fetch it.
const OFFLINE: [(&str, &str); 2] = [("GIT_ALLOW_PROTOCOL", ""), ("GIT_NO_LAZY_FETCH", "1")];

/// Git, for one index and the folder that it describes.
#[derive(Clone, Debug)]
pub(super) struct Git {
    pub common: PathBuf,
    /// Holds the index and `HEAD`.
    pub own: PathBuf,
    pub top: PathBuf,
    /// An index in place of its own.
    pub index: Option<PathBuf>,
    /// Where files wait that are on their way into a checkout. It is on the same filesystem.
    pub spool: PathBuf,
}

impl Git {
    /// Makes the common folder for the repository in `self.own`.
    pub fn prepare(&self) -> Result<(), TaskError> {
        let info = self.common.join("info");
        fs::create_dir_all(&info).map_err(at(info))?;
        for name in SHARED {
            let link = self.common.join(name);
            _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(self.own.join(name), &link).map_err(at(link))?;
        }
        // Reading settings runs none of them.
        let mut query = Command::new("git");
        query.env("GIT_DIR", &self.own).envs(OFFLINE).args([
            "config",
            "-z",
            "--get-regexp",
            HARMLESS,
        ]);
        let found = query.output().map_err(at("git"))?.stdout;
        let mut config = BString::from(
            "[core]\nrepositoryformatversion = 1\ncommitGraph = false\n\
             fsync = committed\n[user]\nname = fs-agent\nemail = fs-agent@localhost\n",
        );
        for (key, value) in fields(&found).filter_map(|field| field.split_once_str("\n")) {
            if key == b"extensions.refstorage" && value != b"files" {
                let why = "with reftable, a task cannot be kept to one branch";
                return Err(TaskError::Unsupported(self.own.clone(), why));
            }
            let value = value.replace("\\", "\\\\").replace("\"", "\\\"").replace("\n", " ");
            config.extend([b"[", &key.replace(".", "]\n")[..], b" = \"", &value, b"\"\n"].concat());
        }
        let path = self.common.join("config");
        fs::write(&path, config).map_err(at(path))
    }

    fn run(&self, words: &[&str], input: File) -> Result<Ended, TaskError> {
        let is_passed = |name: &OsStr| {
            let name = name.as_encoded_bytes();
            !name.starts_with(b"GIT_")
                || name.starts_with(b"GIT_AUTHOR_")
                || name.starts_with(b"GIT_COMMITTER_")
        };
        let mut git = Command::new("git");
        git.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_passed(name)));
        git.env("GIT_DIR", &self.own).env("GIT_COMMON_DIR", &self.common);
        git.env("GIT_WORK_TREE", &self.top)
            .envs(self.index.iter().map(|it| ("GIT_INDEX_FILE", it)));
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
        git.env("GIT_NO_REPLACE_OBJECTS", "1").env("GIT_LITERAL_PATHSPECS", "1");
        git.envs(OFFLINE).env("GIT_CONFIG_COUNT", SETTINGS.len().to_string());
        for (index, (key, value)) in SETTINGS.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{index}"), key);
            git.env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        git.args(words).current_dir(&self.top);
        let ended = process::run(git, input).map_err(at("git"))?;
        ended.ok_or_else(|| TaskError::Stalled(words[0].into(), self.top.clone()))
    }

    /// Runs a command, whatever its status.
    pub fn attempt(&self, words: &[&str], input: &[u8]) -> Result<Output, TaskError> {
        self.run(words, holding(input).map_err(at("git"))?)?.output().map_err(at("git"))
    }

    /// Runs a command that must succeed, and leaves its output unread.
    pub fn stream(&self, words: &[&str], input: File) -> Result<Ended, TaskError> {
        match self.run(words, input)? {
            ended if ended.status.success() => Ok(ended),
            failed => Err(TaskError::Git(words[0].into(), failed.stderr)),
        }
    }

    /// The output of a command that must succeed.
    pub fn feed(&self, words: &[&str], input: &[u8]) -> Result<Vec<u8>, TaskError> {
        let ended = self.stream(words, holding(input).map_err(at("git"))?)?;
        Ok(ended.output().map_err(at("git"))?.stdout)
    }

    /// The one line that a command prints.
    pub fn line(&self, words: &[&str]) -> Result<String, TaskError> {
        Ok(self.feed(words, b"")?.trim_ascii().to_str_lossy().into())
    }

    /// The line of a command that says no with the status 1.
    pub fn ask(&self, words: &[&str]) -> Result<Option<String>, TaskError> {
        let Output { status, stdout, stderr } = self.attempt(words, b"")?;
        match status.code() {
            Some(0) => Ok(Some(stdout.trim_ascii().to_str_lossy().into())),
            Some(1) => Ok(None),
            _ => Err(TaskError::Git(words[0].into(), stderr)),
        }
    }

    /// The names that a command prints, each ended by NUL.
    pub fn names(&self, words: &[&str]) -> Result<Vec<BString>, TaskError> {
        Ok(fields(&self.feed(words, b"")?).map(BString::from).collect())
    }

    /// Brings the index into line with the files at `paths`.
    pub fn stage<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a BString>,
        options: &[&str],
    ) -> Result<(), TaskError> {
        let input: Vec<u8> =
            paths.into_iter().flat_map(|it| it.iter().chain(b"\0")).copied().collect();
        if input.is_empty() {
            return Ok(());
        }
        let words =
            [&["update-index", "--add", "--remove", "--replace"], options, &["-z", "--stdin"]];
        self.feed(&words.concat(), &input).map(drop)
    }

    /// The path of a file that git names.
    pub fn path(&self, name: &[u8]) -> PathBuf {
        self.top.join(OsStr::from_bytes(name))
    }
}

pub(super) fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|field| !field.is_empty())
}
