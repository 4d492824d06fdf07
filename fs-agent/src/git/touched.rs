//! Works out which files of the working tree a git command would write or remove.
//!
//! Where git cannot answer, as for a misspelt branch, there are none: the command then fails by itself.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use rustc_hash::FxHashSet;

use super::arguments::Arguments;
use super::as_path;
use super::real::Git;

/// Paths from the top of the working tree.
type Files = Vec<BString>;

/// The commands that [`Forecast::files`] knows, and their options that need a value.
pub(super) const COMMANDS: [(&str, &str); 15] = [
    ("checkout", "-b -B --orphan --conflict --pathspec-from-file"),
    ("switch", "-c -C --create --force-create --orphan --conflict"),
    ("restore", "-s --source --conflict --pathspec-from-file"),
    ("reset", ""),
    ("merge", "-m -F -s -X --message --file --strategy --strategy-option --into-name --cleanup"),
    ("rebase", "-s -X -x -C --onto --strategy --strategy-option --exec --empty --whitespace"),
    ("cherry-pick", "-m -X --mainline --strategy --strategy-option --cleanup --empty"),
    ("revert", "-m -X --mainline --strategy --strategy-option --cleanup"),
    ("stash", "-m --message --pathspec-from-file"),
    ("apply", "-p -C --directory --exclude --include --whitespace --build-fake-ancestor"),
    ("am", "-p -C --directory --exclude --include --whitespace --patch-format --resolvemsg"),
    ("clean", "-e --exclude"),
    ("rm", "--pathspec-from-file"),
    ("read-tree", "--prefix --index-output"),
    ("checkout-index", "--prefix --stage"),
];

/// One command that is about to run.
pub(super) struct Forecast<'a> {
    git: &'a Git,
    words: &'a [OsString],
    arguments: Arguments<'a>,
    /// Standard input, if it had to be read. The command must get this in its place.
    pub input: Option<File>,
}

fn os(text: &str) -> &OsStr {
    text.as_ref()
}

fn joined(parts: &[&OsStr]) -> OsString {
    parts.join(os(""))
}

impl<'a> Forecast<'a> {
    pub fn new(git: &'a Git, words: &'a [OsString], valued: &str) -> Self {
        Self { git, words, arguments: Arguments::parse(words, valued), input: None }
    }

    /// The files that `command` would touch.
    pub fn files(&mut self, command: &str) -> io::Result<Files> {
        let has = |names| self.arguments.has(names);
        let has_steps = matches!(command, "merge" | "rebase" | "cherry-pick" | "revert" | "am");
        Ok(match command {
            _ if has("-h --help") => Vec::new(),
            "rebase" if has("--abort") => self.git.edited(Some(os("ORIG_HEAD")), &[]),
            "rebase" if has("--skip") => self.git.edited(Some(os("HEAD")), &[]),
            _ if has_steps && has("--abort --skip") => self.git.staged(&[]),
            // All steps were checked before the first.
            _ if has_steps
                && has("--continue --quit --edit-todo --show-current-patch --resolved") =>
            {
                Vec::new()
            }
            "checkout" => self.checkout()?,
            "switch" => self.switch(true),
            "restore" if has("-S --staged") && !has("-W --worktree") => Vec::new(),
            "restore" => {
                let head = has("-S --staged").then_some(os("HEAD"));
                let (source, paths) =
                    (self.arguments.value("-s --source").or(head), self.paths(0)?);
                if paths.is_empty() { Vec::new() } else { self.git.edited(source, &paths) }
            }
            "reset" => self.reset(),
            "merge" => self.merge(),
            "rebase" => self.rebase().unwrap_or_default(),
            "cherry-pick" | "revert" => {
                let commits = self.arguments.operands.iter().map(|it| previous_for_dash(it));
                self.in_commits("--no-walk", &commits.collect::<Vec<_>>())
            }
            "stash" => self.stash()?,
            "apply" if has("--cached --check --stat --numstat --summary") && !has("--apply") => {
                Vec::new()
            }
            "apply" | "am" => self.patched()?,
            "clean" if !has("-n --dry-run -i --interactive") => self.cleaned(),
            "rm" if !has("--cached -n --dry-run") => {
                let paths = self.paths(0)?;
                if paths.is_empty() { Vec::new() } else { self.listed(&[], &paths) }
            }
            "read-tree" if has("-u") && !has("-n --dry-run --prefix") => {
                match self.arguments.operands[..] {
                    [tree] => self.git.edited(Some(tree), &[]),
                    [from, .., to] => self.git.between(from, to),
                    [] => Vec::new(),
                }
            }
            "checkout-index" if has("-f --force") && !has("--prefix --temp --stdin") => {
                let paths = self.paths(0)?;
                self.git.edited(None, &paths)
            }
            _ => Vec::new(),
        })
    }

