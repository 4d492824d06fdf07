//! The runs, in memory and on disk.
//!
//! A request is answered only once its change is stored. What the daemon finds out by itself, such
//! as that a cgroup has gone, holds at once and is written when the disk allows.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::backups::{Backup, Backups, Staged};
use super::blobs::{Blobs, Key};
use super::database::{Changes, Database};
use super::run::{Member, Run, RunId};
use super::{Cause, DaemonError, lost};
use crate::backend::bpf::Serial;
use crate::cgroup::CgroupName;
use crate::events::Label;
use crate::protocol::{Code, Failure, Standing};

pub struct Registry {
    path: PathBuf,
    database: Database,
    backups: Backups,
    runs: BTreeMap<RunId, Run>,
    by_cgroup: HashMap<CgroupName, RunId>,
    by_serial: HashMap<Serial, RunId>,
    blobs: Blobs,
    /// See [`Run::epoch`].
    epoch: Arc<str>,
    unsaved: Unsaved,
}

#[derive(Default)]
struct Unsaved {
    runs: HashSet<RunId>,
    blobs: HashSet<Key>,
    /// Rows and backups that are not under their run's key. They go with the next write.
    bad_rows: Vec<String>,
    bad_backups: Vec<PathBuf>,
    /// Whether a run that must come back after a power cut is among them.
    lasting: bool,
    has_failed: bool,
}

impl Registry {
    /// Reads what is stored. The runs of another `epoch` still have that one.
    pub fn open(path: &Path, epoch: Arc<str>) -> Result<Self, DaemonError> {
        let ((database, contents), backups) = (Database::open(path)?, Backups::beside(path));
        let (runs, by_cgroup, by_serial, blobs, unsaved) = Default::default();
        let (path, mut copies) = (path.into(), backups.read());
        let mut registry =
            Self { path, database, backups, runs, by_cgroup, by_serial, blobs, epoch, unsaved };
        for mut blob in contents.blobs {
            registry.blobs.share(&mut blob);
        }
        for (key, text) in contents.rows {
            let mut row = Run::parse(&text);
            if let Some((_, run)) = &mut row {
                run.epoch = run.epoch.take().or_else(|| contents.epoch.as_deref().map(Arc::from));
            }
            let id = row.as_ref().map_or_else(|| RunId::from_key(&key), |(id, _)| id.clone());
            let backup = copies.remove(&registry.backups.path(&id));
            if row.is_none() || key != id.key() {
                registry.unsaved.bad_rows.push(key);
                registry.unsaved.runs.insert(id.clone());
            }
            registry.restore(id, row.map(|(_, run)| run), &text, backup.as_ref());
        }
        for (path, backup) in copies {
            let id = Run::parse(&backup.text).map(|(id, _)| id);
            let id = id.unwrap_or_else(|| {
                RunId::from_key(&path.file_stem().unwrap_or_default().to_string_lossy())
            });
            if registry.backups.path(&id) != path {
                registry.unsaved.bad_backups.push(path);
            }
            registry.restore(id, None, "", Some(&backup));
        }
        Ok(registry)
    }

    /// Takes a run from its `row`, or makes a lost run of what is left.
    fn restore(&mut self, id: RunId, row: Option<Run>, text: &str, backup: Option<&Backup>) {
        let copy = backup.and_then(|backup| Run::parse(&backup.text)).map(|(_, run)| run);
        let revision = copy.as_ref().map(|run| run.revision);
        let mut run = match (row.filter(|row| Some(row.revision) >= revision), copy) {
            (Some(mut row), _) => {
                let is_whole = row.blobs().all(|blob| self.blobs.get(blob.key()).is_some());
                if is_whole { row } else { row.into_lost() }
            }
            (None, Some(copy)) => copy.into_lost(),
            (None, None) => {
                Run::salvaged(&id, backup.filter(|_| text.is_empty()).map_or(text, |it| &it.text))
            }
        };
        let is_marked = backup.is_some_and(|it| it.is_revoked) && run.standing != Standing::Revoked;
        if is_marked {
            run.standing = Standing::Revoked;
        }
        if run.is_lost {
            tracing::error!("{}", lost::explanation(&id));
        }
        if run.is_lost || is_marked || run.needs_backup() && revision != Some(run.revision) {
            self.put(id, run);
        } else {
            self.insert(id, run);
        }
    }

