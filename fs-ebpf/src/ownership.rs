//! Finds out what [`fs_common::ownership`] asks about a file, and remembers the files that a run made.

use fs_common::maps::{Area, InodeId, LEVELS, Scope};
use fs_common::ownership::{self, OTHERS_SEARCH, others_read};
use fs_common::rules::{Kind, Operation, Side};

use crate::found::Found;
use crate::kernel::{Dentry, Direct, Inode, Probed, Reader, Task};
use crate::maps::{self, CREATING, MADE, Made, Memory, REMOVING};
use crate::request::Request;
use crate::runs::Run;
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, opaque, repeat};
use crate::{far, near};

/// In place of a run's serial. Overlayfs has no generations, so there a file's records count only
/// beside this one, which goes when a new file takes the inode number.
const SAME_FILE: u64 = 0;

/// Whether these rules plainly allow an operation that the path allows, and leave nothing to
/// remember. `dentry` is the file, or the source of a rename.
#[inline(always)]
pub fn is_plain(operation: Operation, dentry: Dentry<Direct>, found: &Found) -> bool {
    let rights = found.rights();
    if !operation.is_change() {
        return !ownership::spares_private(operation, rights) || is_public(dentry, found.depth);
    }
    !ownership::needs_origin(rights)
        && match operation {
            Operation::Link => false,
            Operation::Unlink => !dentry.has_several_names(),
            _ if ownership::changes_in_place(operation) => has_one_name(dentry),
            _ => true,
        }
}

/// The same for the new name of a rename.
#[inline(always)]
pub fn is_plain_target(dentry: Dentry<Probed>, found: &Found) -> bool {
    !ownership::needs_origin(found.rights()) && !dentry.has_several_names()
}

/// Whether anyone may read the file, and pass through the `depth` folders above it.
#[inline(never)]
fn is_public(file: Dentry<Direct>, depth: u16) -> bool {
    if others_read(file.kind()) & !file.mode() != 0 {
        return false;
    }
    let mut folder = file;
    for level in 0..=opaque(near::DEPTH) {
        if level == depth.into() {
            return true;
        }
        folder = folder.parent();
        if folder.mode() & OTHERS_SEARCH == 0 {
            break;
        }
    }
    false
}

/// A removal lowers the count of names and then unhashes the dentry, all under the folder's lock.
/// So the three are read in this order.
#[inline(always)]
fn has_one_name<R: Reader>(file: Dentry<R>) -> bool {
    !file.has_several_names() && file.parent().write_lock() == 0 && file.is_hashed()
}

/// One path of a request, as one run sees it.
#[repr(C)]
struct Subject {
    dentry: Dentry<Probed>,
    /// The run's.
    serial: u64,
    /// How far the search for a private folder has come.
    folder: Dentry<Probed>,
    /// The folders above that one, up to the anchor.
    remaining: u32,
    /// Zero once the search has reached the anchor.
    is_hidden: u32,
}

impl Subject {
    #[inline(always)]
    fn at(&self, dentry: Dentry<Probed>) -> Self {
        Self { dentry, folder: dentry, ..*self }
    }
}

#[inline(always)]
fn is_private(file: Dentry<Probed>, access: u32) -> bool {
    ownership::is_private(file.mode(), access, file.owner() == Task::current().file_user())
}

impl ownership::File for Subject {
    #[inline(always)]
    fn is_foreign(&self) -> bool {
        is_foreign(&mut self.dentry.address(), self.serial) != 0
    }

    #[inline(always)]
    fn has_other_names(&self) -> bool {
        has_other_names(&mut self.dentry.address()) != 0
    }

    #[inline(always)]
    fn is_private(&self) -> bool {
        is_private(self.dentry, others_read(self.dentry.kind()))
    }

    #[inline(always)]
    fn is_in_private_folder(&self) -> bool {
        let mut search = self.at(self.dentry);
        repeat(far::DEPTH + 1, &mut search);
        search.is_hidden != 0
    }
}

impl Loop for Subject {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        try_folder(self)
    }
}

global! {
    fn try_folder(search: &mut Subject) -> Flow, else STOP, {
        if search.remaining == 0 {
            search.is_hidden = 0;
            return STOP;
        }
        (search.folder, search.remaining) = (search.folder.parent(), search.remaining - 1);
        let is_closed = is_private(search.folder, OTHERS_SEARCH) && lacks_record(search.folder, search.serial);
        if is_closed { STOP } else { CONTINUE }
    }
}

#[inline(always)]
fn lacks_record(file: Dentry<Probed>, serial: u64) -> bool {
    let mut made = Made { inode: file.identity(), serial };
    if MADE.get_ptr(&made).is_none() {
        return file.links() != 0;
    }
    made.serial = SAME_FILE;
    made.inode.generation == 0 && MADE.get_ptr(&made).is_none() && file.links() != 0
}

global! {
    fn is_foreign(dentry: &mut u64, serial: u64) -> u32, else 1, {
        lacks_record(Dentry::at(*dentry), serial).into()
    }
}

/// Tells a file from the next one to have its dentry.
#[inline(always)]
fn fingerprint(file: Dentry<Probed>) -> u64 {
    file.inode_number() ^ u64::from(file.generation()) << 32
}

