//! Who may ask, whose rules apply, and whose rights the daemon acts with.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use fs_agent::client::ClientError;
use fs_agent::gateway::{Act, Check, Flag};
use fs_agent::protocol::{CHECKS_MAX, Code};
use fs_tests::wire::Arg;
use fs_tests::{Backend, Errno, NOBODY, Op, Project, Run, Subject, call, denied, unix_address};
use serde_json::{Value, json};

use crate::door::{Door, errno};
use crate::{SOCKET, Way};

const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// Starts the probe with a script, which gets it as `$0`.
fn caller(project: &Project, script: &str) -> Run {
    let mut command = Command::new("sh");
    command.arg("-ec").arg(script).arg(project.beside("fs-probe")).current_dir("/");
    Run::start(command, project.beside("stderr"), None)
}

fn insider(project: &Project, way: &Way) -> Run {
    let enter = format!("echo $$ >/sys/fs/cgroup{}/cgroup.procs", way.cgroup);
    caller(project, &format!("{enter}; umask 007; exec {AS_NOBODY} $0"))
}

/// Has the probe send a request of its own.
fn ask(caller: &mut Run, op: &str, params: &Value) -> Value {
    let fd = caller.must(&call!(SYS_socket, libc::AF_UNIX, libc::SOCK_STREAM, 0));
    let (address, size) = unix_address(SOCKET.to_str().unwrap());
    caller.must(&call!(SYS_connect, fd, address, size));
    let line = format!("{}\n", json!({"version": 1, "op": op, "params": params}));
    caller.must(&call!(SYS_write, fd, &line, line.len()));
    let mut answer = Vec::new();
    while !answer.ends_with(b"\n") {
        let (size, bytes) = caller.output(&call!(SYS_read, fd, Arg::Output(8192), 8192));
        assert!(size > 0, "the daemon hung up");
        answer.extend(&bytes[..size.try_into().unwrap()]);
    }
    caller.must(&call!(SYS_close, fd));
    serde_json::from_slice(&answer).unwrap()
}

fn failed(errno: i32) -> Value {
    json!({"ok": {"failed": {"errno": errno}}})
}

#[test]
fn a_caller_gets_nothing_that_its_own_ids_could_not() {
    let project = Project::with(&["public", "private", "closed/file", "drop/", "theirs", ".env"]);
    project.sh("chmod 600 private theirs; chmod 700 closed; chmod 777 drop; chown 65534 theirs");
    let mut way = Way::new(&project, &json!({"deny": [".env"]}));
    let mut inside = insider(&project, &way);
    let mut open = |path, flags: &[&str]| {
        ask(&mut inside, "open", &json!({"path": path, "flags": flags, "mode": 0o6666}))
    };
    for (path, flags) in [("public", "read"), ("theirs", "write"), ("drop/new", "create")] {
        assert_eq!(open(path, &[flags]), json!({"ok": {}}), "{path}");
    }
    let new = project.path("drop/new").metadata().unwrap();
    assert_eq!((new.uid(), new.gid(), new.mode() & 0o7777), (NOBODY, NOBODY, 0o660));
    let closed = [("private", "read"), ("closed/file", "read"), ("closed/none", "read")];
    for (path, flags) in closed.into_iter().chain([("public", "truncate"), ("new", "create")]) {
        assert_eq!(open(path, &[flags]), failed(libc::EACCES), "{path}");
    }
    assert_eq!(open(".env", &[])["ok"]["failed"]["reason"], "policy");
    assert_eq!(ask(&mut inside, "list", &json!({"path": "closed"})), failed(libc::EACCES));
    assert_eq!(project.sh("cat public; test ! -e new"), "public");

    // This controller is root with every capability, and still gets only an owner's rights.
    assert_eq!(errno(&way.open(b"theirs", &[]).unwrap_err()), Errno::ACCESS);
    way.open(b"private", &[]).unwrap();

    project.sh("chmod 700 ..");
    assert_eq!(ask(&mut inside, "open", &json!({"path": "public"}))["error"]["code"], "forbidden");
    inside.end();
    let refusals: Vec<_> = way.events().iter().filter_map(fs_tests::Event::refusal).collect();
    assert_eq!(refusals, [denied("read", ".env")]);
}

