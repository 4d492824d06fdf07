//! The state of a project's tasks, kept where no run can write.
//!
//! A task and its events are one file, which is replaced whole, so a crash cannot part them.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::error::at;
use super::{Plan, Task, TaskError, TaskId};
use crate::confinement::state_folder;
use crate::events::{Context, Event, Label};
use crate::protocol;

/// How long a command waits for another, which may be running a task's tests.
pub(super) const LOCK_MINUTES: u64 = 30;

/// A move of a branch, written down before its checkout is touched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Move {
    pub from: String,
    pub to: String,
}

/// What has become of a file that was in conflict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Conflict {
    /// The merge left it with this mode, type and id, or left no such file.
    Left(Option<String>),
    /// The task has changed it, or has said that it is right.
    Seen,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub task: Task,
    /// A merge of the target that is on its way into the worktree.
    pub syncing: Option<Move>,
    /// Whether the candidate is on its way into the main checkout.
    pub is_landing: bool,
    /// The conflicts that were brought into the worktree, by escaped name.
    pub conflicts: BTreeMap<String, Conflict>,
    pub events: Vec<Event>,
    /// How many of the events the daemon has taken.
    pub delivered: usize,
}

impl Entry {
    pub fn new(task: Task) -> Self {
        let (conflicts, events) = Default::default();
        Self { task, syncing: None, is_landing: false, conflicts, events, delivered: 0 }
    }

    /// Adds an event, which the one before it has caused.
    pub fn note(&mut self, kind: &'static str, details: impl FnOnce(Event) -> Event) {
        let context = Context { task: Some(label(&self.task.id)), ..Context::default() };
        // The daemon keeps the ids that begin with their sender's prefix, and so the links.
        let id = protocol::local_run(rustix::process::geteuid().as_raw());
        let mut event = Event::new(kind, &context).with_id(id);
        if let Some(cause) = self.events.last() {
            event = event.caused_by(cause.id());
        }
        self.events.push(details(event));
    }
}

/// A task's name as events carry it.
///
/// # Panics
/// Never: every task's name is a valid label.
pub fn label(id: &TaskId) -> Label {
    id.to_string().parse().expect("a task's name is short and has no blanks")
}

#[derive(Clone, Debug)]
pub(super) struct Store {
    pub folder: PathBuf,
}

impl Store {
    pub fn of(root: &Path) -> Result<Self, TaskError> {
        let state = state_folder().filter(|folder| !folder.starts_with(root));
        let name = faster_hex::hex_string(&Sha256::digest(root.as_os_str().as_encoded_bytes()));
        let folder = state.ok_or(TaskError::NoStateFolder)?.join("tasks/v1").join(&name[..32]);
        Ok(Self { folder })
    }