    fn commit(&self, name: &OsStr) -> Option<OsString> {
        let name = joined(&[previous_for_dash(name), os("^{commit}")]);
        self.git.line(&["rev-parse", "-q", "--verify"], &[&name])
    }

    /// The commit of a branch, or of the remote one from which git would make it.
    fn branch(&self, name: &OsStr) -> Option<OsString> {
        self.commit(name).or_else(|| {
            let remote = joined(&[os("refs/remotes/*/"), name]);
            let words = ["for-each-ref", "--count=1", "--format=%(objectname)"];
            self.git.line(&words, &[&remote]).filter(|id| !id.is_empty())
        })
    }

    fn listed(&self, options: &[&str], paths: &[OsString]) -> Files {
        let paths: Vec<_> = paths.iter().map(OsString::as_os_str).collect();
        self.git.names(&[&["ls-files", "-z", "--full-name"], options, &["--"]].concat(), &paths)
    }

    fn in_tree(&self, tree: &OsStr) -> Files {
        self.git.names(&["ls-tree", "-r", "-z", "--name-only", "--full-tree"], &[tree])
    }

    fn in_commits(&self, option: &str, commits: &[&OsStr]) -> Files {
        let parent = self.arguments.has("-m --mainline").then_some("--diff-merges=first-parent");
        let mut words = vec!["log", "--format=", "--no-relative", "--no-show-signature", option];
        words.extend(parent);
        if commits.is_empty() { Vec::new() } else { self.git.differences(&words, commits, &[]) }
    }

    /// The paths that the command is limited to, from the operand `first` on or from a file.
    fn paths(&mut self, first: usize) -> io::Result<Vec<OsString>> {
        let Some(file) = self.arguments.value("--pathspec-from-file") else {
            return Ok(self.arguments.paths_from(first).into_iter().map(Into::into).collect());
        };
        let mut text = Vec::new();
        self.open(file)?.map(|mut file| file.read_to_end(&mut text)).transpose()?;
        let end = if self.arguments.has("--pathspec-file-nul") { "\0" } else { "\n" };
        Ok(text.split_str(end).filter(|it| !it.is_empty()).map(|it| as_path(it).into()).collect())
    }

    /// A file that the command will read too. `-` is standard input.
    fn open(&mut self, name: &OsStr) -> io::Result<Option<File>> {
        if name != "-" && name != "/dev/stdin" {
            // A pipe can be read only once.
            let path = Some(self.git.folder().join(name)).filter(|path| path.is_file());
            return Ok(path.and_then(|path| File::open(path).ok()));
        }
        if self.input.is_none() {
            let mut copy =
                File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
            io::copy(&mut io::stdin(), &mut copy)?;
            self.input = Some(copy);
        }
        self.rewound_input()
    }

    /// The copy of standard input, from its start.
    pub fn rewound_input(&self) -> io::Result<Option<File>> {
        let rewound = |mut file: &File| file.rewind().and_then(|()| file.try_clone());
        self.input.as_ref().map(rewound).transpose()
    }

    fn checkout(&mut self) -> io::Result<Files> {
        let first = self.arguments.operands.first().copied();
        let is_tree = |name: &&OsStr| self.arguments.paths.is_some() || self.branch(name).is_some();
        let tree = first.filter(is_tree);
        let paths = self.paths(usize::from(tree.is_some()))?;
        if paths.is_empty() && !self.arguments.has("-p --patch") {
            return Ok(self.switch(false));
        }
        let mut files = self.git.edited(tree, &paths);
        if let Some(tree) = tree.filter(|_| !self.arguments.has("--no-overlay")) {
            let held: FxHashSet<_> = self.in_tree(tree).into_iter().collect();
            files.retain(|file| held.contains(file));
        }
        Ok(files)
    }