    pub fn epoch(&self) -> &Arc<str> {
        &self.epoch
    }

    pub fn runs(&self) -> &BTreeMap<RunId, Run> {
        &self.runs
    }

    /// The run that a request means, whether or not there is one. Without a `project` that is the
    /// run which has none, or else the only one of this name.
    pub fn resolve(&self, name: &Label, project: Option<&Label>) -> Result<RunId, Failure> {
        let first = RunId { name: name.clone(), project: None };
        let named = self.runs.range(first..).take_while(|(id, _)| id.name == *name);
        RunId::choose(name, project, named.map(|(id, _)| id.project.as_ref()))
    }

    /// The innermost run that `cgroup` is in.
    pub fn around(&self, cgroup: &CgroupName) -> Option<&RunId> {
        cgroup.lineage().find_map(|above| self.by_cgroup.get(&above))
    }

    /// The run that has `cgroup` itself.
    pub fn holder(&self, cgroup: &CgroupName) -> Option<(&RunId, &Member)> {
        let id = self.by_cgroup.get(cgroup)?;
        Some((id, self.runs.get(id)?.members.iter().find(|member| member.cgroup == *cgroup)?))
    }

    pub fn by_serial(&self, serial: Serial) -> Option<(&Run, &Member)> {
        let run = self.runs.get(self.by_serial.get(&serial)?)?;
        Some((run, run.members.iter().find(|member| member.serial == Some(serial))?))
    }

    /// Copies of the run `id` and of those that descend from it. If only they are registered, it
    /// gets a record with no cgroup and no rules, so that it too can be tightened or revoked.
    pub fn family(&self, id: &RunId) -> Vec<(RunId, Run)> {
        let related = self.runs.iter().filter(|(other, run)| {
            other.project == id.project
                && (other.name == id.name || run.ancestors.contains(&id.name))
        });
        let mut family: Vec<_> = related.map(|(id, run)| (id.clone(), run.clone())).collect();
        if let Some((_, child)) = family.first().filter(|_| !self.runs.contains_key(id)) {
            family.push((id.clone(), child.unregistered_ancestor(id)));
        }
        family
    }

    /// Adds or replaces a run. [`Self::save`] writes it.
    pub fn put(&mut self, id: RunId, mut run: Run) {
        run.revision = run.revision.max(self.take(&id).map_or(0, |old| old.revision)) + 1;
        run.epoch.get_or_insert_with(|| Arc::clone(&self.epoch));
        self.unsaved.lasting |= run.is_lasting();
        self.insert(id, run);
    }

    fn insert(&mut self, id: RunId, mut run: Run) {
        // Most runs have one, and a vector makes room for four.
        run.members.shrink_to_fit();
        for blob in run.blobs() {
            if self.blobs.share(blob) {
                self.unsaved.blobs.insert(blob.key());
            }
        }
        for member in &run.members {
            self.by_cgroup.insert(member.cgroup.clone(), id.clone());
            self.by_serial.extend(member.serial.map(|serial| (serial, id.clone())));
        }
        self.runs.insert(id, run);
    }

    pub fn take(&mut self, id: &RunId) -> Option<Run> {
        self.unsaved.runs.insert(id.clone());
        let run = self.runs.remove(id)?;
        self.unsaved.lasting |= run.is_lasting();
        for member in &run.members {
            self.by_cgroup.remove(&member.cgroup);
            member.serial.map(|serial| self.by_serial.remove(&serial));
        }
        Some(run)
    }

    /// Stores these runs, and removes those that are `None`; or fails and changes nothing.
    pub fn commit(&mut self, changes: Vec<(RunId, Option<Run>)>) -> Result<(), Failure> {
        let before = self.exchange(changes);
        self.write().map_err(|error| {
            self.exchange(before);
            // A commit that failed while it was synced may still be read at the next start.
            self.save();
            self.failure(&error, "nothing was changed")
        })
    }