    /// Waits for the lock called `name`, which lasts as long as the file is open.
    pub fn lock(&self, name: &str) -> Result<File, TaskError> {
        let path = self.folder.join(format!("{name}.lock"));
        let tasks = self.folder.join("tasks");
        DirBuilder::new().recursive(true).mode(0o700).create(&tasks).map_err(at(tasks))?;
        let (file, start) = (File::create(&path).map_err(at(&path))?, Instant::now());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(at(path)(error)),
                Err(TryLockError::WouldBlock) if start.elapsed().as_secs() < 60 * LOCK_MINUTES => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(TryLockError::WouldBlock) => return Err(TaskError::Locked(path)),
            }
        }
    }

    pub fn plan(&self) -> Result<Plan, TaskError> {
        read(&self.folder.join("plan.json")).map(Option::unwrap_or_default)
    }

    pub fn save_plan(&self, plan: &Plan) -> Result<(), TaskError> {
        write(&self.folder.join("plan.json"), plan)
    }

    /// For each target, the latest of its commits whose objects were all checked and packed. `None`
    /// before the first task. If the file is damaged there are none, so all is checked again.
    pub fn sealed(&self) -> Result<Option<BTreeMap<String, String>>, TaskError> {
        match read(&self.folder.join("sealed.json")) {
            Err(TaskError::Damaged(..)) => Ok(Some(BTreeMap::new())),
            result => result,
        }
    }

    pub fn save_sealed(&self, sealed: &BTreeMap<String, String>) -> Result<(), TaskError> {
        write(&self.folder.join("sealed.json"), sealed)
    }

    pub fn find(&self, id: &TaskId) -> Result<Option<Entry>, TaskError> {
        let found = read::<Entry>(&self.path(id)).and_then(|entry| match entry {
            Some(entry) if entry.task.id != *id => {
                let error = serde::de::Error::custom("it is about another task");
                Err(TaskError::Damaged(self.path(id), error))
            }
            entry => Ok(entry),
        });
        found.map_err(|error| match error {
            TaskError::Damaged(..) => TaskError::DamagedTask(id.clone(), error.into()),
            other => other,
        })
    }

    pub fn get(&self, id: &TaskId) -> Result<Entry, TaskError> {
        self.find(id)?.ok_or_else(|| TaskError::Unknown(id.clone()))
    }

    /// Every task whose record can be read, by name.
    pub fn all(&self) -> Result<Vec<Entry>, TaskError> {
        Ok(self.records()?.filter_map(|record| record.ok().flatten()).collect())
    }

    /// What reading each task's record gives, by name.
    pub fn records(
        &self,
    ) -> Result<impl Iterator<Item = Result<Option<Entry>, TaskError>>, TaskError> {
        let id = |path: &PathBuf| path.file_name()?.to_str()?.strip_suffix(".json")?.parse().ok();
        let mut ids: Vec<TaskId> =
            children(&self.folder.join("tasks"))?.iter().filter_map(id).collect();
        ids.sort_unstable();
        Ok(ids.into_iter().map(|id| self.find(&id)))
    }

    /// Keeps the task's damaged record under another name too, for whoever wants its events.
    pub fn set_aside(&self, id: &TaskId) {
        let (record, kept) = (self.path(id), self.path(id).with_extension("damaged"));
        _ = fs::remove_file(&kept);
        _ = if record.is_dir() { fs::rename(record, kept) } else { fs::hard_link(record, kept) };
    }

    pub fn save(&self, entry: &Entry) -> Result<(), TaskError> {
        write(&self.path(&entry.task.id), entry)
    }

    fn path(&self, id: &TaskId) -> PathBuf {
        self.folder.join(format!("tasks/{id}.json"))
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, TaskError> {
    let parsed = match optional(fs::read(path)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Err(at(path)(error));
        }
        Err(error) => Err(serde_json::Error::io(error)),
        Ok(bytes) => bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose(),
    };
    parsed.map_err(|error| TaskError::Damaged(path.into(), error))
}

fn write(path: &Path, value: &impl Serialize) -> Result<(), TaskError> {
    let draft = path.with_extension("draft");
    let replace = || {
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        file.sync_data()?;
        fs::rename(&draft, path)?;
        File::open(path.with_file_name(""))?.sync_all()
    };
    replace().inspect_err(|_| _ = fs::remove_file(&draft)).map_err(at(path))
}

/// `None` if there is no such file.
pub(super) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// What is in `folder`, if that exists.
pub(super) fn children(folder: &Path) -> Result<Vec<PathBuf>, TaskError> {
    let entries = optional(fs::read_dir(folder)).map_err(at(folder))?.into_iter().flatten();
    entries.map(|entry| Ok(entry.map_err(at(folder))?.path())).collect()
}

/// All but the folders at or beneath `path`. No link is followed.
pub(super) fn leaves(path: &Path) -> Result<Vec<(PathBuf, fs::FileType)>, TaskError> {
    let (mut leaves, mut pending) = (Vec::new(), vec![path.to_owned()]);
    while let Some(path) = pending.pop() {
        match optional(path.symlink_metadata()).map_err(at(&path))? {
            Some(found) if found.is_dir() => pending.extend(children(&path)?),
            found => leaves.extend(found.map(|found| (path, found.file_type()))),
        }
    }
    Ok(leaves)
}

/// Removes a folder and all in it, if it exists.
pub(super) fn erase(top: &Path) -> Result<(), TaskError> {
    if optional(fs::remove_dir_all(top)).is_ok() {
        return Ok(());
    }
    // Some tools, such as Go's, leave read-only folders.
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).map_err(at(&path))?;
            pending.extend(children(&path)?);
        }
    }
    fs::remove_dir_all(top).map_err(at(top))
}