global! {
    /// A file that has lost this name keeps its others, and can still be reached by a descriptor.
    fn has_other_names(dentry: &mut u64) -> u32, else 1, {
        let file = Dentry::<Probed>::at(*dentry);
        if !file.is_regular() || has_one_name(file) {
            return 0;
        }
        let is_being_removed = || maps::get_recent(&REMOVING, &(opaque(file.address() as usize) as u64)) == Some(fingerprint(file));
        (file.has_several_names() || is_being_removed() || !file.is_hashed() && file.links() != 0).into()
    }
}

/// Applies the rules to both paths of `request`, which have been located for `run`. A refusal is
/// left in [`Request::found`].
#[inline(always)]
pub fn examine(request: &mut Request, run: u32) {
    examine_side(request, run, 0);
    examine_side(request, run, 1);
}

global! {
    fn examine_side(request: &mut Request, run: u32, index: usize) -> u32, else 0, {
        let (Some(memory), Some(operation)) = (Memory::get(), Operation::from_code(request.operation as u8)) else { return 0 };
        let (index, scope) = (opaque(index) % 2, memory.scope(Run(run).slot()));
        let (dentry, found) = (request.dentries[index], &request.found[index]);
        if !found.has_path() || !operation.needs().is_some_and(|needed| found.rights().contains(needed)) {
            return 0;
        }
        let subject = Subject { dentry, serial: scope.serial, folder: dentry, remaining: found.depth.into(), is_hidden: 1 };
        let side = if index == 0 { Side::Source } else { Side::Target };
        let is_governed = found.area == Area::WORKSPACE || scope.flags & Scope::GOVERNS_HOST != 0;
        let guards_links = is_governed && !request.has_same_mode();
        match ownership::judge(operation, side, found.rights(), guards_links, &subject) {
            Ok(()) => _ = remember(request, scope.serial, index),
            Err(reason) => request.found[index].set_fault(reason),
        }
        0
    }
}

global! {
    /// Notes what later verdicts need to know about an operation that the path's file allows. The
    /// operation may yet fail, so no note gives the run more than it could have taken.
    fn remember(request: &mut Request, serial: u64, index: usize) -> u32, else 0, {
        let Some(operation) = Operation::from_code(request.operation as u8) else { return 0 };
        let index = opaque(index) % 2;
        let (file, mut address) = (request.dentries[index], request.dentries[index].address());
        let needs_origin = |index: usize| ownership::needs_origin(request.found[index].rights());
        match (operation, index) {
            (Operation::Create | Operation::Mkdir | Operation::Symlink, _) if needs_origin(0) => {
                _ = CREATING.insert(address, 0, 0);
            }
            (Operation::Link | Operation::Rename, 0)
                if (operation == Operation::Link || needs_origin(1)) && has_other_names(&mut address) == 0 =>
            {
                insert(&mut Made { inode: file.identity(), serial });
            }
            (Operation::Unlink, _) | (Operation::Rename, 1) if file.has_several_names() => {
                _ = REMOVING.insert(address, fingerprint(file), 0);
            }
            // This keeps the map from filling with temporary files.
            (Operation::Unlink, _) if needs_origin(0) => {
                _ = MADE.remove(Made { inode: file.identity(), serial });
            }
            _ => {}
        }
        0
    }
}

#[inline(always)]
fn insert(made: &mut Made) {
    _ = MADE.insert(&*made, 0, 0);
    if made.inode.generation == 0 {
        made.serial = SAME_FILE;
        _ = MADE.insert(&*made, 0, 0);
    }
}

/// Notes that `dentry` is getting `inode`, if the task's run has just made that.
#[inline(always)]
pub fn instantiate(dentry: Dentry<Direct>, inode: Inode) {
    // A look-up fills a dentry before it is hashed.
    if !dentry.is_hashed() {
        return;
    }
    // Otherwise this is a hard link.
    let is_new = || inode.kind() == Kind::Folder || inode.links() <= 1;
    if inode.generation() == 0 && is_new() {
        _ = MADE.remove(Made { inode: inode.identity(dentry.probed()), serial: SAME_FILE });
    }
    let Some(run) = Run::first() else { return };
    let address = opaque(dentry.address() as usize) as u64;
    if CREATING.get_ptr(address).is_some() && CREATING.remove(address).is_ok() && is_new() {
        record(&mut inode.identity(dentry.probed()), run.0);
    }
}

/// Notes a file that an open has made. FUSE makes one in the course of a look-up.
#[inline(always)]
pub fn opened_new(file: Dentry<Probed>, run: Run) {
    if !file.has_several_names() {
        record_dentry(&mut file.address(), run.0);
    }
}

global! {
    fn record_dentry(dentry: &mut u64, first: u32) -> u32, else 0, {
        record(&mut Dentry::<Probed>::at(*dentry).identity(), first)
    }
}

global! {
    /// A file belongs to each run that its maker is in.
    fn record(inode: &mut InodeId, first: u32) -> u32, else 0, {
        let Some(memory) = Memory::get() else { return 0 };
        let mut next = Some(Run(first));
        for _ in 0..opaque(LEVELS as usize) {
            let Some(run) = next else { break };
            insert(&mut Made { inode: *inode, serial: memory.scope(run.slot()).serial });
            next = run.next();
        }
        0
    }
}
