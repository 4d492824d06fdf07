"""Runs programs in unusual ways. The output must not depend on whether there is a broker."""

import ctypes
import os
import signal
import subprocess
import threading
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
TRACE_ME, CONTINUE, SEIZE = 0, 7, 0x4206


def script(name: str, text: str) -> str:
    Path(name).write_text(text)
    os.chmod(name, 0o755)
    return f"./{name}"


def in_child(action) -> None:
    pid = os.fork()
    if pid == 0:
        action()
        os._exit(1)
    while os.WIFSTOPPED(status := os.waitpid(pid, 0)[1]):
        libc.ptrace(CONTINUE, pid, None, None)
    assert status == 0, status


inner = script("inner", "#!/bin/echo one\n")
for line in ["/bin/echo", " \t/bin/echo \t a  b \t\n", "/bin/echo ", "/bin/echo a\0b\n", "/bin/echo\0a\n",
             "/bin/echo " + "x" * 300, f"{inner} two\n"]:
    for words in ([], ["y" * 5000], list("abcdefghijklmnop")):
        subprocess.run([script("outer", f"#!{line}"), *words], check=True)
os.dup2(os.open(inner, os.O_RDONLY), 50)
in_child(lambda: os.execve(50, ["by descriptor"], {}))
in_child(lambda: libc.execve(b"/bin/echo", None, None))


def from_a_thread_after_a_failure() -> None:
    def run() -> None:
        libc.execve(script("junk", "junk").encode(), None, None)
        assert Path("/proc/self/cmdline").read_bytes()
        os.execv("/bin/grep", ["grep", "TracerPid", "/proc/self/status"])

    threading.Thread(target=run).start()
    signal.pause()


in_child(from_a_thread_after_a_failure)
data, copy = ctypes.create_string_buffer(b"memory"), ctypes.create_string_buffer(7)
vectors = [(ctypes.c_size_t * 2)(ctypes.addressof(it), 6) for it in (copy, data)]
print(libc.process_vm_readv(os.getpid(), vectors[0], 1, vectors[1], 1, 0), copy.value, flush=True)


def write_to_a_child() -> None:
    """Two buffers go into one, and neither read-only memory nor unknown flags are accepted."""
    def write(to: int, flags: int = 0) -> tuple[int, int]:
        ctypes.set_errno(0)
        ours = (ctypes.c_size_t * 4)(ctypes.addressof(data) + 3, 3, ctypes.addressof(data), 3)
        counts = [ctypes.c_ulong(it) for it in (2, 1, flags)]
        return libc.process_vm_writev(pid, ours, counts[0], (ctypes.c_size_t * 2)(to, 6), *counts[1:]), ctypes.get_errno()

    wait, go = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(copy.value != b"orymem")
    code = ctypes.cast(libc.getpid, ctypes.c_void_p).value
    print(write(ctypes.addressof(copy)), write(code), write(ctypes.addressof(copy), 1), flush=True)
    os.write(go, b"x")
    assert os.waitpid(pid, 0)[1] == 0


write_to_a_child()

# A shell catches SIGCHLD, and so does this process from here on.
signal.signal(signal.SIGCHLD, lambda *_: None)
shell = subprocess.Popen(["sh", "-c", "echo; read x; /bin/echo attached"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, stdout=subprocess.PIPE)
shell.stdout.readline()
assert libc.ptrace(SEIZE, shell.pid, None, None) == 0
shell.kill()
shell.wait()
in_child(lambda: libc.ptrace(TRACE_ME, 0, None, None) or os.execv("/bin/echo", ["echo", "traced"]))