#[test]
fn a_caller_with_its_own_mounts_is_served_through_them() {
    let project = Project::with(&["file", ".env"]);
    let mut way = Way::new(&project, &json!({"deny": [".env"]}));
    let [root, outside] = [project.root(), &project.outside()].map(|it| it.display().to_string());
    let unshared = |mounts: &str| {
        let hide = format!("mount -t tmpfs none {root}");
        caller(&project, &format!("exec unshare -m sh -ec '{mounts}; {hide}; exec $0' $0"))
    };
    let run = way.run.clone();
    let request = |path, flag| json!({"run": run, "path": path, "flags": [flag]});

    let mut guest = unshared(&format!("mount -o bind,ro {root} {outside}"));
    assert_eq!(ask(&mut guest, "open", &request("file", "read")), json!({"ok": {}}));
    assert_eq!(ask(&mut guest, "open", &request("file", "write")), failed(libc::EROFS));
    assert_eq!(ask(&mut guest, "open", &request("new", "create")), failed(libc::EROFS));
    assert_eq!(
        ask(&mut guest, "open", &request(".env", "read"))["ok"]["failed"]["reason"],
        "policy"
    );
    guest.end();
    let mut stranger = unshared("true");
    assert_eq!(ask(&mut stranger, "open", &request("file", "read"))["error"]["code"], "not_found");
    stranger.end();

    project.sh("cd ..; mv project moved; mkdir project; touch project/file");
    let moved = way.client.open(Some(&run), b"file", &[], 0);
    assert!(
        matches!(&moved, Err(ClientError::Refused(it)) if it.code == Code::Conflict),
        "{moved:?}"
    );
}

#[test]
fn only_a_controller_or_the_run_itself_may_ask() {
    let project = Project::with(&["file"]);
    let (mut strict, lax) =
        (Way::new(&project, &json!({"deny": ["file"]})), Way::new(&project, &json!({})));
    for mut other in [insider(&project, &strict), caller(&project, &format!("exec {AS_NOBODY} $0"))]
    {
        let answer = ask(&mut other, "open", &json!({"run": lax.run, "path": "file"}));
        assert_eq!(answer["error"]["code"], "forbidden");
        other.end();
    }
    let unknown = "unknown".parse().unwrap();
    for (run, checks, code) in [
        (None, vec![], Code::Invalid),
        (Some(&unknown), vec![], Code::NotFound),
        (Some(&lax.run), vec![Check::new(Act::Rename, "file")], Code::Invalid),
        (Some(&lax.run), vec![Check::new(Act::Read, ""); CHECKS_MAX + 1], Code::Limit),
    ] {
        let answer = strict.client.check(run, checks);
        assert!(matches!(&answer, Err(ClientError::Refused(it)) if it.code == code), "{answer:?}");
    }
}

