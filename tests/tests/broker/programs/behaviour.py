"""Checks details of system calls that a broker could get wrong, and prints each case's name."""

import array
import ctypes
import errno
import fcntl
import os
import pty
import resource
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
CASES: list[Callable[[], None]] = []
case = CASES.append
NO_SYMLINKS, BENEATH, IN_ROOT = 4, 8, 16


def error_of(action: Callable[[], object]) -> str:
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "none"


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def openat2(folder: int, path: bytes, flags: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags, 0, resolve)
    return checked(libc.syscall(437, folder, path, how, ctypes.c_size_t(len(how))))


def mode(path: str) -> int:
    return stat.S_IMODE(os.stat(path).st_mode)


def wait_until_asleep(pid: int) -> None:
    """Returns once the process has been seen asleep several times in a row."""
    seen = 0
    while seen < 5:
        time.sleep(0.02)
        state = Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[1][0]
        seen = seen + 1 if state == "S" else 0


def in_child(action: Callable[[], object]) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            action()
        except BaseException as error:
            print(repr(error), file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)
    return pid


def status_of(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@case
def the_umask_is_the_callers() -> None:
    for mask in (0o077, 0, 0o027):
        os.umask(mask)
        os.mkdir(f"d{mask}")
        os.mkfifo(f"p{mask}", 0o777)
        os.close(os.open(f"f{mask}", os.O_CREAT, 0o777))
        socket.socket(socket.AF_UNIX).bind(f"s{mask}")
        assert {mode(f"{kind}{mask}") for kind in "dpfs"} == {0o777 & ~mask}


@case
def a_default_acl_overrides_the_umask() -> None:
    entries = b"".join(struct.pack("HHi", tag, 7, -1) for tag in (1, 4, 32))
    os.setxattr(".", "system.posix_acl_default", struct.pack("I", 2) + entries)
    os.umask(0o077)
    os.close(os.open("f", os.O_CREAT, 0o666))
    assert mode("f") == 0o666


@case
def flags_and_numbers_of_descriptors() -> None:
    first = checked(libc.open(b"f", os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_APPEND, 0o400))
    second = checked(libc.open(b"f", os.O_CLOEXEC | os.O_NONBLOCK))
    assert (os.get_inheritable(first), os.get_inheritable(second)) == (True, False)
    assert (os.get_blocking(first), os.get_blocking(second)) == (True, False)
    assert fcntl.fcntl(first, fcntl.F_GETFL) & os.O_APPEND
    os.close(first)
    assert os.open("f", os.O_RDONLY) == first
    assert error_of(lambda: os.open("f", os.O_CREAT | os.O_EXCL)) == "EEXIST"
    assert error_of(lambda: os.fchmod(os.open("f", os.O_PATH), 0)) == "EBADF"
    assert error_of(lambda: os.open("f", os.O_RDONLY, dir_fd=999)) == "EBADF"
    assert error_of(lambda: checked(libc.open(None, 0))) == "EFAULT"
    assert error_of(lambda: os.open("x/" * 2048, 0)) == "ENAMETOOLONG"
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    assert error_of(lambda: os.open("f", os.O_RDONLY)) == "EMFILE"


@case
def an_open_without_a_free_descriptor_changes_nothing() -> None:
    Path("f").write_text("kept")
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    assert error_of(lambda: os.open("f", os.O_WRONLY | os.O_TRUNC)) == "EMFILE"
    assert error_of(lambda: os.open("lock", os.O_CREAT | os.O_EXCL)) == "EMFILE"
    assert os.stat("f").st_size == 4 and not os.path.exists("lock")
    os.close(0)
    assert os.open("lock", os.O_CREAT | os.O_EXCL) == 0


@case
def the_file_size_limit_is_the_callers() -> None:
    Path("f").write_text("x" * 30)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
    os.truncate("f", 20)
    assert error_of(lambda: os.truncate("f", 21)) == "EFBIG"
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert status_of(in_child(lambda: os.truncate("f", 21))) == -signal.SIGXFSZ
    assert os.stat("f").st_size == 20


@case
def a_handler_without_sa_restart_interrupts_only_calls_that_wait() -> None:
    def work() -> None:
        # Under emulation, a fixed interval could leave no time between one signal and the next.
        start = time.monotonic()
        for _ in range(10):
            signal.raise_signal(signal.SIGALRM)
        interval = max(0.002, time.monotonic() - start)
        signal.setitimer(signal.ITIMER_REAL, interval, interval)
        for _ in range(200):
            checked(libc.mkdir(b"d", 0o700))
            os.close(checked(libc.open(b"d", 0)))
            checked(libc.rmdir(b"d"))
        assert error_of(lambda: checked(libc.read(empty, ctypes.create_string_buffer(1), 1))) == "EINTR"
        assert error_of(lambda: checked(libc.open(b"p", 0))) == "EINTR"

    libc.signal(signal.SIGCHLD, libc.getpid)  # With SA_RESTART.
    signal.signal(signal.SIGALRM, lambda *_: None)
    os.mkfifo("p")
    empty, _ = os.pipe()
    assert status_of(in_child(work)) == 0
    child = in_child(signal.pause)
    work()
    assert error_of(lambda: checked(libc.waitpid(child, None, 0))) == "EINTR"
    os.kill(child, signal.SIGSTOP)
    assert os.WSTOPSIG(os.waitpid(child, os.WUNTRACED)[1]) == signal.SIGSTOP
    os.kill(child, signal.SIGCONT)
    assert os.WIFCONTINUED(os.waitpid(child, os.WCONTINUED)[1])
    os.kill(child, signal.SIGTERM)
    assert status_of(child) == -signal.SIGTERM


@case
def a_unix_socket_works_after_a_failure_or_an_idle_spell() -> None:
    early, late, client = (socket.socket(socket.AF_UNIX) for _ in range(3))
    early.bind("early")
    assert error_of(lambda: client.connect("late")) == "ENOENT"
    with socket.create_server(("127.0.0.1", 0)) as other:
        socket.create_connection(other.getsockname()).close()
    late.bind("late")
    for server, user in ((late, client), (early, socket.socket(socket.AF_UNIX))):
        server.listen()
        user.connect(server.getsockname())
        user.send(b"x")
        assert server.accept()[0].recv(1) == b"x" and not user.get_inheritable()
    for _ in range(2):
        with socket.socket(socket.AF_UNIX) as lock:
            lock.bind(f"\0lock-{os.getpid()}")


@case
def closed_inotify_instances_do_not_add_up() -> None:
    kept = checked(libc.inotify_init())
    for _ in range(140):
        os.close(checked(libc.inotify_init1(0)))
    assert checked(libc.inotify_add_watch(os.dup(kept), b".", 0x100)) == 1
    assert error_of(lambda: checked(libc.inotify_add_watch(0, b".", 0x100))) == "EINVAL"


@case
def a_folders_descriptor_outlives_its_name() -> None:
    os.mkdir("old")
    folder = os.open("old", os.O_PATH)
    os.rename("old", "new")
    os.mkdir("inner", dir_fd=folder)
    os.symlink("inner/made", "link", dir_fd=folder)
    os.close(os.open("link", os.O_CREAT, dir_fd=folder))
    os.utime("link", (1, 2), dir_fd=folder, follow_symlinks=False)
    assert os.listdir("new/inner") == ["made"] and os.lstat("new/link").st_mtime == 2


@case
def openat2_keeps_its_limits() -> None:
    os.mkdir("root")
    Path("root/f").write_text("inner")
    os.symlink("/f", "root/absolute")
    root = os.open("root", os.O_RDONLY)
    assert os.read(openat2(root, b"../../absolute", 0, IN_ROOT), 9) == b"inner"
    assert error_of(lambda: openat2(root, b"../root/f", 0, BENEATH)) == "EXDEV"
    assert error_of(lambda: openat2(root, b"absolute", 0, NO_SYMLINKS)) == "ELOOP"
    assert error_of(lambda: openat2(root, b"f", 0, BENEATH | IN_ROOT)) == "EINVAL"
    assert os.fstat(openat2(root, b"f", os.O_PATH, BENEATH)).st_size == 5


@case
def proc_self_is_the_caller() -> None:
    def number(path: str) -> int:
        return int(Path(path).read_text().split()[0])

    def ids() -> None:
        found.extend([number("/proc/self/stat"), number("/proc/thread-self/stat")])

    found: list[int] = []
    thread = threading.Thread(target=ids)
    thread.start()
    thread.join()
    assert found == [os.getpid(), thread.native_id]
    assert "proc" in Path("/proc/mounts").read_text()
    assert subprocess.check_output(["cat", "/dev/stdin"], input=b"piped") == b"piped"


@case
def dev_tty_is_the_callers_terminal() -> None:
    pid, terminal = pty.fork()
    if pid == 0:
        Path("/dev/tty").write_text("here")
        os._exit(0)
    assert os.read(terminal, 9) == b"here" and status_of(pid) == 0
    os.setsid()
    assert error_of(lambda: os.open("/dev/tty", os.O_RDWR)) == "ENXIO"


@case
def blocked_opens_hold_up_nobody() -> None:
    names = [f"p{index}" for index in range(12)]
    for name in names:
        os.mkfifo(name)
    readers = [in_child(lambda: Path(f"{name}.got").write_text(Path(name).read_text())) for name in names]
    wait_until_asleep(readers[-1])
    for name in reversed(names):
        Path(name).write_text(name)
    assert {status_of(pid) for pid in readers} == {0}
    assert [Path(f"{name}.got").read_text() for name in names] == names


@case
def a_signal_interrupts_or_restarts_a_blocked_open() -> None:
    def reader(interrupts: bool) -> None:
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.siginterrupt(signal.SIGUSR1, interrupts)
        signal.set_wakeup_fd(tell)
        assert error_of(lambda: checked(libc.open(b"p", 0))) == ("EINTR" if interrupts else "none")

    os.mkfifo("p")
    heard, tell = os.pipe()
    os.set_blocking(tell, False)
    for interrupts in (True, False):
        pid = in_child(lambda: reader(interrupts))
        wait_until_asleep(pid)
        os.kill(pid, signal.SIGUSR1)
        os.read(heard, 1)
        if not interrupts:
            os.close(os.open("p", os.O_WRONLY))
        assert status_of(pid) == 0


@case
def a_blocked_open_can_be_stopped_and_dies_with_its_process() -> None:
    os.mkfifo("p")
    pid = in_child(lambda: os.open("p", os.O_RDONLY))
    wait_until_asleep(pid)
    os.kill(pid, signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
    os.kill(pid, signal.SIGCONT)
    wait_until_asleep(pid)
    os.kill(pid, signal.SIGKILL)
    assert status_of(pid) == -signal.SIGKILL
    # Opening the other end would itself release a reader that had been left behind.
    time.sleep(1)
    assert error_of(lambda: os.open("p", os.O_WRONLY | os.O_NONBLOCK)) == "ENXIO"


@case
def no_change_is_made_twice_under_a_storm_of_signals() -> None:
    # The C library's handlers have SA_RESTART from the start, so the broker does not trace this.
    libc.signal(signal.SIGALRM, libc.getpid)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    for _ in range(200):
        os.mkdir("d")
        os.close(os.open("d/f", os.O_CREAT | os.O_EXCL))
        os.unlink("d/f")
        os.rmdir("d")


@case
def an_orphan_and_an_undumpable_process_are_served() -> None:
    def orphan() -> None:
        while os.getppid() == parent:
            time.sleep(0.01)
        checked(libc.prctl(4, 0, 0, 0, 0))  # PR_SET_DUMPABLE
        Path("p").write_text("alive")

    def leave() -> None:
        nonlocal parent
        parent = os.getpid()
        in_child(orphan)

    parent = 0
    os.mkfifo("p")
    assert status_of(in_child(leave)) == 0
    assert Path("p").read_text() == "alive"


@case
def a_childs_end_does_not_cut_a_write_short_unless_sigchld_is_caught() -> None:
    def read_after_a_siblings_end() -> None:
        os.close(writer)
        while Path(f"/proc/{sibling}/stat").read_text().rsplit(") ")[1][0] != "Z":
            time.sleep(0.01)
        wait_until_asleep(parent)
        while os.read(reader, 1 << 20):
            pass

    parent = os.getpid()
    signal.signal(signal.SIGALRM, lambda *_: None)
    for had_handler in (False, True):
        if had_handler:
            signal.signal(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))
        reader, writer = os.pipe()
        sibling = in_child(lambda: wait_until_asleep(parent))
        child = in_child(read_after_a_siblings_end)
        written = os.write(writer, bytes(1_000_000))
        os.close(writer)
        assert (status_of(child), status_of(sibling), written) == (0, 0, 1_000_000)


@case
def a_zombie_has_no_arguments() -> None:
    child = in_child(lambda: None)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert Path(f"/proc/{child}/cmdline").read_bytes() == b""


@case
def a_group_can_be_signalled() -> None:
    leader = subprocess.Popen(["sleep", "999"], process_group=0)
    member = subprocess.Popen(["sleep", "999"], process_group=leader.pid)
    os.killpg(leader.pid, signal.SIGTERM)
    assert (leader.wait(), member.wait()) == (-signal.SIGTERM, -signal.SIGTERM)
    assert error_of(lambda: os.kill(leader.pid, 0)) == "ESRCH"


@case
def a_unix_socket_keeps_its_name_and_passes_descriptors() -> None:
    for name in ("s", os.path.abspath("t"), f"\0behaviour-{os.getpid()}"):
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind(name)
        assert os.fsdecode(server.getsockname()) == name
        assert error_of(lambda: socket.socket(socket.AF_UNIX).bind(name)) == "EADDRINUSE"
        server.listen()
        client.connect(name)
        peer = server.accept()[0]
        ours, theirs = os.pipe()
        socket.send_fds(client, [b"a", b"b"], [theirs])
        client.close()
        data, [received], *_ = socket.recv_fds(peer, 9, 1)
        os.write(received, data)
        assert (os.read(ours, 9), peer.recv(9)) == (b"ab", b"")


@case
def datagrams_go_both_ways() -> None:
    server, client = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
    server.bind("s")
    client.bind("")
    client.sendmsg([b"ping"], [], 0, "s")
    data, sender = server.recvfrom(9)
    server.sendto(data + b"!", sender)
    assert client.recv(9) == b"ping!"


@case
def a_large_message_arrives_whole_and_a_closed_peer_raises_sigpipe() -> None:
    def sender() -> None:
        theirs.close()
        assert ours.sendmsg([data[:7], data[7:]]) == len(data)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        while True:
            ours.sendmsg([data])

    data = array.array("I", range(200_000)).tobytes()
    ours, theirs = socket.socketpair()
    pid = in_child(sender)
    assert theirs.recv(len(data), socket.MSG_WAITALL) == data
    theirs.shutdown(socket.SHUT_RD)
    theirs.close()
    assert status_of(pid) == -signal.SIGPIPE


@case
def a_watch_sees_the_runs_own_changes() -> None:
    group = checked(libc.inotify_init())
    checked(libc.inotify_add_watch(group, b".", 0x100))  # IN_CREATE
    os.mkdir("made")
    assert b"made" in os.read(group, 99)


@case
def a_closed_file_holds_no_lock_however_soon_it_is_opened_again() -> None:
    Path("other").touch()
    for turn in range(3000):
        fd = os.open("lock", os.O_RDWR | os.O_CREAT)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(fd)
        if turn % 3 == 0:
            os.close(os.open("other", os.O_RDONLY))


@case
def a_closed_file_holds_no_lease_however_soon_it_is_opened_again() -> None:
    Path("leased").touch()
    for _ in range(1000):
        fd = os.open("leased", os.O_RDONLY)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        os.close(fd)
        os.close(os.open("leased", os.O_WRONLY | os.O_NONBLOCK))


@case
def a_closed_fifo_has_no_reader_however_soon_it_is_opened_again() -> None:
    os.mkfifo("fifo")
    for _ in range(1000):
        os.close(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK))
        assert error_of(lambda: os.open("fifo", os.O_WRONLY | os.O_NONBLOCK)) == "ENXIO"


@case
def a_closed_program_is_not_busy_however_soon_it_is_run() -> None:
    Path("program").write_text("no program")
    os.chmod("program", 0o755)
    for _ in range(100):
        # A series of opens brings in a second thread of the broker.
        for _ in range(20):
            os.close(os.open("program", os.O_WRONLY))
        assert error_of(lambda: os.execv("./program", ["program"])) == "ENOEXEC"


for check in CASES:
    os.mkdir(check.__name__)
    child = in_child(lambda: (os.chdir(check.__name__), check()))
    assert status_of(child) == 0, check.__name__
    print(check.__name__, flush=True)
