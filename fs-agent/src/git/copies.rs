//! Copies of git's settings without their passwords, in a folder that no run can write.
//!
//! Git takes a repository's settings from its *common folder*, which `GIT_COMMON_DIR` can name. The
//! one made here holds the copy, and a link to the real folder for everything else.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::Setting;
use super::scan::{DEPTH_MAX, GitFolder, Scan, SettingsFile};
use super::{digest, secrets};

/// What git looks for in the common folder, other than `config`.
#[rustfmt::skip]
const SHARED: [&str; 16] = [
    "HEAD", "objects", "refs", "packed-refs", "reftable", "logs", "shallow", "info", "hooks",
    "worktrees", "modules", "branches", "remotes", "rr-cache", "lfs", "gc.pid",
];

/// Links to the real settings, if git can use those where a broker serves their copies. It cannot if
/// they include a file that the run may not read.
pub(super) const ORIGINAL: &str = "original";

/// What the folder will hold, by relative path.
#[derive(Default)]
pub(super) struct Copies {
    files: BTreeMap<PathBuf, Vec<u8>>,
    links: BTreeMap<PathBuf, PathBuf>,
}

/// Where copies come from.
pub(super) struct Source<'a> {
    pub scan: &'a Scan<'a>,
    /// The launcher reads with all of the user's rights, and a run may have named any file at all.
    pub may_copy: &'a dyn Fn(&SettingsFile) -> bool,
}

impl Copies {
    /// Adds the file `name`, with the settings of all of `paths`.
    pub fn add_file(&mut self, name: &Path, paths: &[PathBuf], source: &Source<'_>) {
        let mut text = Vec::new();
        for path in paths {
            self.append(&mut text, name, path, source, 0);
        }
        self.files.insert(name.into(), text);
    }

    /// Adds a common folder for `folder`, under the name that the front looks for.
    pub fn add_repository(&mut self, folder: &GitFolder, source: &Source<'_>) {
        let (name, paths) = (PathBuf::from(digest(&folder.own)), folder.settings());
        let settings = source.scan.files.get(&paths[0]).map_or(&[][..], |file| &file.settings);
        let is_on = |it: &Setting| it.value.as_ref().is_none_or(|value| value != "false");
        let has_own = settings.iter().any(|it| is_worktree_switch(it) && is_on(it));
        self.add_file(&name.join("config"), &paths[..=usize::from(has_own)], source);
        self.links.extend(SHARED.map(|part| (name.join(part), folder.common.join(part))));
        if source.scan.reached_from(&paths).into_iter().all(source.may_copy) {
            self.links.insert(name.join(ORIGINAL), paths[0].clone());
        }
    }

    /// Adds a copy that is read at the place of `file`, so its includes stay. Returns its name.
    pub fn add_as_it_is(&mut self, file: &SettingsFile) -> PathBuf {
        let (name, mut text) = (Path::new("files").join(digest(&file.real)), Vec::new());
        file.settings.iter().filter_map(secrets::cleaned).for_each(|it| it.write(&mut text));
        self.files.insert(name.clone(), text);
        name
    }

    fn append(
        &mut self,
        text: &mut Vec<u8>,
        name: &Path,
        path: &Path,
        source: &Source<'_>,
        depth: usize,
    ) {
        let Some(file) = source.scan.files.get(path).filter(|it| (source.may_copy)(it)) else {
            return;
        };
        // The worktree's own settings are in the copy, so git must not look for their file.
        let settings = file.settings.iter().filter(|it| !is_worktree_switch(it));
        for mut setting in settings.filter_map(secrets::cleaned) {
            if setting.included().is_some() {
                let included = source.scan.included(path, &setting);
                let Some(included) = included.filter(|_| depth < DEPTH_MAX) else { continue };
                let copy = digest(&included);
                let name = name.with_file_name(&copy);
                if !self.files.contains_key(&name) {
                    self.files.insert(name.clone(), Vec::new());
                    let mut text = Vec::new();
                    self.append(&mut text, &name, &included, source, depth + 1);
                    self.files.insert(name, text);
                }
                setting.value = Some(copy.into());
                anchor_condition(&mut setting, &file.real);
            }
            setting.write(text);
        }
    }

    /// Makes the folder in `parent`, unless it is there. Its name follows from its contents, so it
    /// never changes under a run. Returns its path, and whether it is new.
    pub fn store(&self, parent: &Path) -> io::Result<(PathBuf, bool)> {
        let contents = format!("{:?} {:?}", self.files, self.links);
        let folder = parent.join(digest(Path::new(&contents)));
        let is_new = !folder.exists();
        if is_new {
            super::make_folder(&folder, |draft| self.fill(draft))?;
        }
        Ok((folder, is_new))
    }

    fn fill(&self, draft: &Path) -> io::Result<()> {
        for (name, text) in &self.files {
            fs::create_dir_all(draft.join(name).with_file_name(""))?;
            let mut file = fs::File::create_new(draft.join(name))?;
            file.write_all(text)?;
            file.sync_data()?;
        }
        let mut links = self.links.iter();
        links.try_for_each(|(name, target)| std::os::unix::fs::symlink(target, draft.join(name)))
    }
}

fn is_worktree_switch(setting: &Setting) -> bool {
    setting.section == "extensions" && setting.key == "worktreeconfig"
}

/// Spells out the `./` of a `gitdir:` condition, which stands for the folder of the `original` file.
fn anchor_condition(include: &mut Setting, original: &Path) {
    let Some(condition) = &mut include.subsection else { return };
    for kind in [&b"gitdir:"[..], b"gitdir/i:"] {
        if let Some(rest) = condition.strip_prefix(kind).and_then(|it| it.strip_prefix(b"./")) {
            let folder = original.with_file_name("");
            *condition = [kind, folder.as_os_str().as_bytes(), rest].concat().into();
        }
    }
}
