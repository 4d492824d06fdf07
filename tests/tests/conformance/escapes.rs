//! A run cannot shed its policy or reach into a process outside it. The outsiders here are
//! unconfined probes that the test starts.

use fs_tests::wire::{Arg, Call, Request, RingOp};
use fs_tests::{
    Backend, Errno, Launch, Op, Project, Refusal, Run, Trial, areas, call, denied, words,
};
use libc::{AT_FDCWD, O_RDONLY};

/// A signal that is ignored unless it is asked for.
const HARMLESS: i32 = libc::SIGURG;

/// A run, and an outsider of the same ordinary user who lets anyone trace it. Only fs-agent then
/// stands between them.
fn neighbours(project: &Project) -> (Trial<Run>, Run) {
    let mut outsider = Launch::ordinary(project, None).start();
    let yama = outsider.call(&call!(SYS_prctl, libc::PR_SET_PTRACER, -1));
    assert!(matches!(yama, Ok(0) | Err(Errno::INVAL)), "{yama:?}");
    (Launch::ordinary(project, Some(&areas::policy())).trial(), outsider)
}

/// The kernel turns some of these refusals into another errno.
#[track_caller]
fn is_stopped(trial: &mut Trial<Run>, call: Call, word: &str, errno: Errno) {
    trial.fails(call, errno);
    trial.expect(Refusal::pathless(word, "escape"));
}

#[test]
fn a_run_has_no_privilege_and_can_gain_none() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let status = trial.subject.open("/proc/self/status", O_RDONLY);
    let status = trial.subject.read(status) + &trial.subject.read(status);
    for line in ["NoNewPrivs:\t1", "CapEff:\t0000000000000000", "CapPrm:\t0000000000000000"] {
        trial.check(status.contains(line), format_args!("no {line:?} in {status}"));
    }
    trial.fails(
        call!(SYS_mknodat, AT_FDCWD, "open/null", libc::S_IFCHR | 0o666, 0x103),
        Errno::PERM,
    );
    trial.fails(call!(SYS_fchownat, AT_FDCWD, "open/file", 4321, -1, 0), Errno::PERM);
    let orphan =
        trial.subject.sh("setsid -f sh -c 'sleep 0.2; cat open/file; cat secret/file 2>&-'");
    trial.same(orphan, (0, "open/file".into()));
    trial.expect(denied("read", "secret/file"));
    trial.finish();
}

#[test]
fn an_outsider_cannot_be_traced_and_is_not_confined() {
    let project = areas::project();
    let (mut trial, mut outsider) = neighbours(&project);
    let (pid, secret) = (outsider.pid(), outsider.open("secret/file", libc::O_RDWR));
    let page = outsider.must(&call!(SYS_mmap, 0, 4096, 3, libc::MAP_PRIVATE, secret, 0));
    let peek =
        call!(SYS_process_vm_readv, pid, words![Arg::Output(6), 6], 1, words![page, 6], 1, 0);
    let poke = call!(SYS_process_vm_writev, pid, words!["x", 1], 1, words![page, 1], 1, 0);

    is_stopped(&mut trial, call!(SYS_ptrace, libc::PTRACE_SEIZE, pid), "trace", Errno::ACCESS);
    is_stopped(&mut trial, peek.clone(), "trace", Errno::PERM);
    is_stopped(&mut trial, poke, "trace", Errno::PERM);
    let handle = trial.subject.must(&call!(SYS_pidfd_open, pid, 0));
    is_stopped(&mut trial, call!(SYS_pidfd_getfd, handle, secret, 0), "trace", Errno::PERM);

    for entry in ["mem", "environ", &format!("task/{pid}/mem"), "fd/0", "cwd/open/file"] {
        trial.refuses(
            Op::read(format!("/proc/{pid}/{entry}")),
            Refusal::pathless("trace", "escape"),
        );
    }
    trial.allows(Op::read("/proc/self/environ"));
    trial.allows(Op::read(format!("/proc/{pid}/status")));
    trial.finish();

    // The same call works for a process that is not in a run.
    assert_eq!(Launch::ordinary(&project, None).start().output(&peek).1, b"secret");
}

