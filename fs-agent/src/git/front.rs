//! This program under the name `git`. It starts the real git, unless the command would have to change
//! a file that the run cannot write: git would change the others, and leave the work half done.
//!
//! It enforces nothing. A run that goes round it is refused the same files.

use std::env;
use std::ffi::OsString;
use std::fmt::{Display, Write};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context as _, Result, bail};
use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use fs_common::rules::Operation;

use super::arguments::Arguments;
use super::as_path;
use super::edits::Edits;
use super::real::{self, Git};
use super::touched::{COMMANDS, Forecast};
use crate::client::enclosing;
use crate::confinement::Confinement;
use crate::launch;
use crate::layout::Layout;
use crate::text::quoted;

/// Git's own status when it gives up.
const FATAL: u8 = 128;
const LISTED_MAX: usize = 20;
const ALIASES_MAX: usize = 8;

/// Commands that leave the changes to other git commands, or run hooks that set edits aside.
const DELEGATING: [&str; 5] = ["commit", "push", "pull", "bisect", "submodule"];
/// Commands that would start `git gc` when they are done.
const STARTING_GC: [&str; 6] = ["commit", "merge", "rebase", "am", "fetch", "pull"];
/// Frequent commands that need no check, and for which no alias needs to be looked up.
#[rustfmt::skip]
const PLAIN: &[&str] = &[
    "add", "blame", "branch", "cat-file", "check-attr", "check-ignore", "clone", "commit-tree",
    "config", "describe", "diff", "diff-files", "diff-index", "diff-tree", "fetch", "for-each-ref",
    "fsck", "grep", "hash-object", "index-pack", "init", "log", "ls-files", "ls-remote",
    "ls-tree", "merge-base", "mv", "pack-objects", "reflog", "remote", "rev-list",
    "rev-parse", "shortlog", "show", "show-ref", "status", "symbolic-ref", "tag", "unpack-objects",
    "update-index", "update-ref", "var", "version", "worktree", "write-tree",
];

/// Acts as the front, if the program was started under the name `git`.
pub fn main() -> Option<ExitCode> {
    let mut words = env::args_os();
    Path::new(&words.next()?).file_name().filter(|name| *name == "git")?;
    Some(run(&words.collect::<Vec<_>>()).unwrap_or_else(|error| {
        eprintln!("fs-agent: {error:#}");
        FATAL.into()
    }))
}

/// How a command that has passed the check is started.
enum Start {
    /// As it is, but with this copy of its standard input if that has been read.
    Plain(Option<File>),
    /// The git commands that it starts need checks of their own.
    Delegating,
    /// The same, and its hook may lose these edits.
    Watched(Edits),
    /// Not at all: it only tidies the objects, which the run may not remove.
    Skipped,
}

fn run(words: &[OsString]) -> Result<ExitCode> {
    let program = real::find().context("there is no git on PATH")?;
    let (options, command) = words.split_at(real::count_options(words));
    let is = |name: &str| command.first().is_some_and(|first| first == name);
    let mut git = Git::new(program, options, is("init") || is("clone"));
    let mut real = git.bare();
    let start = check(&mut git, command.into())?;
    // Git starts itself for each submodule, and that one needs another copy of the settings.
    let has_copies = real::copies().is_some() && !command.is_empty() && !is("subtree");
    if has_copies || matches!(start, Start::Delegating | Start::Watched(_)) {
        git.keep_front_first(&mut real);
    }
    if STARTING_GC.iter().any(|name| is(name)) {
        real.args(["-c", "gc.auto=0"]);
    }
    super::placeholders::offer(&mut real, options, command);
    real.args(words);
    match start {
        Start::Watched(edits) => return watch(&git, real, &edits),
        Start::Skipped => return Ok(ExitCode::SUCCESS),
        Start::Plain(Some(input)) => _ = real.stdin(input),
        Start::Plain(None) | Start::Delegating => {}
    }
    Err(real.exec()).context("cannot run git")
}

fn watch(git: &Git, mut commit: Command, edits: &Edits) -> Result<ExitCode> {
    let status = commit.status().context("cannot run git")?;
    let restored = edits.restore(git, status.success()).with_context(|| {
        format!(
            "the hook may have lost edits; `git restore -s {} FILE` brings one back",
            edits.id()
        )
    })?;
    if !restored.is_empty() {
        eprintln!(
            "fs-agent: the hook set edits aside, and stopped at an edited file that this run cannot \
             write. The edits to these files have been put back:\n{}",
            listed(restored.iter().map(quoted)).trim_end()
        );
    }
    Ok(launch::pass_on(status))
}

