//! Closes git's copies for a launch or a registration, and gives the terms that keep them closed.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::Disk;
use super::rules::{WHY, are_closed, close_packs, reopen};
use super::survey::Surveyed;
use super::{Cache, HistoryError, Reader};
use crate::confinement::{CompileError, Confinement, Terms, state_folder};
use crate::events::{Context, Event};
use crate::layout::{Layout, Place};
use crate::text::quoted;

const NAMED_MAX: usize = 3;

/// What a run needs, now that git's copies have been dealt with.
#[derive(Debug, Default)]
pub struct Closed {
    /// The terms to run under, if they are not the ones that were given.
    pub terms: Option<Terms>,
    /// Records that the user has let the run read the copies.
    pub accepted: Option<Event>,
    /// What the user should be told, a line each.
    pub notices: Vec<String>,
}

impl Closed {
    /// Shows the notices as those of `program`, and puts the new terms into `confinement`. Returns
    /// the event to record.
    ///
    /// # Errors
    /// If the new terms make the automaton too large.
    pub fn apply(
        self,
        program: &str,
        confinement: &mut Arc<Confinement>,
    ) -> Result<Option<Event>, CompileError> {
        for notice in self.notices {
            _ = writeln!(io::stderr(), "{program}: {notice}");
        }
        if let Some(terms) = self.terms {
            *confinement = Arc::new(Confinement::lazy(terms, confinement.layout().clone()));
            confinement.compile_inside()?;
        }
        Ok(self.accepted)
    }
}

impl Reader<'_> {
    /// Moves every copy of a denied file out of the run's reach, unless the user has chosen to
    /// `accept` them. The first look at a large repository blocks for some seconds.
    ///
    /// # Errors
    /// As for [`Self::admit`], and then nothing has been moved; or if copies cannot be closed.
    pub fn close(
        self,
        confinement: &Confinement,
        accept: bool,
        context: &Context,
    ) -> Result<Closed, HistoryError> {
        if accept {
            return self.accept(confinement, context);
        }
        let mut found = self.survey(confinement, |survey| {
            let mut found = survey.read();
            if found.failures.is_empty() && found.exposed.hidden.is_empty() {
                survey.close(&mut found, self.user.is_none());
            }
            found
        })?;
        found.verdict()?;
        Ok(closed(&found, confinement))
    }

    /// As [`Self::close`], but nothing stops the launch. Copies in the index and in `HEAD` are
    /// closed like the others, and where that fails, all the objects of the repository are.
    ///
    /// # Errors
    /// If this process cannot take on the rights of the run's user.
    pub fn close_anyhow(self, confinement: &Confinement) -> Result<Closed, HistoryError> {
        let found = self.survey(confinement, |survey| {
            let mut found = survey.read();
            survey.close(&mut found, self.user.is_none());
            found
        })?;
        let (mut closed, disk) = (closed(&found, confinement), Disk::new(self.root));
        for (error, folders) in &found.failures {
            let terms = closed.terms.get_or_insert_with(|| confinement.terms().clone());
            for folder in folders {
                let real = disk.find(folder).ok().flatten().and_then(|it| disk.real_path(&it).ok());
                let path = real.as_ref().unwrap_or(folder).as_os_str().as_bytes();
                confinement.layout().locate(path).inspect(|place| terms.close(place, WHY));
            }
            if let HistoryError::Unreadable { repository, source: cause }
            | HistoryError::Unclosed { repository, cause } = error
            {
                closed.notices.push(format!(
                    "all of git's objects in {} are closed to the run, because the copies of \
                     denied files cannot be closed alone: {cause}",
                    quoted(repository.as_os_str().as_bytes())
                ));
            }
        }
        Ok(closed)
    }

    fn accept(self, confinement: &Confinement, context: &Context) -> Result<Closed, HistoryError> {
        Ok(Closed { accepted: self.admit(confinement, true, context)?, ..Closed::default() })
    }
}