#[test]
fn the_launcher_cannot_be_traced() {
    let project = areas::project();
    let mut run = Launch::ordinary(&project, Some(&areas::policy())).start();
    let launcher = run.launcher();
    let seized = run.call(&call!(SYS_ptrace, libc::PTRACE_SEIZE, launcher));
    // Which check comes first depends on whether the launcher is dumpable.
    assert!(matches!(seized, Err(Errno::PERM | Errno::ACCESS)), "{seized:?}");
    for entry in
        ["mem", "environ", "fd/0", "fd/1", "cwd/open/file", &format!("task/{launcher}/mem")]
    {
        let open = call!(SYS_openat, AT_FDCWD, &format!("/proc/{launcher}/{entry}"), O_RDONLY);
        assert_eq!(run.call(&open), Err(Errno::ACCESS), "{entry}");
    }
    run.open("/proc/self/mem", O_RDONLY);
}

#[test]
fn a_run_signals_and_traces_only_itself() {
    let project = areas::project();
    let (mut trial, mut outsider) = neighbours(&project);
    let (pid, parent) = (outsider.pid(), trial.subject.pid());
    let handle = trial.subject.must(&call!(SYS_pidfd_open, pid, 0));
    for signal in [
        call!(SYS_kill, pid, HARMLESS),
        call!(SYS_tgkill, pid, pid, HARMLESS),
        call!(SYS_pidfd_send_signal, handle, HARMLESS, 0, 0),
    ] {
        is_stopped(&mut trial, signal, "signal", Errno::ACCESS);
    }
    outsider.must(&call!(SYS_kill, parent, HARMLESS));

    trial.subject.call(&call!(SYS_prctl, libc::PR_SET_PTRACER, -1)).ok();
    let child = trial.subject.fork();
    trial.allows(call!(SYS_kill, parent, HARMLESS));
    trial.allows(Op::read(format!("/proc/{parent}/environ")));
    trial.allows(call!(SYS_ptrace, libc::PTRACE_SEIZE, parent));
    trial.subject.join(child);
    trial.finish();
}

/// Lowering an outsider's limits, or naming it as a descriptor's owner, sends it signals too.
#[test]
fn an_outsider_cannot_be_signalled_by_a_side_door() {
    const F_SETSIG: i32 = 10;
    const LANDLOCK_CREATE_RULESET_VERSION: i32 = 1;
    let project = areas::project();
    let (mut trial, mut outsider) = neighbours(&project);
    let (pid, bit) = (outsider.pid(), 1_u64 << (HARMLESS - 1));
    let no_core = |pid| call!(SYS_prlimit64, pid, libc::RLIMIT_CORE, words![0, 0], 0);
    is_stopped(&mut trial, no_core(pid), "trace", Errno::ACCESS);
    trial.allows(no_core(0));

    outsider.must(&call!(SYS_rt_sigprocmask, libc::SIG_BLOCK, words![bit], 0, 8));
    let [from, to] = trial.subject.pair(&call!(SYS_pipe2, Arg::Output(8), 0));
    for (command, value) in
        [(libc::F_SETOWN, pid), (F_SETSIG, HARMLESS.into()), (libc::F_SETFL, libc::O_ASYNC.into())]
    {
        trial.allows(call!(SYS_fcntl, from, command, value));
    }
    trial.allows(call!(SYS_write, to, "x", 1));
    let (_, pending) = outsider.output(&call!(SYS_rt_sigpending, Arg::Output(8), 8));
    // A stated limit: only Landlock's scope for signals, from ABI 6, knows who set the owner.
    let abi = call!(SYS_landlock_create_ruleset, 0, 0, LANDLOCK_CREATE_RULESET_VERSION);
    let arrives = Backend::current() == Backend::Bpf || outsider.must(&abi) < 6;
    trial.check((pending == bit.to_ne_bytes()) == arrives, format_args!("pending: {pending:?}"));
    trial.finish();
}