/// Fails if `command` cannot be whole.
fn check(git: &mut Git, mut command: Vec<OsString>) -> Result<Start> {
    for _ in 0..ALIASES_MAX {
        let Some(name) = command.first().and_then(|name| name.to_str()) else { break };
        if PLAIN.contains(&name) {
            break;
        } else if matches!(name, "gc" | "prune" | "repack" | "maintenance") {
            return Ok(tidying(git, name, &command[1..]));
        } else if DELEGATING.contains(&name) {
            if name != "commit" || !has_edits_at_risk(git) {
                return Ok(Start::Delegating);
            }
            return Edits::record(git).map(Start::Watched).context(
                "`git commit` was not started, because its hook could lose the uncommitted edits, \
                 and they cannot be recorded first",
            );
        } else if let Some((_, valued)) = COMMANDS.iter().find(|(known, _)| *known == name) {
            let mut forecast = Forecast::new(git, &command[1..], valued);
            let files = forecast.files(name).context("cannot read the command's input")?;
            if let Some(list) = unwritable(git, files) {
                bail!(
                    "`git {name}` was not started, because it would have to change files that this \
                     run cannot write:\n{list}{}, or ask the user to run the command outside the run",
                    advice(name)
                );
            }
            return Ok(Start::Plain(forecast.rewound_input()?));
        }
        let Some(alias) = git.line(&["config", &format!("alias.{name}")], &[]) else { break };
        if alias.as_bytes().starts_with(b"!") {
            return Ok(Start::Delegating);
        }
        let unquoted = |word: &[u8]| as_path(word.trim_with(|it| "\"'".contains(it))).into();
        let expanded: Vec<OsString> = alias.as_bytes().fields().map(unquoted).collect();
        let (options, rest) = expanded.split_at(real::count_options(&expanded));
        git.options.extend_from_slice(options);
        command.splice(..1, rest.iter().cloned());
    }
    Ok(Start::Plain(None))
}

/// Scripts call `git gc` as a matter of course, and nothing depends on it.
fn tidying(git: &Git, command: &str, words: &[OsString]) -> Start {
    let arguments = Arguments::parse(words, "");
    let removes = match command {
        "repack" => arguments.has("-d"),
        "maintenance" => arguments.operands.first().is_some_and(|it| *it == "run"),
        _ => !arguments.has("-n --dry-run"),
    };
    let is_refused = || {
        // The lock is read-only wherever the objects may only be added to.
        let objects = git.line(&["rev-parse", "--git-path", "objects"], &[])?;
        let lock = git.folder().join(objects).canonicalize().ok()?.with_file_name("gc.pid.lock");
        unwritable_from(Path::new("/"), vec![lock.as_os_str().as_bytes().into()])
    };
    if !removes || arguments.has("-h --help") || is_refused().is_none() {
        return Start::Plain(None);
    }
    if !arguments.has("-q --quiet --auto") {
        eprintln!(
            "fs-agent: `git {command}` is skipped, because a run cannot remove git's objects"
        );
    }
    Start::Skipped
}

/// Whether there is a hook, and an uncommitted edit to a file that cannot be written.
fn has_edits_at_risk(git: &Git) -> bool {
    let hook = git.line(&["rev-parse", "--git-path", "hooks/pre-commit"], &[]);
    hook.is_some_and(|hook| git.folder().join(hook).exists())
        && unwritable(git, [git.staged(&[]), git.edited(None, &[])].concat()).is_some()
}

/// A list of those `files` that the run cannot write, each with the rule, if there are any.
fn unwritable(git: &Git, files: Vec<BString>) -> Option<String> {
    files.first()?;
    unwritable_from(git.line(&["rev-parse", "--show-toplevel"], &[])?.as_ref(), files)
}

fn unwritable_from(top: &Path, mut files: Vec<BString>) -> Option<String> {
    let runs = enclosing().unwrap_or_else(|error| {
        eprintln!("fs-agent: this git command is not checked first: {error}");
        Vec::new()
    });
    let runs = runs.into_iter().filter_map(|run| {
        Some(Confinement::lazy(run.terms, Layout::here(run.workspace.as_ref()).ok()?))
    });
    let runs: Vec<_> = runs.collect();
    files.sort_unstable();
    files.dedup();
    let refusal = |file: &BString| {
        let path = without_dots(&top.join(as_path(file)));
        runs.iter().find_map(|run| {
            let place = run.layout().locate(path.as_os_str().as_bytes())?;
            (!run.rights(&place).contains(Rights::WRITE)).then_some((run, place))
        })
    };
    let refused: Vec<_> = files.iter().filter_map(|it| Some((it, refusal(it)?))).collect();
    let lines = refused.iter().map(|(file, (run, place))| {
        format!("{}: {}", quoted(file), run.explain(Operation::Write, place))
    });
    (!refused.is_empty()).then(|| listed(lines))
}

fn listed(lines: impl ExactSizeIterator<Item = impl Display>) -> String {
    let (mut list, more) = (String::new(), lines.len().saturating_sub(LISTED_MAX));
    lines.take(LISTED_MAX).for_each(|line| _ = writeln!(list, "  {line}"));
    if more > 0 {
        _ = writeln!(list, "  and {more} more");
    }
    list
}

fn advice(command: &str) -> &'static str {
    match command {
        "clean" => "leave them out with `-e NAME`",
        // Only a hook of `git commit` has this variable.
        _ if env::var_os("GIT_INDEX_FILE").is_some() => {
            "a hook cannot set their edits aside, so stage those with `git add`"
        }
        _ => "name only other files",
    }
}

fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, part| {
        if part == Component::ParentDir {
            path.pop();
        } else {
            path.push(part);
        }
        path
    })
}
