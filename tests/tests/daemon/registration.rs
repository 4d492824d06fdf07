use fs_tests::daemon::{Cgroup, Daemon, ask, eventually, first_logged, metric};
use fs_tests::{Backend, Project, Snapshot};
use serde_json::{Value, json};

use crate::{FILES, fails, is_bpf, open, policy, read, refused, with};

fn is_listed(run: &str) -> bool {
    let runs = ask("runs", &Value::Null).unwrap();
    runs.as_array().unwrap().iter().any(|listed| listed["context"]["run"] == run)
}

#[test]
fn a_cgroup_and_its_descendants_are_governed_and_nobody_else() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let (cgroup, neighbour) = (Cgroup::new("/whole"), Cgroup::new("/whole-not"));
    let context = json!({"run": "whole", "project": "shop", "task": "t1", "parent_event": "e/1",
        "actor": {"id": "u7", "type": "user"}, "execution_identity": "ci"});
    let answer = ask(
        "register",
        &with(cgroup.registration("whole", &project, &policy()), "context", context),
    )
    .unwrap();
    assert_eq!(answer["backend"], Backend::current().word());

    let later = Cgroup::new("/whole/later");
    let (mut inside, mut outside) = (later.probe(&project), neighbour.probe(&project));
    project.add(&["src/new/.env"]);
    let before = Snapshot::of(project.root());
    assert_eq!(read(&mut inside, "src/new/.env"), refused());
    assert_eq!((read(&mut inside, "src/a.c"), read(&mut outside, ".env")), (Ok(0), Ok(0)));
    if !is_bpf() {
        return;
    }
    assert_eq!(open(&mut inside, "fixed", libc::O_WRONLY | libc::O_TRUNC), refused());
    assert_eq!(before.differences(&Snapshot::of(project.root())), [""; 0]);
    assert_eq!(open(&mut inside, "src/made", libc::O_WRONLY | libc::O_CREAT), Ok(0));

    let event = first_logged("whole", "denied");
    let context = json!({"run": "whole", "project": "shop", "task": "t1", "parent_event_id": "e/1",
        "actor": {"id": "u7", "type": "user"}});
    assert_eq!((&event["schema"], &event["context"]), (&"temporality.event/1".into(), &context));
    let data = json!({"operation": "read", "path": "src/new/.env", "rule": "**/.env", "count": 1,
        "program": "fs-probe", "policy_version": answer["policy_version"], "execution_identity": "ci"});
    for (key, value) in data.as_object().unwrap() {
        assert_eq!(&event["data"][key], value, "{key}");
    }
    assert_eq!(first_logged("whole", "changed")["data"]["path"], "src/made");

    ask("release", &json!({"run": "whole"})).unwrap();
    assert_eq!(read(&mut inside, ".env"), Ok(0));
    assert_eq!(first_logged("whole", "run_ended")["data"]["cause"], "released");
}

#[test]
fn a_filesystem_that_is_mounted_in_the_workspace_later_is_closed() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let cgroup = Cgroup::new("/late");
    ask("register", &cgroup.registration("late", &project, &policy())).unwrap();
    let mut inside = cgroup.probe(&project);
    assert_eq!(read(&mut inside, "/etc/passwd"), Ok(0));
    let outside = project.outside().display().to_string();
    project.sh(&format!(
        "for point in docs {outside}; do mount -t tmpfs none $point; echo x >$point/.env; done"
    ));
    let found = [read(&mut inside, "docs/.env"), open(&mut inside, "docs/new", libc::O_CREAT)];
    let others =
        ["src/a.c", "/etc/passwd", &format!("{outside}/.env")].map(|it| read(&mut inside, it));
    let listing = project.sh(&format!("ls -A docs; umount --lazy docs {outside}"));
    assert_eq!((found, others), ([refused(); 2], [Ok(0); 3]));
    if is_bpf() {
        assert_eq!(listing, ".env\n");
        assert_eq!(first_logged("late", "denied")["data"]["reason"], "unknown_mount");
    }
    ask("release", &json!({"run": "late"})).unwrap();
}

