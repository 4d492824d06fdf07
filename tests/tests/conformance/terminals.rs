//! A run has its own terminals, and no others.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use fs_tests::wire::Arg;
use fs_tests::{Event, Op, Refusal, Run, areas, call, denied, words};
use libc::{O_NOCTTY, O_PATH, O_RDONLY, O_RDWR, O_WRONLY};
use serde_json::json;

/// Returns the master and the terminal's path.
fn make_terminal(run: &mut Run) -> (i64, String) {
    let master = run.open("/dev/ptmx", O_RDWR | O_NOCTTY);
    run.must(&call!(SYS_ioctl, master, libc::TIOCSPTLCK, words![0]));
    let (_, number) = run.output(&call!(SYS_ioctl, master, libc::TIOCGPTN, Arg::Output(4)));
    (master, format!("/dev/pts/{}", u32::from_ne_bytes(number.try_into().unwrap())))
}

#[test]
fn a_run_makes_and_uses_terminals_of_its_own() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let (master, name) = make_terminal(&mut trial.subject);
    // Far down the table, so that the whole of it has to be searched.
    let moved = trial.subject.must(&call!(SYS_fcntl, master, libc::F_DUPFD, 700));
    trial.subject.must(&call!(SYS_close, master));
    trial.allows(call!(SYS_ioctl, moved, libc::TIOCGPTPEER, O_RDWR | O_NOCTTY));
    let terminal = trial.subject.open(&name, O_WRONLY | O_NOCTTY);
    trial.allows(call!(SYS_write, terminal, "mine", 4));
    let shown = trial.subject.read(moved);
    trial.same(shown, "mine");

    // The inner shell has the terminal and not its master.
    let script = "script -qec 'echo one >/dev/stdout; echo two >$(tty)' /dev/null </dev/null";
    let output = trial.subject.sh(script);
    trial.same(output, (0, "one\r\ntwo\r\n".into()));
    trial.finish();
}

#[test]
fn the_same_users_other_terminals_are_closed() {
    let project = areas::project();
    let (mut trial, mut outsider) = (project.trial(&areas::policy()), project.unconfined());
    let (master, theirs) = make_terminal(&mut outsider);
    let (_, ours) = make_terminal(&mut trial.subject);
    let held = trial.subject.hold(&theirs, O_PATH | O_RDWR);
    for path in [&theirs, &held] {
        for (word, access) in [("read", O_RDONLY), ("write", O_WRONLY), ("write", O_RDWR)] {
            trial.refuses(Op::open(path, access | O_NOCTTY), denied(word, &theirs));
        }
    }
    trial.allows(Op::open(&ours, O_RDWR | O_NOCTTY));
    let (_, waiting) = outsider.output(&call!(SYS_ioctl, master, libc::FIONREAD, Arg::Output(4)));
    trial.same(waiting, [0; 4]);
    trial.finish();

    let mut trial = project.trial(&json!({"host": {"write": [theirs]}}));
    trial.allows(Op::open(&theirs, O_RDWR | O_NOCTTY));
    trial.finish();
}

/// The kernel gives a closed terminal's number, and with it its inode number, to the next one.
#[test]
fn an_inherited_terminal_is_open_only_while_the_run_holds_it() {
    let project = areas::project();
    let mut outsider = project.unconfined();
    let (_, name) = make_terminal(&mut outsider);
    let terminal = File::options().write(true).custom_flags(O_NOCTTY).open(&name).unwrap();
    let script = format!(
        "echo one >/dev/stderr && echo held; true <{name} || echo unread
         exec 2>&-; true >{name} || echo closed"
    );
    let launch = project.launch(&areas::policy());
    let events = launch.events_file();
    let output = launch.command(&["sh", "-c", &script]).stderr(terminal).output().unwrap();
    assert_eq!(output.stdout, b"held\nunread\nclosed\n");
    let refusals: Vec<_> = Event::read(&events).iter().filter_map(Event::refusal).collect();
    assert_eq!(refusals, [denied("read", &name), denied("write", &name)]);
}

#[test]
fn a_deny_closes_a_runs_own_terminals_too() {
    let project = areas::project();
    let mut trial = project.trial(&json!({"host": {"deny": ["/dev/pts/[0-9]*"]}}));
    let (_, name) = make_terminal(&mut trial.subject);
    trial.refuses(Op::open(&name, O_RDWR | O_NOCTTY), denied("write", &name));
    trial.allows(Op::write("/dev/null"));
    trial.finish();
}

#[test]
fn nothing_can_be_typed_into_a_terminal() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let child = trial.subject.fork();
    let (_, name) = make_terminal(&mut trial.subject);
    trial.subject.must(&call!(SYS_setsid));
    let terminal = trial.subject.open(&name, libc::O_RDWR);
    trial.subject.must(&call!(SYS_ioctl, terminal, libc::TIOCSCTTY, 0));

    for request in [libc::TIOCSTI, 1 << 32 | libc::TIOCSTI, libc::TIOCLINUX] {
        trial.refuses(
            call!(SYS_ioctl, terminal, request, "\n"),
            Refusal::pathless("ioctl", "escape"),
        );
    }
    let (_, waiting) =
        trial.subject.output(&call!(SYS_ioctl, terminal, libc::FIONREAD, Arg::Output(4)));
    trial.same(waiting, [0; 4]);
    trial.allows(call!(SYS_ioctl, terminal, libc::TIOCGWINSZ, Arg::Output(8)));
    // Closing the master would hang the child up before it could end in good order.
    trial.subject.must(&call!(SYS_rt_sigprocmask, libc::SIG_BLOCK, words![1], 0, 8));
    trial.subject.join(child);
    trial.finish();
}