/// [`Reader::close`] for `fs-agent run`. If it `is_nested` in another run, the cache is out of
/// reach, and each try would be listed as a refusal.
///
/// # Errors
/// The same.
pub fn close(
    confinement: &Confinement,
    accept: bool,
    is_nested: bool,
    context: &Context,
) -> Result<Closed, HistoryError> {
    let cache = host_cache(confinement).filter(|_| !is_nested);
    Reader { cache: cache.as_ref(), ..Reader::default() }.close(confinement, accept, context)
}

/// Closes the copies for the drop-in launcher. That must not stop, since it would then also refuse
/// the command that mends the project. `cache` comes from [`container_cache`].
///
/// # Errors
/// None that a repository can cause.
pub fn close_in_container(
    confinement: &Confinement,
    cache: Option<&Cache>,
    accept: bool,
    context: &Context,
) -> Result<Closed, HistoryError> {
    let reader = Reader { cache, ..Reader::default() };
    if accept { reader.accept(confinement, context) } else { reader.close_anyhow(confinement) }
}

/// The cache of the drop-in launcher, which `terms` then close. The launcher starts every command
/// in its container, and it makes the folder before the first, so no command has written there.
pub fn container_cache(terms: &mut Terms, layout: &Layout) -> Option<Cache> {
    let user = rustix::process::geteuid().as_raw();
    let folder = fs::canonicalize("/tmp").ok()?.join(format!(".fs-agent-history-{user}"));
    let place = layout.locate(folder.as_os_str().as_bytes())?;
    terms.close(&place, "what the launcher knows about git's objects");
    if matches!(place, Place::Workspace(_)) {
        return None;
    }
    _ = DirBuilder::new().mode(0o700).create(&folder);
    let stat = folder.symlink_metadata().ok()?;
    let is_private = stat.is_dir() && stat.uid() == user && stat.mode() & 0o777 == 0o700;
    is_private.then(|| Cache::in_folder(folder))
}

/// The cache of `fs-agent run`, where no run on the host can write.
pub(super) fn host_cache(confinement: &Confinement) -> Option<Cache> {
    let folder = state_folder().filter(|_| confinement.terms().governs_host());
    folder.map(|folder| Cache::in_folder(folder.join("history")))
}

fn closed(found: &Surveyed, confinement: &Confinement) -> Closed {
    let (layout, rules) = (confinement.layout(), &found.rules);
    let folders = rules.folders.iter().filter_map(|(path, own)| Some((layout.locate(path)?, own)));
    let mut folders: Vec<_> = folders.collect();
    folders.retain(|(folder, own)| own.is_some() || !are_closed(confinement.terms(), folder));
    let needs_rules = !folders.is_empty() || !rules.leftovers.is_empty();
    let terms = needs_rules.then(|| {
        let mut terms = confinement.terms().clone();
        for (folder, _) in folders.iter().filter(|it| !are_closed(confinement.terms(), &it.0)) {
            close_packs(&mut terms, folder, "");
        }
        for (folder, own) in &folders {
            own.as_ref().inspect(|prefix| reopen(&mut terms, folder, prefix));
        }
        for place in rules.leftovers.iter().filter_map(|path| layout.locate(path)) {
            terms.close(&place, "git left it half-written, and it may hold denied files");
        }
        terms
    });
    let notices = (!found.moved.is_empty()).then(|| moved(found, layout.workspace()));
    Closed { terms, accepted: None, notices: notices.into_iter().collect() }
}

fn moved(found: &Surveyed, workspace: &Path) -> String {
    let name = |path: &PathBuf| {
        quoted(path.strip_prefix(workspace).unwrap_or(path).as_os_str().as_bytes()).to_string()
    };
    let named: Vec<String> = found.moved.iter().take(NAMED_MAX).map(name).collect();
    let more = match found.moved.len() - named.len() {
        0 => String::new(),
        rest => format!(" and {rest} more"),
    };
    format!(
        "closed git's copies of {}{more} to the run; git outside it still has them",
        named.join(", ")
    )
}