#[test]
fn registering_again_changes_nothing_and_a_snapshot_cannot_be_replaced() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let (first, second) = (Cgroup::new("/again-1"), Cgroup::new("/again-2"));
    let (mut one, mut two) = (first.probe(&project), second.probe(&project));
    let request = first.registration("again", &project, &policy());
    let answer = ask("register", &request).unwrap();
    assert_eq!(ask("register", &request), Ok(answer.clone()));

    fails(
        ask("register", &with(request.clone(), "policy", json!({}))),
        "conflict",
        "cannot be replaced",
    );
    fails(
        ask("register", &second.registration("again", &project, &json!({}))),
        "conflict",
        "cannot be replaced",
    );
    fails(
        ask("register", &first.registration("other", &project, &json!({}))),
        "conflict",
        "belongs to the run again",
    );
    fails(
        ask("register", &with(request.clone(), "workspace", json!("/tmp"))),
        "conflict",
        "another workspace",
    );
    assert_eq!((read(&mut one, ".env"), read(&mut two, ".env")), (refused(), Ok(0)));

    let by_pid = with(request, "target", json!({"pid": two.pid()}));
    let added =
        ask("register", &with(by_pid, "policy_version", answer["policy_version"].clone())).unwrap();
    assert_eq!((&added["cgroup"], read(&mut two, ".env")), (&"/again-2".into(), refused()));

    drop((one, first));
    let cgroups = || ask("runs", &Value::Null).unwrap().to_string();
    eventually("the first cgroup is forgotten", || !cgroups().contains("/again-1"));
    assert_eq!((is_listed("again"), read(&mut two, ".env")), (true, refused()));
    drop((two, second));
    assert_eq!(first_logged("again", "run_ended")["data"]["cause"], "exited");
    assert!(!is_listed("again"));
}

#[test]
fn a_bad_registration_names_its_fault_and_leaves_nothing() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let cgroup = Cgroup::new("/bad");
    let request = cgroup.registration("bad", &project, &policy());
    for (key, value, code, words) in [
        ("policy", json!({"denied": ["x"]}), "invalid", "denied"),
        ("policy", json!({"deny": ["a//b"]}), "invalid", "a//b"),
        ("policy_version", json!("fs-000000000000"), "invalid", "the policy's version is"),
        ("workspace", json!(project.path("fixed")), "invalid", "Not a directory"),
        ("workspace", json!("relative"), "invalid", "not absolute"),
        ("context", json!({}), "invalid", "must name the run"),
        ("context", json!({"run": "local-0-1"}), "invalid", "fs-agent run"),
        ("target", json!({"cgroup": "/absent"}), "not_found", "/absent"),
        ("target", json!({"cgroup": "/bad/.."}), "invalid", "not a cgroup's path"),
        ("target", json!({"cgroup": "/"}), "invalid", "the daemon is in"),
        ("parent", json!("nobody"), "not_found", "no parent run"),
        ("workspaec", json!("/"), "invalid", "workspaec"),
    ] {
        fails(ask("register", &with(request.clone(), key, value)), code, words);
    }
    assert!(!is_listed("bad"));
    assert_eq!(read(&mut cgroup.probe(&project), ".env"), Ok(0));
    assert_eq!(metric("bpf_enforcing"), u64::from(is_bpf()));
}

#[test]
fn a_denied_file_in_git_stops_a_registration_unless_that_is_accepted() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    project.sh("git init -q && git add .env");
    let cgroup = Cgroup::new("/tracked");
    let request = cgroup.registration("tracked", &project, &policy());
    fails(ask("register", &request), "unsafe", ".env");
    ask("register", &with(request, "allow_git_history", json!(true))).unwrap();
    assert_eq!(first_logged("tracked", "git_history_accepted")["data"]["paths"], json!([".env"]));
}

#[test]
fn a_workspace_that_the_host_replaces_is_closed() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let cgroup = Cgroup::new("/replaced");
    ask("register", &cgroup.registration("replaced", &project, &policy())).unwrap();
    let mut inside = cgroup.probe(&project);
    std::fs::rename(project.root(), project.beside("moved")).unwrap();
    project.add(FILES);
    assert_eq!(read(&mut inside, project.path(".env").to_str().unwrap()), refused());
    assert_eq!((read(&mut inside, ".env"), read(&mut inside, "src/a.c")), (refused(), Ok(0)));
}