    fn switch(&self, orphan_is_empty: bool) -> Files {
        if orphan_is_empty && self.arguments.has("--orphan") {
            return self.in_tree(os("HEAD"));
        }
        let (name, forces) = (self.arguments.operands.first(), "-f --force --discard-changes");
        if name.is_none() && !self.arguments.has(forces) {
            return Vec::new();
        }
        let Some(target) = self.branch(name.unwrap_or(&os("HEAD"))) else { return Vec::new() };
        if self.arguments.has(forces) || self.arguments.has("-m --merge") {
            self.git.edited(Some(&target), &[])
        } else {
            self.moving_to(&target)
        }
    }

    fn moving_to(&self, target: &OsStr) -> Files {
        match self.commit(os("HEAD")) {
            Some(head) => self.git.between(&head, target),
            None => self.in_tree(target),
        }
    }

    fn reset(&self) -> Files {
        let target = self.arguments.operands.first().copied().unwrap_or(os("HEAD"));
        if self.arguments.has("--hard") {
            self.git.edited(Some(target), &[])
        } else if self.arguments.has("--merge") {
            self.git.differences(&["diff-index", "--cached"], &[target], &[])
        } else if self.arguments.has("--keep") {
            self.moving_to(target)
        } else {
            Vec::new()
        }
    }

    /// The edits that a merge or rebase would set aside first.
    fn autostashed(&self, setting: &str) -> Files {
        let is_set =
            || self.git.line(&["config", "--bool", setting], &[]).is_some_and(|it| it == "true");
        let does =
            self.arguments.has("--autostash") || !self.arguments.has("--no-autostash") && is_set();
        if does { self.git.edited(Some(os("HEAD")), &[]) } else { Vec::new() }
    }

    fn merge(&self) -> Files {
        let mut files = self.autostashed("merge.autoStash");
        if self.arguments.value("-s --strategy") == Some(os("ours")) {
            return files;
        }
        let upstream = self.arguments.operands.is_empty().then_some(os("@{upstream}"));
        let names = self.arguments.operands.iter().copied().chain(upstream);
        for theirs in names.filter_map(|name| self.commit(name)) {
            let mut different = self.moving_to(&theirs);
            if let Some(base) = self.git.line(&["merge-base", "HEAD"], &[&theirs]) {
                let changed: FxHashSet<_> = self.git.between(&base, &theirs).into_iter().collect();
                different.retain(|file| changed.contains(file));
            } else {
                let held: FxHashSet<_> = self.in_tree(&theirs).into_iter().collect();
                different.retain(|file| held.contains(file));
            }
            files.extend(different);
        }
        files
    }

    fn rebase(&self) -> Option<Files> {
        let (arguments, mut files) = (&self.arguments, self.autostashed("rebase.autoStash"));
        let mut operands = arguments.operands.iter().copied();
        let upstream = if arguments.has("--root") {
            None
        } else {
            Some(self.commit(operands.next().unwrap_or(os("@{upstream}")))?)
        };
        let branch = self.commit(operands.next().unwrap_or(os("HEAD")))?;
        let base = |other: &OsStr| self.git.line(&["merge-base"], &[other, &branch]);
        let onto = match arguments.value("--onto").map(OsStr::as_bytes) {
            Some(onto) => match onto.split_once_str("...") {
                Some((other, _)) => base(OsStr::from_bytes(other)),
                None => self.commit(OsStr::from_bytes(onto)),
            },
            None if arguments.has("--keep-base") => base(upstream.as_ref()?),
            None => upstream.clone(),
        };
        files.extend(self.moving_to(&branch));
        let replays = "-i --interactive -f --force-rebase --no-ff -x --exec --signoff --autosquash";
        if onto.is_some() && upstream.as_deref().and_then(base) == onto && !arguments.has(replays) {
            return Some(files);
        }
        files.extend(onto.iter().flat_map(|onto| self.moving_to(onto)));
        let range = upstream.map_or(branch.clone(), |it| joined(&[&it, os(".."), &branch]));
        files.extend(self.in_commits("--no-merges", &[&range]));
        Some(files)
    }

