//! Path resolution, as the kernel would do it for the caller.

use std::borrow::Cow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bstr::ByteSlice;
use fs_common::PATH_MAX;
use fs_common::rules::Operation;
use rustix::fs::{Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, geteuid};

use super::{Found, HOLD, Location, Name, Proxy, Status, is_protected};
use crate::layout::below;

/// The kernel's `MAXSYMLINKS`.
const LINKS_MAX: u32 = 40;
const NO_SYMLINK_FOLLOWING: StatVfsMountFlags = StatVfsMountFlags::from_bits_retain(0x2000);
const SCOPED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::IN_ROOT);

/// What `/proc` shows of any process to any user. The kernel would show this process far more of
/// itself, so the rest is closed by name.
const PUBLIC_ENTRIES: [&[u8]; 17] = [
    b"",
    b"attr",
    b"cgroup",
    b"children",
    b"cmdline",
    b"comm",
    b"limits",
    b"loginuid",
    b"mountinfo",
    b"mounts",
    b"net",
    b"oom_score",
    b"oom_score_adj",
    b"stat",
    b"statm",
    b"status",
    b"task",
];

/// Where a walk stands.
pub(super) enum Spot<'a> {
    /// The resolver's root.
    Root,
    /// A folder with its name, unless only the kernel knows that.
    Lent(BorrowedFd<'a>, Option<&'a Name>),
    /// The same for a file that the walk has reached.
    Held(OwnedFd, Option<Name>),
}

impl From<Found<'_>> for Spot<'_> {
    fn from(found: Found) -> Self {
        Self::Held(found.fd, Some(found.name))
    }
}

/// Where a symlink leads.
pub(super) enum Lead {
    Text(Vec<u8>),
    /// A link in `/proc` that stands for a file, whatever its name.
    File(OwnedFd),
}

/// A name in a folder that has been resolved. The name need not exist.
pub(super) struct Entry<'a> {
    pub(super) folder: Found<'a>,
    /// The last step as it was written, with any slashes after it.
    pub(super) written: Vec<u8>,
}

impl Entry<'_> {
    pub(super) fn bare(&self) -> &[u8] {
        &self.written[..self.written.find_byte(b'/').unwrap_or(self.written.len())]
    }

    pub(super) fn has_slash(&self) -> bool {
        self.written.ends_with(b"/")
    }

    /// Whether it is a real name. The kernel makes, moves and removes no other.
    pub(super) fn is_ordinary(&self) -> bool {
        !matches!(self.bare(), b"" | b"." | b"..")
    }

    /// What has the name now.
    pub(super) fn occupant(&self) -> Result<Option<Status>> {
        match Status::at(&self.folder, self.bare()) {
            Err(Errno::NOENT) if self.folder.status.links > 0 => Ok(None),
            other => other.map(Some),
        }
    }
}

/// The resolution of one path.
pub(super) struct Walk<'a, 'b> {
    proxy: Proxy<'a>,
    /// Where `/` leads and `..` stops, if not at the resolver's root.
    root: Option<Found<'a>>,
    flags: ResolveFlags,
    at: Location<'b>,
    pub(super) links: u32,
}

impl<'a, 'b> Walk<'a, 'b> {
    pub(super) fn new(proxy: Proxy<'a>, at: Location<'b>, flags: ResolveFlags) -> Result<Self> {
        match at.path.len() {
            0 => return Err(Errno::NOENT),
            PATH_MAX.. => return Err(Errno::NAMETOOLONG),
            _ => {}
        }
        let root = match at.folder {
            Some(folder) if flags.intersects(SCOPED) => {
                Some(rustix::io::fcntl_dupfd_cloexec(folder, 0)?)
            }
            _ => proxy.caller.root()?,
        };
        let root = root.map(|root| proxy.resolver.adopt(root)).transpose()?;
        Ok(Self { proxy, root, flags, at, links: 0 })
    }