#[test]
fn bpf_and_file_handles_are_closed() {
    const BPF_OBJ_GET: i32 = 7;
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let get = call!(SYS_bpf, BPF_OBJ_GET, words!["open/missing", 0], 16);
    trial.refuses(get, Refusal::pathless("bpf", "escape"));

    // A handle is the inode's number and generation, and neither is a secret.
    let file = std::fs::File::open(project.path("secret/file")).unwrap();
    let inode = rustix::fs::fstat(&file).unwrap().st_ino;
    let eight_bytes_of_type_one = 8_u64 | 1 << 32;
    let mount = trial.subject.open("open", O_RDONLY);
    trial.fails(
        call!(SYS_open_by_handle_at, mount, words![eight_bytes_of_type_one, inode], O_RDONLY),
        Errno::PERM,
    );
    trial.finish();
}

#[test]
fn the_kernels_keys_cannot_be_read() {
    let project = areas::project();
    let read = |run: &mut Run| {
        let key = run.must(&call!(
            SYS_add_key,
            "user",
            "ticket",
            "secret",
            6,
            libc::KEY_SPEC_THREAD_KEYRING
        ));
        call!(SYS_keyctl, libc::KEYCTL_READ, key, Arg::Output(6), 6)
    };
    let mut outsider = project.unconfined();
    let call = read(&mut outsider);
    assert_eq!(outsider.output(&call).1, b"secret");
    let mut trial = project.trial(&areas::policy());
    let call = read(&mut trial.subject);
    trial.fails(call, Errno::PERM);
    trial.finish();
}

#[test]
fn io_uring_is_judged_or_shut() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let ops = |area: &str| {
        let at = |name: &str| format!("{area}/{name}");
        [
            (RingOp::Open(at("file"), O_RDONLY), denied("read", at("file"))),
            (RingOp::Open(at("file"), libc::O_TRUNC), denied("write", at("file"))),
            (RingOp::Open(at("new"), libc::O_CREAT), denied("create", at("new"))),
            (RingOp::Mkdir(at("folder")), denied("mkdir", at("folder"))),
            (RingOp::Unlink(at("tool")), denied("unlink", at("tool"))),
            (
                RingOp::Rename(at("file"), "open/moved".into()),
                denied("rename", at("file")).to("open/moved"),
            ),
        ]
    };
    for ((refused, refusal), (allowed, _)) in ops("secret").into_iter().zip(ops("open")) {
        let [refused, allowed] = [refused, allowed].map(Request::Ring);
        match Backend::current() {
            Backend::Bpf => {
                trial.refuses(refused, refusal);
                trial.allows(allowed);
            }
            // Libraries take this errno as their cue to use ordinary calls.
            Backend::Landlock => {
                trial.fails(refused, Errno::NOSYS);
                trial.fails(allowed, Errno::NOSYS);
            }
        }
    }
    trial.finish();
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_32_bit_entry_is_judged_or_shut() {
    let project = areas::project();
    let open = |path: &str, flags| Request::Open32(path.into(), flags);
    assert!(project.unconfined().outcome(&open("secret/file", O_RDONLY)).is_ok());
    let mut trial = project.trial(&areas::policy());
    let (read, empty) = (open("secret/file", O_RDONLY), open("kept/file", libc::O_TRUNC));
    match Backend::current() {
        Backend::Bpf => {
            trial.refuses(read, denied("read", "secret/file"));
            trial.refuses(empty, denied("write", "kept/file"));
            trial.allows(open("kept/file", O_RDONLY));
        }
        Backend::Landlock => {
            trial.fails(read, Errno::NOSYS);
            trial.fails(empty, Errno::NOSYS);
            let x32 = call!(SYS_openat, AT_FDCWD, "secret/file", O_RDONLY);
            trial.fails(Call { number: x32.number | 0x4000_0000, ..x32 }, Errno::NOSYS);
        }
    }
    trial.finish();
}