    /// Puts and takes runs in memory, and returns what would undo that.
    pub fn exchange(&mut self, changes: Vec<(RunId, Option<Run>)>) -> Vec<(RunId, Option<Run>)> {
        let before: Vec<_> = changes.iter().map(|(id, _)| (id.clone(), self.take(id))).collect();
        for ((id, run), (_, old)) in changes.into_iter().zip(&before) {
            if let Some(mut run) = run {
                run.revision = run.revision.max(old.as_ref().map_or(0, |old| old.revision));
                self.put(id, run);
            }
        }
        before
    }

    /// Stores that these runs, which memory has as revoked, are so. That works on a full disk too.
    pub fn store_revocation(&mut self, ids: &[RunId]) -> Result<(), Failure> {
        // A launcher's run has no backup, and cannot come back once it has been killed.
        let lasting = ids.iter().filter(|id| self.runs.get(id).is_some_and(Run::needs_backup));
        let unmarked = lasting.filter(|id| self.backups.mark_revoked(id).is_err()).count();
        match self.write() {
            Err(error) if unmarked > 0 => Err(self.failure(
                &error,
                "the run is revoked and killed, but could come back if the daemon restarts",
            )),
            _ => Ok(()),
        }
    }

    fn failure(&self, error: &Cause, outcome: &str) -> Failure {
        Code::Internal.saying(format!(
            "cannot write the run registry {}: {error}; {outcome}; free or mend that disk and ask again",
            self.path.display()
        ))
    }

    /// Drops what no run uses any more.
    pub fn collect(&mut self) {
        self.unsaved.blobs.extend(self.blobs.collect());
    }

    /// Writes what has changed, if the disk allows.
    pub fn save(&mut self) {
        _ = self.write();
    }

    fn write(&mut self) -> Result<(), Cause> {
        if self.database.needs_everything() {
            self.unsaved.runs.extend(self.runs.keys().cloned());
            self.unsaved.blobs.extend(self.blobs.keys());
            self.unsaved.lasting = true;
        } else if self.unsaved.runs.is_empty() && self.unsaved.blobs.is_empty() {
            return Ok(());
        }
        let mut staged = Vec::new();
        let written = self.write_staged(&mut staged);
        let has_backups = !staged.is_empty();
        let unsettled: Vec<_> =
            staged.into_iter().filter_map(|it| it.settle(written.is_ok()).err()).collect();
        if let Err(error) = &written {
            if !std::mem::replace(&mut self.unsaved.has_failed, true) {
                let failure = self.failure(error, "runs stay enforced, but none can be registered");
                tracing::error!("{failure}");
            }
            return written;
        }
        if has_backups && self.unsaved.lasting {
            _ = self.backups.sync();
        }
        let saved = std::mem::take(&mut self.unsaved);
        saved.bad_backups.iter().for_each(|path| _ = std::fs::remove_file(path));
        if let Some(error) = unsettled.first() {
            tracing::warn!("cannot write a run's backup, and will try again: {error}");
            self.unsaved.runs = saved.runs;
        } else if saved.has_failed {
            tracing::info!("the run registry can be written again");
        }
        Ok(())
    }

    fn write_staged(&mut self, staged: &mut Vec<Staged>) -> Result<(), Cause> {
        let mut texts = Vec::new();
        for id in &self.unsaved.runs {
            let run = self.runs.get(id);
            let text = run.map(serde_json::to_string).transpose()?;
            match run.filter(|run| run.needs_backup()).zip(text.as_ref()) {
                Some((run, text)) => {
                    let is_revoked = run.standing == Standing::Revoked;
                    staged.push(self.backups.stage(id, text, is_revoked, run.is_lasting())?);
                }
                None => staged.extend(self.backups.stage_removal(id)?),
            }
            texts.push((id, text));
        }
        let bad_rows = self.unsaved.bad_rows.iter().map(|key| (key.clone(), None));
        self.database.write(&Changes {
            epoch: &self.epoch,
            blobs: self.unsaved.blobs.iter().map(|&key| (key, self.blobs.get(key))).collect(),
            rows: bad_rows
                .chain(texts.iter().map(|(id, text)| (id.key(), text.as_deref())))
                .collect(),
            is_lasting: self.unsaved.lasting,
        })
    }
}