    pub(super) fn start(&self) -> Result<Spot<'b>> {
        match self.at.folder {
            Some(folder) if !self.at.path.starts_with(b"/") => Ok(Spot::Lent(folder, None)),
            _ => self.top(),
        }
    }

    /// The file at `path` from `spot`.
    pub(super) fn file(
        &mut self,
        mut spot: Spot<'b>,
        path: &[u8],
        follow: bool,
    ) -> Result<Found<'a>> {
        let mut path = Cow::Borrowed(path);
        'leap: loop {
            let mut rest = without_leading_slashes(&path);
            match self.leap(&spot, rest, follow) {
                Ok(Some(end)) => return self.settle(end),
                Ok(None) | Err(Errno::LOOP) => {}
                Err(error) => return Err(error),
            }
            while !rest.is_empty() {
                let (step, after) = rest.split_at(rest.find_byte(b'/').unwrap_or(rest.len()));
                let next = without_leading_slashes(after);
                // The next step makes the same checks, and a link can hold thousands of these.
                if step == b"." && !next.is_empty() {
                    rest = next;
                    continue;
                }
                let flags = match (after.is_empty(), follow) {
                    (false, _) => OFlags::DIRECTORY,
                    (true, true) => OFlags::empty(),
                    (true, false) => OFlags::NOFOLLOW,
                };
                spot = match self.step(&spot, step, flags) {
                    Err(Errno::LOOP) => {
                        let folder = self.settle(spot)?;
                        match self.follow(&folder, step, next.is_empty())? {
                            Lead::Text(text) => {
                                spot = self.origin(folder, &text)?;
                                path = Cow::Owned([&text, after].concat());
                                continue 'leap;
                            }
                            Lead::File(file) => {
                                if !after.is_empty() && !Status::of(&file)?.file_type.is_dir() {
                                    return Err(Errno::NOTDIR);
                                }
                                Spot::Held(file, None)
                            }
                        }
                    }
                    other => other?,
                };
                rest = next;
            }
            return self.settle(spot);
        }
    }

    /// The folder that holds the last step of `path` from `spot`.
    pub(super) fn entry(&mut self, spot: Spot<'b>, path: &[u8]) -> Result<Entry<'a>> {
        let end = path.rfind_not_byteset("/").unwrap_or(0);
        let (folder, written) = path.split_at(path[..end].rfind_byte(b'/').map_or(0, |at| at + 1));
        let folder = self.file(spot, &[folder, b"."].concat(), true)?;
        Ok(Entry { folder, written: written.into() })
    }

    /// The file that has the entry's name, which is not followed.
    pub(super) fn occupant(&self, entry: &Entry) -> Result<Found<'a>> {
        let name = if entry.bare().is_empty() { b"." } else { entry.bare() };
        let folder = Spot::Lent(entry.folder.as_fd(), Some(&entry.folder.name));
        self.settle(self.step(&folder, name, OFlags::NOFOLLOW)?)
    }

    /// Where the text of a link in `folder` starts from.
    pub(super) fn origin(&self, folder: Found, text: &[u8]) -> Result<Spot<'b>> {
        if !text.starts_with(b"/") {
            return Ok(folder.into());
        }
        let top = self.top()?;
        if self.flags.contains(ResolveFlags::NO_XDEV)
            && Status::of(self.fd(&top))?.mount != folder.status.mount
        {
            return Err(Errno::XDEV);
        }
        Ok(top)
    }

    /// Judges and reads the link `name` in `folder`.
    pub(super) fn follow(&mut self, folder: &Found, name: &[u8], is_last: bool) -> Result<Lead> {
        self.links += 1;
        if self.links > LINKS_MAX {
            return Err(Errno::LOOP);
        }
        // The kernel's own defences against planted links apply only when it does the following.
        if is_last && folder.status.mode.contains(Mode::SVTX | Mode::WOTH) {
            let owner = Status::at(folder, name)?.owner;
            let trusted = [geteuid().as_raw(), folder.status.owner].contains(&owner);
            if !trusted && is_protected("symlinks", 1) {
                return Err(Errno::ACCESS);
            }
        }
        if self.flags.contains(ResolveFlags::NO_SYMLINKS)
            || rustix::fs::fstatvfs(folder)?.f_flag.contains(NO_SYMLINK_FOLLOWING)
        {
            return Err(Errno::LOOP);
        }
        self.proxy.hear(Operation::Follow, &folder.child(name)).enforce(|| Ok(())).map(drop)?;
        if let Some(lead) = self.follow_in_procfs(folder, name)? {
            return Ok(lead);
        }
        match rustix::fs::readlinkat(folder, name, Vec::new()) {
            Ok(text) if text.is_empty() => Err(Errno::NOENT),
            Ok(text) => Ok(Lead::Text(text.into_bytes())),
            // It has just been replaced by something else.
            Err(Errno::INVAL) => Ok(Lead::Text(name.into())),
            Err(error) => Err(error),
        }
    }

    /// The links whose meaning depends on who follows them.
    fn follow_in_procfs(&self, folder: &Found, name: &[u8]) -> Result<Option<Lead>> {
        let Some(inside) = folder.in_procfs() else { return Ok(None) };
        let link = inside.join(name);
        let text = match link.path().map(|path| path.as_bytes()) {
            Some(b"/self") => self.proxy.caller.ids()?.0.to_string(),
            Some(b"/thread-self") => {
                let (process, thread) = self.proxy.caller.ids()?;
                format!("{process}/task/{thread}")
            }
            _ if process_entry(&link).is_none() => return Ok(None),
            _ => {
                self.proxy.guard_process(folder, &link, false)?;
                let flags = self.flags - ResolveFlags::CACHED;
                let file = rustix::fs::openat2(folder, name, HOLD, Mode::empty(), flags)?;
                return Ok(Some(Lead::File(file)));
            }
        };
        Ok(Some(Lead::Text(text.into())))
    }

    /// The whole of `rest` at once, which works unless it holds a link. `None`: go step by step.
    fn leap(&self, spot: &Spot, rest: &[u8], follow: bool) -> Result<Option<Spot<'b>>> {
        let flags = if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        let climb = end_of_last_climb(rest);
        if rest.len() >= PATH_MAX || (climb > 0 && self.root.is_some()) {
            return Ok(None);
        }
        let (up, down) = (&rest[..climb], without_leading_slashes(&rest[climb..]));
        if up.is_empty() {
            return self.descend(spot, if down.is_empty() { b"." } else { down }, flags).map(Some);
        }
        // A folder can move while we are inside it, so only the kernel knows where `..` led.
        let top = Spot::Held(self.hold(spot, up, OFlags::empty())?, None);
        if down.is_empty() { Ok(Some(top)) } else { self.descend(&top, down, flags).map(Some) }
    }

    /// One name. `ELOOP` means that it is a link to be followed.
    fn step(&self, spot: &Spot, name: &[u8], flags: OFlags) -> Result<Spot<'b>> {
        if name != b".." {
            return self.descend(spot, name, flags);
        }
        let Some(root) = &self.root else {
            return Ok(Spot::Held(self.hold(spot, name, flags)?, None));
        };
        if Status::of(self.fd(spot))?.is_at(&root.status) {
            let here = self.descend(spot, b".", flags)?;
            let escapes = self.flags.contains(ResolveFlags::BENEATH);
            return if escapes { Err(Errno::XDEV) } else { Ok(here) };
        }
        let above = self.proxy.resolver.adopt(self.hold(spot, name, flags)?)?;
        let inside = root.name.path().zip(above.name.path()).and_then(|(a, b)| below(a, b));
        if inside.is_none() && self.flags.intersects(SCOPED) {
            return Err(Errno::AGAIN);
        }
        Ok(above.into())
    }

    fn descend(&self, spot: &Spot, steps: &[u8], flags: OFlags) -> Result<Spot<'b>> {
        let fd = self.hold(spot, steps, flags)?;
        Ok(Spot::Held(fd, Some(self.name(spot)?.join(steps))))
    }

    fn hold(&self, spot: &Spot, steps: &[u8], flags: OFlags) -> Result<OwnedFd> {
        let resolve = ResolveFlags::NO_SYMLINKS | (self.flags & ResolveFlags::NO_XDEV);
        rustix::fs::openat2(self.fd(spot), steps, HOLD | flags, Mode::empty(), resolve)
    }

    pub(super) fn settle(&self, spot: Spot) -> Result<Found<'a>> {
        let resolver = self.proxy.resolver;
        match spot {
            Spot::Held(fd, Some(name)) => resolver.identify(fd, name),
            Spot::Held(fd, None) => resolver.adopt(fd),
            _ => self.settle(self.descend(&spot, b".", OFlags::empty())?),
        }
    }

    fn top(&self) -> Result<Spot<'b>> {
        if self.flags.contains(ResolveFlags::BENEATH) {
            return Err(Errno::XDEV);
        }
        let Some(root) = &self.root else { return Ok(Spot::Root) };
        Ok(Spot::Held(rustix::io::fcntl_dupfd_cloexec(root, 0)?, Some(root.name.clone())))
    }

    fn fd<'s>(&'s self, spot: &'s Spot) -> BorrowedFd<'s> {
        match spot {
            Spot::Root => self.proxy.resolver.root.as_fd(),
            Spot::Lent(fd, _) => *fd,
            Spot::Held(fd, _) => fd.as_fd(),
        }
    }

    fn name<'s>(&self, spot: &'s Spot) -> Result<Cow<'s, Name>> {
        match spot {
            Spot::Root => Ok(Cow::Owned(Name::Path("/".into()))),
            Spot::Lent(_, Some(name)) => Ok(Cow::Borrowed(name)),
            Spot::Held(_, Some(name)) => Ok(Cow::Borrowed(name)),
            _ => self.proxy.resolver.name_of(self.fd(spot)).map(Cow::Owned),
        }
    }
}