#[test]
fn the_runs_around_a_run_hold_it_as_they_stand_now() {
    let project = Project::with(&["sub/outer", "sub/inner", "sub/later", "sub/free"]);
    let mut outer = Way::new(&project, &json!({"deny": ["sub/outer"]}));
    let mut inner =
        Way::within(&outer.cgroup, &project.path("sub"), &json!({"deny": ["inner"]}), None);
    let mut refused = || {
        let checks = ["outer", "inner", "later", "free"].map(|path| Check::new(Act::Read, path));
        let failed = inner.check(checks.into());
        failed
            .into_iter()
            .map(|it| format!("{} {}", it.index, it.stop.reason.unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(refused(), ["0 policy", "1 policy"]);
    // Only BPF-LSM can tighten a live run.
    if Backend::current() == Backend::Bpf {
        outer.ask("tighten", &json!({"run": outer.run, "policy": {"deny": ["sub/later"]}}));
        assert_eq!(refused(), ["0 policy", "1 policy", "2 policy"]);
    }
    outer.ask("revoke", &json!({"run": outer.run}));
    assert_eq!(refused(), ["0 revoked", "1 revoked", "2 revoked", "3 revoked"]);
    assert_eq!(inner.open(b"free", &[Flag::Read]).unwrap_err().reason.unwrap(), "revoked");
}

#[test]
fn a_run_is_told_its_own_rules_and_latest_refusals() {
    let project = Project::with(&["a", "b", "c"]);
    let agent = project.beside("fs-agent");
    fs_tests::install(&fs_tests::agent(), &agent);
    let mut run = project.launch(&json!({"deny": ["a"]})).start();
    let nested = format!("{0} run --deny b -- {0} check read -- a b c", agent.display());
    let (_, lines) = run.sh(&nested);
    let denies = |name| lines.contains(&format!("refused read {name}: deny"));
    assert!(denies("a") && denies("b") && lines.contains("allowed read c"), "{lines}");
    // A Landlock run asks its broker instead.
    if Backend::current() == Backend::Bpf {
        assert_eq!(run.attempt(&Op::read("a")), Err(Errno::ACCESS));
        assert_eq!(ask(&mut run, "open", &json!({"path": "b"})), json!({"ok": {}}));
        ask(&mut run, "describe", &Value::Null);
        ask(&mut run, "open", &json!({"path": "a"}));
        let described = ask(&mut run, "describe", &Value::Null);
        assert_eq!(described["ok"][0]["workspace"], json!(project.root()));
        let refusals = described["ok"][0]["refusals"].as_array().unwrap().iter();
        let refusals: Vec<_> =
            refusals.map(|it| json!([it["data"]["backend"], it["data"]["path"]])).collect();
        assert!(
            refusals.ends_with(&[json!(["bpf", "a"]), json!(["gateway", "a"])]),
            "{refusals:?}"
        );
    }
    run.end();
}

#[test]
fn a_request_ends_with_its_budget() {
    let (project, checks) = crate::cases::maze();
    let Way { client, run, .. } = &mut Way::new(&project, &json!({"deny": ["secret"]}));
    let batch = client.check(Some(run), checks).map(drop);
    for answer in [batch, client.list(Some(run), b"maze").map(drop)] {
        let Err(ClientError::Refused(failure)) = answer else { panic!("{answer:?}") };
        assert_eq!(failure.code, Code::Limit);
        assert!(failure.message.starts_with("a request may take 5s"), "{failure:?}");
    }
    assert_eq!(client.check(Some(run), vec![Check::new(Act::Read, "39/file")]).unwrap(), []);
}

/// The daemon knows the command only as the controller that started it.
#[test]
fn the_drop_in_launcher_s_command_cannot_ask_round_its_policy() {
    let project = Project::with(&["file"]);
    let lax = Way::new(&project, &json!({}));
    let launcher = project.beside("landlock-launcher");
    fs_tests::install(&fs_tests::agent(), &launcher);
    let mut command = Command::new(launcher);
    command.arg(project.beside("fs-probe")).current_dir(project.root());
    command.env("TEMPORALITY_FS_ROOT", project.root()).env("FS_AGENT_SOCKET", &*SOCKET);
    command.env("TEMPORALITY_FS_POLICY", r#"{"deny": ["file"]}"#);
    let mut run = Run::start(command, project.beside("stderr"), None);
    let connect = |path: &std::path::Path| Op::Connect(path.to_str().unwrap().into());
    assert_eq!(run.attempt(&connect(&SOCKET)), Err(Errno::ACCESS));
    assert!(run.attempt(&connect(&fs_agent::protocol::events_socket(&SOCKET))).is_ok());
    run.end();
    let mut outside = caller(&project, "exec $0");
    assert_eq!(
        ask(&mut outside, "open", &json!({"run": lax.run, "path": "file"})),
        json!({"ok": {}})
    );
    outside.end();
}
