//! The runs, in memory and on disk.
//!
//! Memory is what counts while the daemon lives. A write that fails is tried again later, so a
//! full disk stops no registration.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rusqlite::{Connection, OptionalExtension};

use super::DaemonError;
use super::blobs::{Blob, Blobs, Key};
use super::run::{Member, Run};
use crate::backend::bpf::Serial;
use crate::cgroup::CgroupName;
use crate::events::Label;

/// The version of the tables and of the JSON in them.
const FORMAT: u32 = 1;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS runs (name TEXT PRIMARY KEY, run TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS blobs (digest BLOB PRIMARY KEY, bytes BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS epoch (one INTEGER PRIMARY KEY, name TEXT NOT NULL);";

type Failed = Box<dyn std::error::Error + Send + Sync>;

pub struct Registry {
    database: Connection,
    runs: BTreeMap<Label, Run>,
    by_cgroup: HashMap<CgroupName, Label>,
    by_serial: HashMap<Serial, Label>,
    blobs: Blobs,
    /// Names the boot and the kernel's maps that the cgroup ids and serials belong to.
    epoch: String,
    unsaved: Unsaved,
}

#[derive(Default)]
struct Unsaved {
    runs: HashSet<Label>,
    /// `None` is to be deleted.
    blobs: HashMap<Key, Option<Blob>>,
    /// Whether a run that must come back after a power cut is among them.
    lasting: bool,
    has_failed: bool,
}

impl Registry {
    /// Also says whether the runs were stored in this `epoch`.
    pub fn open(path: &Path, epoch: String) -> Result<(Self, bool), DaemonError> {
        Self::read(path, epoch).map_err(|error| DaemonError::Registry(path.into(), error))
    }

    fn read(path: &Path, epoch: String) -> Result<(Self, bool), Failed> {
        path.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        let database = Connection::open(path)?;
        // With one user the index of the write-ahead log stays in memory, and needs no disk space.
        database.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL",
        )?;
        match database.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => database.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {FORMAT}"))?,
            FORMAT => {}
            other => {
                return Err(format!("it has format {other}, and this build reads {FORMAT}").into());
            }
        }
        let stored: Option<String> =
            database.query_row("SELECT name FROM epoch", [], |row| row.get(0)).optional()?;
        let is_current = stored.as_ref() == Some(&epoch);
        let mut blobs = Blobs::default();
        for blob in database
            .prepare("SELECT bytes FROM blobs")?
            .query_map([], |row| Ok(Blob::new(row.get_ref(0)?.as_blob()?)))?
        {
            blobs.share(&mut blob?);
        }
        let texts: Vec<(String, String)> = database
            .prepare("SELECT name, run FROM runs")?
            .query_map([], |row| row.try_into())?
            .collect::<Result<_, _>>()?;
        let (runs, by_cgroup, by_serial, unsaved) = Default::default();
        let mut registry = Self { database, runs, by_cgroup, by_serial, blobs, epoch, unsaved };
        for (name, text) in texts {
            registry.put(name.parse()?, serde_json::from_str(&text)?);
        }
        registry.unsaved = Unsaved::default();
        Ok((registry, is_current))
    }

    pub fn runs(&self) -> &BTreeMap<Label, Run> {
        &self.runs
    }

    /// The innermost run that `cgroup` is in.
    pub fn around(&self, cgroup: &CgroupName) -> Option<&Label> {
        cgroup.lineage().find_map(|above| self.by_cgroup.get(&above))
    }

    /// The run that has `cgroup` itself.
    pub fn holder(&self, cgroup: &CgroupName) -> Option<(&Label, &Member)> {
        let name = self.by_cgroup.get(cgroup)?;
        Some((name, self.runs.get(name)?.members.iter().find(|member| member.cgroup == *cgroup)?))
    }

    pub fn by_serial(&self, serial: Serial) -> Option<(&Run, &Member)> {
        let run = self.runs.get(self.by_serial.get(&serial)?)?;
        Some((run, run.members.iter().find(|member| member.serial == Some(serial))?))
    }

    /// `name` and the runs that descend from it.
    pub fn family<'a>(&'a self, name: &'a Label) -> impl Iterator<Item = (&'a Label, &'a Run)> {
        self.runs.iter().filter(move |(other, run)| *other == name || run.ancestors.contains(name))
    }

    /// Adds or replaces a run.
    pub fn put(&mut self, name: Label, mut run: Run) {
        self.take(&name);
        // Most runs have one, and a vector makes room for four.
        run.members.shrink_to_fit();
        for blob in run.blobs() {
            if self.blobs.share(blob) {
                self.unsaved.blobs.insert(blob.key(), Some(blob.clone()));
            }
        }
        for member in &run.members {
            self.by_cgroup.insert(member.cgroup.clone(), name.clone());
            self.by_serial.extend(member.serial.map(|serial| (serial, name.clone())));
            self.unsaved.lasting |= member.kind.lasting_workspace().is_some();
        }
        self.runs.insert(name, run);
    }

    pub fn take(&mut self, name: &Label) -> Option<Run> {
        self.unsaved.runs.insert(name.clone());
        let run = self.runs.remove(name)?;
        for member in &run.members {
            self.by_cgroup.remove(&member.cgroup);
            member.serial.map(|serial| self.by_serial.remove(&serial));
        }
        Some(run)
    }

    /// Drops what no run uses any more.
    pub fn collect(&mut self) {
        self.unsaved.blobs.extend(self.blobs.collect().into_iter().map(|key| (key, None)));
    }

    /// Writes what has changed, if the disk allows.
    pub fn save(&mut self) {
        if self.unsaved.runs.is_empty() && self.unsaved.blobs.is_empty() {
            return;
        }
        match self.write() {
            Ok(()) => self.unsaved = Unsaved::default(),
            Err(error) if !std::mem::replace(&mut self.unsaved.has_failed, true) => {
                tracing::warn!(
                    "cannot write the run registry; runs stay enforced, and it is tried again: {error}"
                );
            }
            Err(_) => {}
        }
    }

    fn write(&mut self) -> Result<(), Failed> {
        self.database.pragma_update(
            None,
            "synchronous",
            if self.unsaved.lasting { "FULL" } else { "NORMAL" },
        )?;
        let change = self.database.transaction()?;
        change.prepare_cached("REPLACE INTO epoch VALUES (1, ?)")?.execute([&self.epoch])?;
        for (key, blob) in &self.unsaved.blobs {
            let key = bytemuck::bytes_of(key);
            match blob {
                Some(blob) => change
                    .prepare_cached("REPLACE INTO blobs VALUES (?, ?)")?
                    .execute([key, blob.bytes()]),
                None => change.prepare_cached("DELETE FROM blobs WHERE digest = ?")?.execute([key]),
            }?;
        }
        for name in &self.unsaved.runs {
            match self.runs.get(name).map(serde_json::to_string).transpose()? {
                Some(run) => change
                    .prepare_cached("REPLACE INTO runs VALUES (?, ?)")?
                    .execute([name.as_str(), &run]),
                None => change
                    .prepare_cached("DELETE FROM runs WHERE name = ?")?
                    .execute([name.as_str()]),
            }?;
        }
        Ok(change.commit()?)
    }
}
