//! Leads git to the placeholders for closed blobs, in the commands that can use them safely.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use bstr::ByteSlice;

use super::{as_path, real};
use crate::history::Placeholders;

const ALTERNATES: &str = "GIT_ALTERNATE_OBJECT_DIRECTORIES";
/// Commands that write nothing, and print contents for a person to read.
#[rustfmt::skip]
const SHOWING: &[&str] =
    &["annotate", "blame", "diff", "grep", "log", "range-diff", "reflog", "show", "whatchanged"];
/// Commands that write a tree from the index, and receive no pack: git compares each object of a
/// new pack with the one that it has.
const COMMITTING: &[&str] =
    &["am", "cherry-pick", "commit", "rebase", "revert", "stash", "write-tree"];

/// Gives `git` the placeholders for `command`, or takes away those of a git around this one.
pub(super) fn offer(git: &mut Command, options: &[OsString], command: &[OsString]) {
    let is_ours = |value: &OsString| {
        let kinds = [Placeholders::Text, Placeholders::Empty];
        kinds.iter().any(|kind| as_path(value.as_encoded_bytes()).ends_with(kind.folder()))
    };
    if env::var_os(ALTERNATES).is_some_and(|value| !is_ours(&value)) {
        return;
    }
    match folder(options, command) {
        Some(folder) => git.env(ALTERNATES, folder),
        None => git.env_remove(ALTERNATES),
    };
}

fn folder(options: &[OsString], command: &[OsString]) -> Option<OsString> {
    let kind = match (command.first()?.to_str()?, command.get(1).and_then(|it| it.to_str())) {
        ("stash", Some("show" | "list")) => Placeholders::Text,
        (name, _) if SHOWING.contains(&name) => Placeholders::Text,
        (name, _) if COMMITTING.contains(&name) => Placeholders::Empty,
        _ => return None,
    };
    let own = real::git_folder(options)?;
    let common = std::fs::read(own.join("commondir")).unwrap_or_default();
    let folder: PathBuf = own.join(as_path(common.trim_end())).join("objects").join(kind.folder());
    // Git splits the variable at colons.
    env::join_paths([folder.canonicalize().ok()?]).ok()
}
