//! A project's repository and its worktrees. A project without git has a private one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use fs_common::automaton::Rights;
use rustix::io::{FdFlags, fcntl_setfd};

use super::error::at;
use super::git::Git;
use super::store::{Store, children, erase, leaves};
use super::{State, TaskError, TaskId};
use crate::confinement::{Confinement, WORKTREES, Worktree};

const PRIVATE_BRANCH: &str = "main";

/// The repository, for as long as no other task command may change it.
pub(super) struct Repository {
    /// The main checkout.
    pub main: Git,
    is_private: bool,
    store: Store,
    _lock: File,
}

impl Repository {
    pub fn open(root: &Path, store: &Store) -> Result<Self, TaskError> {
        let lock = store.lock("project")?;
        // Git inherits the lock, so that no command starts while a killed one's step is under way.
        fcntl_setfd(&lock, FdFlags::empty()).map_err(|errno| at(&store.folder)(errno.into()))?;
        let is_private = root.join(".git").symlink_metadata().is_err();
        let own = if is_private { store.folder.join("private") } else { root.join(".git") };
        // No task's name starts with a dot, and a draft of a worktree has one.
        let (common, spool) =
            (store.folder.join("common"), root.join(WORKTREES).join("..incoming"));
        let main = Git { common, own, top: root.into(), index: None, spool };
        let repository = Self { main, is_private, store: store.clone(), _lock: lock };
        if is_private {
            repository.create()?;
        }
        repository.vet()?;
        repository.main.prepare()?;
        // Without git, a file's bytes are all that there is, whatever `.gitattributes` says.
        let attributes = repository.main.common.join("info/attributes");
        let verbatim = if is_private { "* -text -ident -working-tree-encoding\n" } else { "" };
        fs::write(&attributes, verbatim).map_err(at(attributes))?;
        Ok(repository)
    }

    fn create(&self) -> Result<(), TaskError> {
        let own = &self.main.own;
        for folder in ["objects", "refs"] {
            fs::create_dir_all(own.join(folder)).map_err(at(own))?;
        }
        fs::write(own.join("HEAD"), format!("ref: refs/heads/{PRIVATE_BRANCH}\n")).map_err(at(own))
    }

    /// Looks at what all tasks share. What one has done to its own files must not stop the others.
    fn vet(&self) -> Result<(), TaskError> {
        let Git { own, top, .. } = &self.main;
        if own.is_file() || own.join("commondir").exists() {
            return Err(TaskError::Unsupported(top.clone(), "it is not a main checkout"));
        }
        let mut names = vec![own.clone(), top.join(WORKTREES)];
        let shared = ["HEAD", "index", "packed-refs", "objects", "refs", "worktrees"];
        names.extend(shared.map(|it| own.join(it)));
        names.extend(children(&own.join("objects"))?);
        ensure_no_link(names)?;
        for folder in ["refs/heads/agent", "logs/refs/heads/agent"] {
            ensure_no_link(Path::new(folder).ancestors().map(|it| own.join(it)))?;
            // Neither a FIFO nor an empty folder holds anything, and both would be in git's way.
            for path in children(&own.join(folder))? {
                let is_fifo = path.symlink_metadata().is_ok_and(|it| it.file_type().is_fifo());
                _ = if is_fifo { fs::remove_file(path) } else { fs::remove_dir(path) };
            }
        }
        ["refs/heads", "logs"].iter().try_for_each(|folder| ensure_none_in(&own.join(folder)))
    }