impl<'a> Proxy<'a> {
    /// The file at a path. Each link on the way is judged, and the file itself is not.
    pub fn find(self, at: Location, follow: bool) -> Result<Found<'a>> {
        let mut walk = Walk::new(self, at, ResolveFlags::empty())?;
        walk.file(walk.start()?, at.path, follow)
    }

    /// As [`Self::find`], following links, from a folder that has been found.
    pub fn find_in(self, folder: &Found, path: &[u8]) -> Result<Found<'a>> {
        let at = Location { folder: Some(folder.as_fd()), path };
        let mut walk = Walk::new(self, at, ResolveFlags::empty())?;
        let start = match walk.start()? {
            Spot::Lent(fd, _) => Spot::Lent(fd, Some(&folder.name)),
            top => top,
        };
        walk.file(start, path, true)
    }

    pub(super) fn entry(self, at: Location) -> Result<Entry<'a>> {
        let mut walk = Walk::new(self, at, ResolveFlags::empty())?;
        walk.entry(walk.start()?, at.path)
    }

    /// Refuses the private entries of a process that is not the caller's to inspect. `inside` is
    /// the entry's path in the procfs that holds `near`.
    pub(super) fn guard_process(self, near: &Found, inside: &Name, only_reads: bool) -> Result<()> {
        let Some((process, entry)) = process_entry(inside) else { return Ok(()) };
        // Another procfs may number the processes of another namespace.
        let is_ours = near.status.identity.device == self.resolver.proc_device;
        if (only_reads && PUBLIC_ENTRIES.contains(&entry))
            || (is_ours && self.caller.may_inspect(process))
        {
            return Ok(());
        }
        let shared = if is_ours { self.caller.shared_wards(process) } else { 0 };
        Err(self.refuse_from(shared, Operation::Trace, fs_common::rules::Reason::Escape))
    }
}

/// The process that a path in procfs belongs to, and the name of its entry.
fn process_entry(inside: &Name) -> Option<(Pid, &[u8])> {
    let mut steps = inside.path()?.split_str("/").skip(1);
    let process = Pid::from_raw(steps.next()?.to_str().ok()?.parse::<i32>().ok()?.max(0))?;
    let entry = match steps.next() {
        Some(b"task") => steps.nth(1),
        entry => entry,
    };
    Some((process, entry.unwrap_or_default()))
}

fn without_leading_slashes(path: &[u8]) -> &[u8] {
    &path[path.iter().take_while(|&&byte| byte == b'/').count()..]
}

/// The length of `path` up to the end of its last `..`, or 0.
pub(super) fn end_of_last_climb(path: &[u8]) -> usize {
    let mut end = path.len();
    for step in path.rsplit(|&byte| byte == b'/') {
        if step == b".." {
            return end;
        }
        end = end.saturating_sub(step.len() + 1);
    }
    0
}
