//! One call that waits for the broker, and the thread that made it.

use std::cell::{Cell, OnceCell};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use fs_common::PATH_MAX;
use fs_common::rules::{Operation, Reason};
use rustix::fs::Mode;
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::broker::Broker;
use super::calls::memory;
use super::layers::Layer;
use super::procfs::{Profile, Stat};
use super::table;
use crate::observation::{Attempt, Observation};
use crate::resolve::{Caller, Found, Identity, Location, Proxy, Ward};
use crate::sys::seccomp::{Notice, Reply};

/// `PIDFD_THREAD`, from Linux 6.9.
const OF_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL.cast_unsigned());

/// The kernel's limit on an argument that later versions may extend.
const STRUCTURE_MAX: usize = 4096;

pub(super) type Outcome = Result<Reply>;

/// A register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Arg(pub(super) u64);

impl Arg {
    pub(super) const fn new(value: i32) -> Self {
        Self((value as i64).cast_unsigned())
    }

    #[expect(clippy::cast_possible_truncation, reason = "the kernel ignores the upper half too")]
    pub(super) fn uint(self) -> u32 {
        self.0 as u32
    }

    pub(super) fn int(self) -> i32 {
        self.uint().cast_signed()
    }

    pub(super) fn size(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }

    pub(super) fn is_null(self) -> bool {
        self.0 == 0
    }

    /// This address, `bytes` further on.
    pub(super) fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    /// The 64-bit word at `index` of a structure that has been read.
    pub(super) fn field(bytes: &[u8], index: usize) -> Self {
        Self(bytes.as_chunks().0.get(index).map_or(0, |&word| u64::from_ne_bytes(word)))
    }
}

/// A path, copied out of the caller's reach, and the folder that it starts from.
pub(super) struct Path {
    pub(super) folder: Option<OwnedFd>,
    pub(super) text: Vec<u8>,
}

impl Path {
    pub(super) fn location(&self) -> Location<'_> {
        Location { folder: self.folder.as_ref().map(AsFd::as_fd), path: &self.text }
    }
}

pub(super) struct Call<'a> {
    pub(super) broker: &'a Arc<Broker>,
    pub(super) layer: Arc<Layer>,
    pub(super) thread: Pid,
    pub(super) id: u64,
    operation: Operation,
    profile: OnceCell<Result<Profile>>,
    /// Set when the kernel has refused the broker a look at the caller.
    is_sealed: Cell<bool>,
    /// Set when the file that is opened shows a process's memory.
    pub(super) opened_memory: Cell<Option<memory::Entry>>,
    /// Set when that file is a FIFO, with whether the open is still to be made.
    pub(super) opened_fifo: Cell<Option<(Identity, bool)>>,
}

impl<'a> Call<'a> {
    /// Works out the answer to `notice`.
    pub(super) fn answer(broker: &'a Arc<Broker>, notice: &Notice) -> Outcome {
        let served = table::find(notice.number).ok_or(Errno::NOSYS)?;
        broker.tracer.before_call(notice.thread);
        broker.execs.before_call(broker, notice.thread);
        let layer = broker.layers.of(notice.thread).ok_or(Errno::ACCESS)?;
        let call = Self::new(broker, layer, notice.thread, notice.id, served.operation);
        match (served.handler)(&call, notice.arguments.map(Arg)) {
            Err(_) if call.is_sealed.get() => {
                Err(call.proxy().refuse(call.operation, Reason::Unreadable))
            }
            outcome => outcome,
        }
    }

    /// For judging what `thread` has loaded. No call waits, so nothing can be done for it.
    pub(super) fn after_exec(broker: &'a Arc<Broker>, layer: Arc<Layer>, thread: Pid) -> Self {
        Self::new(broker, layer, thread, 0, Operation::Execute)
    }

    fn new(
        broker: &'a Arc<Broker>,
        layer: Arc<Layer>,
        thread: Pid,
        id: u64,
        operation: Operation,
    ) -> Self {
        let (profile, is_sealed, opened_memory, opened_fifo) = Default::default();
        Self {
            broker,
            layer,
            thread,
            id,
            operation,
            profile,
            is_sealed,
            opened_memory,
            opened_fifo,
        }
    }