    /// Where `target` stands, with all that it holds checked and packed. Without git, the project's files are recorded first, so that edits
    /// from outside any task are merged like all others. What a run may not read is left out.
    pub fn target(&self, target: &str, confinement: &Confinement) -> Result<String, TaskError> {
        let tip = self.main.tip(target)?;
        if !(self.is_private && target == PRIVATE_BRANCH) {
            let tip = tip.ok_or_else(|| TaskError::NoTarget(target.into()))?;
            // Before the first task, there was nobody to forge anything.
            if let Some(sealed) = self.store.sealed()? {
                self.main.seal(&tip, &sealed.values().map(String::as_str).collect::<Vec<_>>())?;
            }
            return self.note_sealed(target, &tip).map(|()| tip);
        }
        let mut edited = self.main.edited()?;
        let is_readable = |path| confinement.inside().rights_of(path).contains(Rights::READ);
        edited =
            edited.iter().filter(|it| !it.ends_with(b"/") && is_readable(it)).cloned().collect();
        let commit =
            self.main.snapshot(&edited, tip.as_deref(), "Record edits outside any task")?;
        if tip.as_ref() != Some(&commit) {
            self.main.set(target, tip.as_deref().unwrap_or_default(), &commit)?;
        }
        Ok(commit)
    }

    /// Remembers that all which `commit` of `target` holds is checked and packed.
    pub fn note_sealed(&self, target: &str, commit: &str) -> Result<(), TaskError> {
        let mut sealed = self.store.sealed()?.unwrap_or_default();
        let is_news = sealed.insert(target.into(), commit.into()).is_none_or(|it| it != commit);
        if is_news { self.store.save_sealed(&sealed) } else { Ok(()) }
    }

    /// Git's folder for each linked worktree, and the branch of its task if it has one.
    fn worktrees(&self) -> Result<Vec<(PathBuf, Option<String>)>, TaskError> {
        let with_branch = |folder: PathBuf| {
            let name = folder.file_name().and_then(|name| name.to_str()?.parse::<Worktree>().ok());
            let is_in_use = |it: &Worktree| match self.store.find(&it.task) {
                Ok(entry) => entry.is_some_and(|entry| entry.task.state != State::Removed),
                Err(_) => true,
            };
            (folder, name.filter(is_in_use).map(|it| branch_of(&it.task)))
        };
        Ok(children(&self.main.own.join("worktrees"))?.into_iter().map(with_branch).collect())
    }

    /// Fails if moving `branch` would leave the files of a linked worktree behind. A task's worktree
    /// is for its own branch, whatever the task has written in its `HEAD`.
    pub fn ensure_not_checked_out(&self, branch: &str) -> Result<(), TaskError> {
        let wanted = format!("ref: refs/heads/{branch}\n");
        let is_on_it = |folder: &Path| {
            let (mut options, mut head) = (File::options(), Vec::new());
            let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(folder.join("HEAD"));
            _ = file.and_then(|file| file.take(wanted.len() as u64).read_to_end(&mut head));
            head == wanted.as_bytes()
        };
        let holder = self.worktrees()?.into_iter().find(|(folder, own)| {
            own.as_ref().map_or_else(|| is_on_it(folder), |own| own == branch)
        });
        holder.map_or(Ok(()), |(it, _)| Err(TaskError::Busy(it, "has the target checked out")))
    }

    pub fn checkout(&self, worktree: &Worktree) -> Git {
        let own = self.main.own.join("worktrees").join(worktree.to_string());
        Git { own, top: worktree.path(&self.main.top), ..self.main.clone() }
    }

    /// The worktree of `task`, unless a link has been put in its place.
    pub fn workplace(&self, task: &TaskId) -> Result<Git, TaskError> {
        let git = self.checkout(&Worktree::of(task));
        match git.top.symlink_metadata() {
            Ok(found) if found.is_dir() => git.ensure_own_folder().map(|()| git),
            Ok(_) => Err(TaskError::Unsupported(git.top, "it is not a folder")),
            Err(_) => Err(TaskError::Gone(task.clone())),
        }
    }

    /// Brings back the files of a task's worktree that has been removed, as by `git clean`. Its
    /// index and `HEAD` are in `.git`, so what it had staged comes back too.
    pub fn restore(&self, task: &TaskId) -> Result<(), TaskError> {
        let worktree = Worktree::of(task);
        let git = self.checkout(&worktree);
        if !git.own.join("index").exists() {
            return self.add(&worktree, &format!("ref: refs/heads/{}", branch_of(task)));
        }
        git.ensure_own_folder()?;
        self.fill(&worktree, &["checkout-index", "-a", "-u"])
    }

