//! Chooses the profiles of a run, and fills in the names that agents give to a project.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use bstr::ByteSlice;

use crate::confinement::User;
use crate::policy::{Pattern, Policy, Rule};
use crate::review::placeholders::{CLAUDE_PROJECT, CODEX_OTHERS, GEMINI_PROJECT};
use crate::text::quoted;

/// The name of the program that `command` starts, looking past `env NAME=VALUE`. `None` if that
/// program is in `workspace`, where an earlier run could have put it.
pub(super) fn program_name<'a>(command: &'a [OsString], workspace: &Path) -> Option<&'a str> {
    let mut words = command.iter().peekable();
    if words.next_if(|word| *word == "env" || *word == "/usr/bin/env").is_some() {
        let is_setting = |word: &&OsString| {
            word.as_bytes().split_once_str("=").is_some_and(|(name, _)| name != b"PATH")
        };
        while words.next_if(is_setting).is_some() {}
    }
    let program = Path::new(words.next()?);
    let on_path = || {
        let folders = env::var_os("PATH")?;
        env::split_paths(&folders).map(|folder| folder.join(program)).find(|file| file.is_file())
    };
    let has_folder = program.as_os_str().as_bytes().contains(&b'/');
    let file = std::path::absolute(if has_folder { program.into() } else { on_path()? }).ok()?;
    let mut places = [file.parent()?, &file].into_iter().filter_map(|it| it.canonicalize().ok());
    let is_outside = !places.any(|place| place.starts_with(workspace));
    program.file_name()?.to_str().filter(|_| is_outside)
}

/// Adds the host rules of the profile `name`. `folders` are those that an agent may take for the
/// project, the workspace first.
pub(super) fn apply(
    policy: &mut Policy,
    name: &str,
    folders: &[PathBuf],
    user: &User,
) -> Result<()> {
    let Some(mut host) = policy.profiles().get(name).cloned() else {
        let known: Vec<&str> = policy.profiles().keys().map(String::as_str).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        bail!("there is no profile {}; the policy in force has {known}", quoted(name));
    };
    let fill = |pattern: &Pattern| filled(pattern, folders, user);
    for rules in [&mut host.read, &mut host.write, &mut host.connect, &mut host.deny] {
        for rule in std::mem::take(rules) {
            let mut except: Vec<_> = rule.except.iter().flat_map(fill).collect();
            except.sort_unstable();
            let with = |pattern| Rule { pattern, except: except.clone(), ..rule.clone() };
            rules.extend(fill(&rule.pattern).into_iter().map(with));
        }
    }
    policy.add_host(host);
    Ok(())
}

/// `pattern` once for each name that its placeholder stands for, or as it is if it has none.
fn filled(pattern: &Pattern, folders: &[PathBuf], user: &User) -> Vec<Pattern> {
    let text = pattern.as_bstr();
    let (before, after, mut names): (_, _, Vec<String>) =
        if let Some((before, after)) = text.split_once_str(CLAUDE_PROJECT) {
            (before, after, folders.iter().map(|folder| claude_name(folder)).collect())
        } else if let Some((before, after)) = text.split_once_str(GEMINI_PROJECT) {
            let parent = user.expand_home(before).unwrap_or_default();
            (before, after, folders.iter().filter_map(|it| gemini_name(it, &parent)).collect())
        } else if let Some((before, after)) = text.split_once_str(CODEX_OTHERS) {
            let parent = user.expand_home(&pattern.split_literal().0).unwrap_or_default();
            (before, after, codex_others(&folders[0], &parent))
        } else {
            return vec![pattern.clone()];
        };
    names.sort_unstable();
    names.dedup();
    let spell = |name: &String| Pattern::new([before, name.as_bytes(), after].concat().into()).ok();
    names.iter().filter_map(spell).collect()
}

/// The path, with a dash for each UTF-16 unit that is not an ASCII letter or digit. Past 200
/// characters Claude Code puts a hash in place of the rest.
fn claude_name(folder: &Path) -> String {
    let plain = |unit| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric).map(char::from);
    let name: String =
        folder.to_string_lossy().encode_utf16().map(|unit| plain(unit).unwrap_or('-')).collect();
    if name.len() > 200 { format!("{}-*", &name[..200]) } else { name }
}

/// The folder's own name in lower case, with a number after it if another project in `parent` has
/// that name. Gemini notes the owner of each in a file `.project_root`.
fn gemini_name(folder: &Path, parent: &Path) -> Option<String> {
    let name = folder.file_name()?.to_string_lossy().to_lowercase();
    let words = name.split(|char: char| !char.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let name = Some(words.collect::<Vec<_>>().join("-")).filter(|name| !name.is_empty());
    let name = name.unwrap_or_else(|| "project".into());
    let is_ours = |candidate: &String| {
        let marker = parent.join(candidate).join(".project_root");
        let is_marked =
            || std::fs::read(&marker).is_ok_and(|it| it.trim() == folder.as_os_str().as_bytes());
        !parent.join(candidate).exists() || marker.is_file() && is_marked()
    };
    [name.clone()].into_iter().chain((1..1000).map(|n| format!("{name}-{n}"))).find(is_ours)
}

/// Globs for the sessions in `parent` that were not started in `workspace`. Codex keeps each in
/// `YEAR/MONTH/DAY/rollout-DATE-AND-MORE`. One glob covers a past day that has none of ours.
fn codex_others(workspace: &Path, parent: &Path) -> Vec<String> {
    const DAY: usize = "rollout-2000-01-01".len();
    let entries =
        |folder: &PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let files =
        (0..4).fold(vec![parent.to_owned()], |paths, _| paths.iter().flat_map(entries).collect());
    let (own, others): (Vec<_>, Vec<_>) = files
        .iter()
        .partition(|file| codex_folder(file).is_some_and(|it| it.starts_with(workspace)));
    let name = |file: &Path| Some(file.file_name()?.to_str()?.to_owned());
    let own_days: BTreeSet<_> =
        own.iter().filter_map(|it| Some(name(it)?.get(..DAY)?.to_owned())).collect();
    let glob = |file: &&PathBuf| {
        let age =
            file.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        let is_past = age.is_some_and(|age| age > Duration::from_hours(72));
        let name = name(file)?;
        let day = name.get(..DAY).filter(|day| is_past && !own_days.contains(*day));
        Some(format!("{}*", Pattern::literal(day.unwrap_or(&name).as_bytes())))
    };
    others.iter().filter_map(glob).collect()
}

/// The folder in which a session of Codex was started, which it notes near the start of the file.
fn codex_folder(session: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(Some(session).filter(|it| it.is_file())?)
        .ok()?
        .take(8192)
        .read_to_end(&mut start)
        .ok()?;
    let value = start.split_once_str("\"cwd\":")?.1;
    serde_json::Deserializer::from_slice(value).into_iter().next()?.ok()
}