    fn stash(&mut self) -> io::Result<Files> {
        let is_named = self.words.first().is_some_and(|it| !it.as_bytes().starts_with(b"-"));
        let action = if is_named { self.words[0].as_bytes() } else { b"push" };
        let paths = match action {
            b"push" => self.paths(usize::from(is_named))?,
            b"save" => Vec::new(),
            b"pop" | b"apply" => return Ok(self.stashed(1, false)),
            b"branch" => return Ok(self.stashed(2, true)),
            _ => return Ok(Vec::new()),
        };
        let mut files = self.git.staged(&paths);
        if !self.arguments.has("-S --staged") {
            files.extend(self.git.edited(None, &paths));
        }
        if self.arguments.has("-a --all") {
            files.extend(self.listed(&["--others"], &whole_tree_or(paths)));
        } else if self.arguments.has("-u --include-untracked") {
            files.extend(self.listed(&["--others", "--exclude-standard"], &whole_tree_or(paths)));
        }
        Ok(files)
    }

    /// The files of the stash that the operand at `index` names.
    fn stashed(&self, index: usize, with_base: bool) -> Files {
        let name = self.arguments.operands.get(index).copied().unwrap_or(os("0"));
        let is_number = name.as_bytes().iter().all(u8::is_ascii_digit);
        let stash = if is_number { joined(&[os("stash@{"), name, os("}")]) } else { name.into() };
        let parent = |number| joined(&[&stash, os(number)]);
        let mut files = self.git.between(&parent("^1"), &stash);
        files.extend(self.in_tree(&parent("^3")));
        if with_base {
            files.extend(self.moving_to(&parent("^1")));
        }
        files
    }

    fn patched(&mut self) -> io::Result<Files> {
        let mut patches = self.arguments.paths_from(0);
        if patches.is_empty() {
            patches.push(os("-"));
        }
        let passed = ["-p", "--directory", "--exclude", "--include"].iter().filter_map(|&name| {
            let between = if name == "-p" { "" } else { "=" };
            Some(joined(&[os(name), os(between), self.arguments.value(name)?]))
        });
        let (passed, mut files): (Vec<_>, _) = (passed.collect(), Vec::new());
        // Only the new name of a renamed file is listed, so each patch is read in both directions.
        for (patch, direction) in patches.iter().flat_map(|it| [(it, "--no-reverse"), (it, "-R")]) {
            let Some(input) = self.open(patch)? else { continue };
            let mut git = self.git.query(&["apply", "--numstat", "-z", direction], &[]);
            let said = git.args(&passed).stdin(input).output()?.stdout;
            let names = said.split_str("\0").filter_map(|line| line.splitn_str(3, "\t").nth(2));
            files.extend(names.map(BString::from));
        }
        Ok(files)
    }

    fn cleaned(&self) -> Files {
        let end = self.words.iter().position(|it| it == "--").unwrap_or(self.words.len());
        let mut words: Vec<_> = self.words.iter().map(OsString::as_os_str).collect();
        words.insert(end, os("--no-quiet"));
        let said = self.git.output(&["clean", "--dry-run"], &words).unwrap_or_default();
        let prefix = self.git.line(&["rev-parse", "--show-prefix"], &[]).unwrap_or_default();
        let names = said.lines().filter_map(|line| line.strip_prefix(b"Would remove "));
        let unquoted = |name: &[u8]| match name {
            [b'"', inner @ .., b'"'] => <Vec<u8> as bstr::ByteVec>::unescape_bytes(
                inner.replace("\\\"", "\"").to_str_lossy(),
            ),
            _ => name.into(),
        };
        let mut pending: Vec<_> = names.map(|name| as_path(&unquoted(name)).to_owned()).collect();
        let (folder, mut files) = (self.git.folder(), Vec::new());
        while let Some(path) = pending.pop() {
            let on_disk = folder.join(path.components().as_path());
            if on_disk.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                let entries = on_disk.read_dir().into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| path.join(entry.file_name())));
            } else {
                files.push(Path::new(&prefix).join(path).as_os_str().as_bytes().into());
            }
        }
        files
    }
}

fn previous_for_dash(name: &OsStr) -> &OsStr {
    if name == "-" { os("@{-1}") } else { name }
}

/// Without paths, `ls-files` would keep to the current folder.
fn whole_tree_or(paths: Vec<OsString>) -> Vec<OsString> {
    if paths.is_empty() { vec![":/".into()] } else { paths }
}