    /// Keeps the worktrees out of the main checkout's `git status`.
    pub fn ignore_worktrees(&self) -> Result<(), TaskError> {
        let folder = self.main.top.join(WORKTREES);
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let ignore = folder.join(".gitignore");
        if ignore.metadata().is_ok_and(|found| found.len() > 0) {
            Ok(())
        } else {
            put(&ignore, b"*\n")
        }
    }

    /// Makes `worktree` afresh, with `head` as its `HEAD`. It appears whole or not at all.
    pub fn add(&self, worktree: &Worktree, head: &str) -> Result<(), TaskError> {
        self.discard(worktree)?;
        let git = self.checkout(worktree);
        fs::create_dir_all(&git.own).map_err(at(&git.own))?;
        // The pointers that git follows are relative, so they hold wherever the project is mounted.
        // The way back cannot be, and the lock keeps git from pruning it where it leads nowhere.
        put(&git.own.join("locked"), b"remove it with `fs-agent task remove`\n")?;
        put(
            &git.own.join("gitdir"),
            &[git.top.as_os_str().as_encoded_bytes(), b"/.git\n"].concat(),
        )?;
        put(&git.own.join("commondir"), b"../..\n")?;
        put(&git.own.join("HEAD"), format!("{head}\n").as_bytes())?;
        self.fill(worktree, &["read-tree", "--reset", "-u", "HEAD"])
    }

    /// Has git write the worktree's files with `command`, in a folder that then takes its name.
    fn fill(&self, worktree: &Worktree, command: &[&str]) -> Result<(), TaskError> {
        let git = self.checkout(worktree);
        let draft = Git { top: self.draft(worktree), ..git.clone() };
        let write = || {
            self.ignore_worktrees()?;
            erase(&draft.top)?;
            fs::create_dir(&draft.top).map_err(at(&draft.top))?;
            if !self.is_private {
                let pointer = format!("gitdir: ../../.git/worktrees/{worktree}\n");
                put(&draft.top.join(".git"), pointer.as_bytes())?;
            }
            draft.line(command)?;
            fs::rename(&draft.top, &git.top).map_err(at(&git.top))
        };
        write().inspect_err(|_| _ = erase(&draft.top))
    }

    /// Removes `worktree`, or what is left of it.
    pub fn discard(&self, worktree: &Worktree) -> Result<(), TaskError> {
        let Git { own, top, .. } = self.checkout(worktree);
        [top, self.draft(worktree), own].iter().try_for_each(|folder| erase(folder))
    }

    fn draft(&self, worktree: &Worktree) -> PathBuf {
        self.main.top.join(WORKTREES).join(format!(".{worktree}"))
    }
}

impl Git {
    /// Fails if a task has made its folder in `.git` lead somewhere else.
    fn ensure_own_folder(&self) -> Result<(), TaskError> {
        ensure_none_in(&self.own)?;
        let common = self.own.join("commondir");
        if fs::read(&common).map_err(at(&common))? != b"../..\n" {
            return Err(TaskError::Unsupported(common, "it leads to another repository"));
        }
        Ok(())
    }
}

pub(super) fn branch_of(task: &TaskId) -> String {
    format!("agent/{task}")
}

/// Git would write through a link that a run has planted.
fn ensure_no_link(paths: impl IntoIterator<Item = PathBuf>) -> Result<(), TaskError> {
    let link = paths.into_iter().find(|path| path.is_symlink());
    link.map_or(Ok(()), |link| Err(TaskError::Unsupported(link, "it is a symlink")))
}

fn ensure_none_in(folder: &Path) -> Result<(), TaskError> {
    ensure_no_link(leaves(folder)?.into_iter().filter(|it| it.1.is_symlink()).map(|it| it.0))
}

/// Writes a file without following a link that stands in its place.
fn put(path: &Path, contents: &[u8]) -> Result<(), TaskError> {
    _ = fs::remove_file(path);
    let written = File::create_new(path).and_then(|mut file| file.write_all(contents));
    written.inspect_err(|_| _ = fs::remove_file(path)).map_err(at(path))
}