    /// For looking, which is harmless even if the caller has died and its id is another's.
    pub(super) fn proxy(&self) -> Proxy<'_> {
        self.broker.resolver.on_behalf_of(self)
    }

    /// For acting, once every argument has been read: makes sure that they were the caller's.
    pub(super) fn confirmed(&self) -> Result<Proxy<'_>> {
        if self.broker.listener.is_waiting(self.id) { Ok(self.proxy()) } else { Err(Errno::SRCH) }
    }

    /// Sends the caller a signal, as the kernel does along with `error`.
    pub(super) fn fail_with_signal(&self, error: Errno, signal: i32) -> Errno {
        let send =
            |it: &Profile| crate::sys::signal::send_to_thread(it.process, self.thread, signal);
        if self.profile().and_then(send).is_ok() {
            // Older kernels discard an answer that comes while the signal is waking the caller.
            let is_awake = || self.broker.procfs.stat(self.thread).is_ok_and(|it| it.state == b'R');
            for _ in (0..1000).take_while(|_| is_awake()) {
                std::thread::sleep(std::time::Duration::from_micros(100));
            }
        }
        error
    }

    pub(super) fn refuse_escape(&self) -> Errno {
        self.proxy().refuse(self.operation, Reason::Escape)
    }

    /// The same for reaching a process, which the runs that hold it too do not mind.
    pub(super) fn refuse_reaching(&self, other: Pid) -> Errno {
        self.proxy().refuse_from(self.shared_wards(other), self.operation, Reason::Escape)
    }

    pub(super) fn profile(&self) -> Result<&Profile> {
        let profile = self.profile.get_or_init(|| self.broker.procfs.profile(self.thread));
        profile.as_ref().map_err(|&error| error)
    }

    pub(super) fn read(&self, at: Arg, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        self.read_into(at, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn read_into(&self, at: Arg, bytes: &mut [u8]) -> Result<()> {
        let whole =
            self.noting_seal(self.broker.procfs.peek(self.thread, at.0, bytes))? == bytes.len();
        if whole { Ok(()) } else { Err(Errno::FAULT) }
    }

    pub(super) fn write(&self, at: Arg, bytes: &[u8]) -> Result<()> {
        self.confirmed()?;
        self.broker.procfs.poke(self.thread, at.0, bytes).map(drop)
    }

    /// A structure of `size` bytes of which `known` are understood. Any others must be zero.
    pub(super) fn read_extensible(&self, at: Arg, size: Arg, known: usize) -> Result<Vec<u8>> {
        match size.size() {
            size if size < known => Err(Errno::INVAL),
            size if size > STRUCTURE_MAX => Err(Errno::TOOBIG),
            size => {
                let bytes = self.read(at, size)?;
                if bytes[known..].iter().all(|&byte| byte == 0) {
                    Ok(bytes)
                } else {
                    Err(Errno::TOOBIG)
                }
            }
        }
    }

    /// A C string shorter than `PATH_MAX`, without its NUL.
    pub(super) fn text(&self, at: Arg) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        // Most are short, and each further page would have to be pinned.
        for size in [256, PATH_MAX] {
            text.resize(size, 0);
            let read = self.noting_seal(self.broker.procfs.peek(self.thread, at.0, &mut text))?;
            match text[..read].iter().position(|&byte| byte == 0) {
                Some(end) => {
                    text.truncate(end);
                    return Ok(text);
                }
                None if read < size => return Err(Errno::FAULT),
                None => {}
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    /// The path argument of an `*at` call.
    pub(super) fn path(&self, folder: Arg, text: Arg) -> Result<Path> {
        self.path_from(folder, self.text(text)?)
    }

    pub(super) fn path_from(&self, folder: Arg, text: Vec<u8>) -> Result<Path> {
        let is_relative = text.first().is_some_and(|&first| first != b'/');
        Ok(Path { folder: is_relative.then(|| self.hold(folder)).transpose()?, text })
    }

    /// Holds the file behind one of the caller's descriptors, or behind `AT_FDCWD`.
    pub(super) fn hold(&self, fd: Arg) -> Result<OwnedFd> {
        let held = match fd.int() {
            libc::AT_FDCWD => self.broker.procfs.hold(self.thread, format_args!("cwd")),
            fd => self.broker.procfs.hold(self.thread, format_args!("fd/{fd}")),
        };
        self.noting_seal(held)
            .map_err(|error| if error == Errno::NOENT { Errno::BADF } else { error })
    }

    /// One of the caller's descriptors itself. Needs [`super::kernel::Kernel::lends_descriptors`].
    pub(super) fn borrow(&self, fd: i32) -> Result<OwnedFd> {
        let owner = pidfd_open(self.thread, OF_THREAD)
            .or_else(|_| pidfd_open(self.profile()?.process, PidfdFlags::empty()))?;
        self.noting_seal(pidfd_getfd(owner, fd, PidfdGetfdFlags::empty()))
    }

    /// Whether this process or thread is in the caller's layer, or in one beneath it.
    pub(super) fn reaches(&self, other: Pid) -> Result<bool> {
        if other == self.thread || other == self.profile()?.process {
            return Ok(true);
        }
        let Broker { procfs, layers, id, .. } = &**self.broker;
        // A nested run's launcher has its mark, but stands outside its Landlock domain.
        let is_launcher = |launcher| procfs.profile(other).is_ok_and(|it| it.process == launcher);
        Ok(procfs.descends_from(other, *id)?
            && layers.of(other).is_some_and(|layer| layer.is_within(&self.layer))
            && !self.layer.launcher.is_some_and(is_launcher))
    }

    fn noting_seal<T>(&self, result: Result<T>) -> Result<T> {
        if matches!(result, Err(Errno::PERM | Errno::ACCESS)) {
            self.is_sealed.set(true);
        }
        result
    }
}

impl Caller for Call<'_> {
    fn wards(&self) -> &[Arc<Ward>] {
        &self.layer.wards
    }

    fn report(&self, ward: usize, mut attempt: Attempt) {
        let journal = &self.layer.journals[ward];
        if attempt.refusal.is_none() && !journal.wants_changes() {
            return;
        }
        let profile = self.profile().ok();
        attempt.program = profile.map(|profile| profile.program.clone()).unwrap_or_default();
        let pid = profile.map_or(self.thread, |profile| profile.process).as_raw_pid();
        journal.observe(Observation { attempt, pid: pid.cast_unsigned(), at: SystemTime::now() });
    }

    fn root(&self) -> Result<Option<OwnedFd>> {
        let may_differ = self.broker.has_seen_chroot.load(Ordering::Acquire);
        may_differ.then(|| self.broker.procfs.hold(self.thread, format_args!("root"))).transpose()
    }

    fn ids(&self) -> Result<(Pid, Pid)> {
        Ok((self.profile()?.process, self.thread))
    }

    fn may_inspect(&self, process: Pid) -> bool {
        self.reaches(process) == Ok(true)
    }

    fn shared_wards(&self, process: Pid) -> usize {
        let is_inside = self.broker.procfs.descends_from(process, self.broker.id) == Ok(true);
        let layer = self.broker.layers.of(process).filter(|_| is_inside);
        layer.map_or(0, |it| self.layer.shared_depth(&it.marks)).min(self.layer.marks.len() - 1)
    }

    fn umask(&self) -> Result<Option<Mode>> {
        Ok(Some(self.profile()?.umask.ok_or(Errno::SRCH)?))
    }

    fn terminal(&self) -> Result<Option<u64>> {
        let Stat { terminal, .. } = self.broker.procfs.stat(self.thread)?;
        match terminal {
            0 => Err(Errno::NXIO),
            _ if terminal == self.broker.procfs.stat(self.broker.id)?.terminal => Ok(None),
            _ => Ok(Some(terminal)),
        }
    }

    fn holds_terminal(&self, terminal: &Found, index: u32, operation: Operation) -> bool {
        super::terminals::is_own(self, terminal, index, operation) == Ok(true)
    }

    fn will_open(&self, file: &Found) {
        self.opened_memory.set(memory::Entry::of(file));
        self.opened_fifo
            .set(file.status().file_type.is_fifo().then(|| (file.status().identity, false)));
        self.broker.handovers.before_opening(file.status().identity);
    }

    fn takes_over_fifo(&self) -> bool {
        self.opened_fifo.update(|fifo| fifo.map(|(identity, _)| (identity, true)));
        true
    }

    fn will_wait(&self) {
        super::pool::recruit(self.broker);
    }
}
