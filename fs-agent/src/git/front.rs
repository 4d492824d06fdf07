//! This program under the name `git`. It starts the real git, unless the command would have to change
//! a file that the run cannot write: git would change the others, and leave the work half done.
//!
//! It enforces nothing. A run that goes round it is refused the same files.

use std::env;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail};
use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use fs_common::rules::Operation;

use super::real::{self, Git};
use super::touched::{COMMANDS, Forecast};
use super::{COPIES, as_path};
use crate::client::enclosing;
use crate::confinement::Confinement;
use crate::layout::Layout;
use crate::text::quoted;

/// Git's own status when it gives up.
const FATAL: u8 = 128;
const LISTED_MAX: usize = 20;
const ALIASES_MAX: usize = 8;

/// Commands that leave the changes to other git commands, or run hooks that set edits aside.
const DELEGATING: [&str; 5] = ["commit", "push", "pull", "bisect", "submodule"];
/// Frequent commands that need no check, and for which no alias needs to be looked up.
#[rustfmt::skip]
const PLAIN: &[&str] = &[
    "add", "blame", "branch", "cat-file", "check-attr", "check-ignore", "clone", "commit-tree",
    "config", "describe", "diff", "diff-files", "diff-index", "diff-tree", "fetch", "for-each-ref",
    "fsck", "gc", "grep", "hash-object", "index-pack", "init", "log", "ls-files", "ls-remote",
    "ls-tree", "maintenance", "merge-base", "mv", "pack-objects", "reflog", "remote", "rev-list",
    "rev-parse", "shortlog", "show", "show-ref", "status", "symbolic-ref", "tag", "unpack-objects",
    "update-index", "update-ref", "var", "version", "worktree", "write-tree",
];

/// Acts as the front, if the program was started under the name `git`.
pub fn main() -> Option<ExitCode> {
    let mut words = env::args_os();
    Path::new(&words.next()?).file_name().filter(|name| *name == "git")?;
    let Err(error) = run(&words.collect::<Vec<_>>());
    eprintln!("fs-agent: {error:#}");
    Some(FATAL.into())
}

fn run(words: &[OsString]) -> Result<std::convert::Infallible> {
    let program = real::find().context("there is no git on PATH")?;
    let (options, command) = words.split_at(real::count_options(words));
    let is = |name: &str| command.first().is_some_and(|first| first == name);
    let mut git = Git::new(program, options, is("init") || is("clone"));
    let mut real = git.bare();
    let (delegates, input) = check(&mut git, command.into())?;
    // Git starts itself for each submodule, and that one needs another copy.
    if delegates || env::var_os(COPIES).is_some() && !command.is_empty() && !is("subtree") {
        git.keep_front_first(&mut real);
    }
    if let Some(input) = input {
        real.stdin(input);
    }
    Err(real.args(words).exec()).context("cannot run git")
}

/// Fails if `command` cannot be whole. Returns whether the git commands that it starts need checks of
/// their own, and its standard input if that has been read.
fn check(git: &mut Git, mut command: Vec<OsString>) -> Result<(bool, Option<File>)> {
    for _ in 0..ALIASES_MAX {
        let Some(name) = command.first().and_then(|name| name.to_str()) else { break };
        if PLAIN.contains(&name) || DELEGATING.contains(&name) {
            return Ok((DELEGATING.contains(&name), None));
        }
        if let Some((_, valued)) = COMMANDS.iter().find(|(known, _)| *known == name) {
            let mut forecast = Forecast::new(git, &command[1..], valued);
            let files = forecast.files(name).context("cannot read the command's input")?;
            ensure_writable(git, name, files)?;
            return Ok((false, forecast.rewound_input()?));
        }
        let Some(alias) = git.line(&["config", &format!("alias.{name}")], &[]) else { break };
        if alias.as_bytes().starts_with(b"!") {
            return Ok((true, None));
        }
        let unquoted = |word: &[u8]| as_path(word.trim_with(|it| "\"'".contains(it))).into();
        let expanded: Vec<OsString> = alias.as_bytes().fields().map(unquoted).collect();
        let (options, rest) = expanded.split_at(real::count_options(&expanded));
        git.options.extend_from_slice(options);
        command.splice(..1, rest.iter().cloned());
    }
    Ok((false, None))
}

fn ensure_writable(git: &Git, command: &str, mut files: Vec<BString>) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let Some(top) = git.line(&["rev-parse", "--show-toplevel"], &[]) else { return Ok(()) };
    let runs = enclosing().unwrap_or_else(|error| {
        eprintln!("fs-agent: `git {command}` is not checked first: {error}");
        Vec::new()
    });
    let runs = runs.into_iter().filter_map(|run| {
        Some(Confinement::lazy(run.terms, Layout::here(run.workspace.as_ref()).ok()?))
    });
    let runs: Vec<_> = runs.collect();
    files.sort_unstable();
    files.dedup();
    let refusal = |file: &BString| {
        let path = without_dots(&Path::new(&top).join(as_path(file)));
        runs.iter().find_map(|run| {
            let place = run.layout().locate(path.as_os_str().as_bytes())?;
            (!run.rights(&place).contains(Rights::WRITE)).then_some((run, place))
        })
    };
    let refused: Vec<_> = files.iter().filter_map(|it| Some((it, refusal(it)?))).collect();
    if refused.is_empty() {
        return Ok(());
    }
    let mut list = String::new();
    for (file, (run, place)) in refused.iter().take(LISTED_MAX) {
        writeln!(list, "  {}: {}", quoted(file), run.explain(Operation::Write, place))?;
    }
    if refused.len() > LISTED_MAX {
        writeln!(list, "  and {} more", refused.len() - LISTED_MAX)?;
    }
    bail!(
        "`git {command}` was not started, because it would have to change files that this run \
         cannot write:\n{list}{}, or ask the user to run the command outside the run",
        advice(command)
    )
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
