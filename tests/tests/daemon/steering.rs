use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use fs_tests::daemon::{Cgroup, Daemon, ask, eventually, first_logged};
use fs_tests::{Errno, Project};
use serde_json::{Value, json};

use crate::{FILES, fails, is_bpf, policy, read, refused, with};

fn child(cgroup: &Cgroup, name: &str, parent: &str, project: &Project, layers: &Value) -> Value {
    with(cgroup.registration(name, project, layers), "parent", parent.into())
}

#[test]
fn a_child_has_its_parents_actor_and_rules_and_can_only_add_layers() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let cgroups = ["/kin-0", "/kin-1", "/kin-2"].map(Cgroup::new);
    let context = json!({"run": "kin-0", "project": "shop", "actor": {"id": "u7"}});
    ask(
        "register",
        &with(cgroups[0].registration("kin-0", &project, &policy()), "context", context),
    )
    .unwrap();
    let request = child(&cgroups[1], "kin-1", "kin-0", &project, &json!({"deny": ["docs"]}));
    let impostor = json!({"run": "kin-1", "actor": {"id": "root"}});
    fails(
        ask("register", &with(request.clone(), "context", impostor)),
        "conflict",
        "its parent's actor",
    );
    ask("register", &request).unwrap();
    let answer =
        ask("register", &child(&cgroups[2], "kin-2", "kin-1", &project, &json!({"read": ["**"]})))
            .unwrap();
    assert_eq!(answer["policy"]["deny"], json!(["**/.env", "docs"]));

    let (mut top, mut bottom) = (cgroups[0].probe(&project), cgroups[2].probe(&project));
    assert_eq!((read(&mut bottom, ".env"), read(&mut bottom, "docs/a.md")), (refused(), refused()));
    assert_eq!((read(&mut bottom, "src/a.c"), read(&mut top, "docs/a.md")), (Ok(0), Ok(0)));
    let context = &first_logged("kin-2", "run_registered")["context"];
    assert_eq!((&context["actor"]["id"], &context["project"]), (&"u7".into(), &"shop".into()));
}

#[test]
fn tightening_narrows_a_run_and_its_children_for_good() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let [parent, kid, other] = ["/tight", "/tight-kid", "/tight-not"].map(Cgroup::new);
    let before = ask("register", &parent.registration("tight", &project, &policy())).unwrap();
    ask("register", &child(&kid, "tight-kid", "tight", &project, &json!({}))).unwrap();
    ask("register", &other.registration("tight-not", &project, &policy())).unwrap();
    let mut probes = [&parent, &kid, &other].map(|cgroup| cgroup.probe(&project));
    let held = probes[0].open("src/a.c", libc::O_RDONLY);

    let answer = ask("tighten", &json!({"run": "tight", "policy": {"deny": ["src/a.c"]}}));
    if !is_bpf() {
        return fails(answer, "unsupported", "revoke it instead");
    }
    let answer = answer.unwrap();
    assert_ne!(answer["policy_version"], before["policy_version"]);
    assert!(answer["note"].as_str().unwrap().contains("open already"));
    assert_eq!(
        probes.each_mut().map(|probe| read(probe, "src/a.c")),
        [refused(), refused(), Ok(0)]
    );
    assert_eq!(probes.each_mut().map(|probe| read(probe, "src/b.c")), [Ok(0); 3]);
    assert_eq!((read(&mut probes[0], ".env"), probes[0].read(held)), (refused(), "src/a.c".into()));
    assert_eq!(first_logged("tight", "denied")["data"]["policy_version"], answer["policy_version"]);
    first_logged("tight-kid", "run_tightened");

    // Its next container comes with the old snapshot.
    drop((probes, parent));
    eventually("the cgroup is forgotten", || {
        !ask("runs", &Value::Null).unwrap().to_string().contains("\"/tight\"")
    });
    let next = Cgroup::new("/tight-next");
    let again = ask("register", &next.registration("tight", &project, &policy())).unwrap();
    assert_eq!(again["policy_version"], answer["policy_version"]);
    assert_eq!(read(&mut next.probe(&project), "src/a.c"), refused());
    for run in ["tight", "tight-kid"] {
        ask("release", &json!({"run": run})).unwrap();
    }
}

#[test]
fn tightening_reaches_other_filesystems_and_what_was_mounted_since() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let mount = |name: &str| {
        project.sh(&format!(
            "mkdir ../{name}; mount -t tmpfs none ../{name}; mkdir ../{name}/in
             touch ../{name}/in/key ../{name}/in/linked ../{name}/in/plain"
        ));
    };
    mount("early");
    let cgroup = Cgroup::new("/wide");
    ask("register", &cgroup.registration("wide", &project, &policy())).unwrap();
    mount("late");
    project.sh("ln -s ../early/in/linked link");
    let mut inside = cgroup.probe(&project);
    let paths = ["../early/in/key", "../late/in/key", "../early/in/linked", "../early/in/plain"];
    assert_eq!(paths.map(|path| read(&mut inside, path)), [Ok(0); 4]);

    let keys = ["early/in/key", "late/in/key"].map(|key| project.beside(key));
    let layers = json!({"deny": ["link"], "host": {"deny": keys}});
    assert_eq!(ask("tighten", &json!({"run": "wide", "policy": layers})).is_ok(), is_bpf());
    assert_eq!(paths.map(|path| read(&mut inside, path)), [refused(), refused(), refused(), Ok(0)]);
    if is_bpf() {
        assert_eq!(first_logged("wide", "denied")["data"]["path"], json!(keys[0]));
    }
    ask("release", &json!({"run": "wide"})).unwrap();
    project.sh("umount --lazy ../early ../late");
}

#[test]
fn revoking_kills_a_run_and_its_children_and_refuses_everything() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let [parent, kid] = ["/gone", "/gone-kid"].map(Cgroup::new);
    let request = parent.registration("gone", &project, &json!({}));
    ask("register", &request).unwrap();
    ask("register", &child(&kid, "gone-kid", "gone", &project, &json!({}))).unwrap();
    let sleepers = [&parent, &kid].map(|cgroup| {
        let sleeper = Command::new("sleep").arg("600").spawn().unwrap();
        cgroup.adopt(sleeper.id());
        sleeper
    });
    ask("revoke", &json!({"run": "gone"})).unwrap();
    assert_eq!(
        sleepers.map(|mut sleeper| sleeper.wait().unwrap().signal()),
        [Some(libc::SIGKILL); 2]
    );
    assert_eq!(first_logged("gone-kid", "run_ended")["data"]["cause"], "revoked");
    fails(ask("register", &request), "conflict", "was revoked");
    if is_bpf() {
        assert_eq!(read(&mut kid.probe(&project), "src/a.c"), Err(Errno::ACCESS));
        assert_eq!(first_logged("gone-kid", "denied")["data"]["reason"], "revoked");
    }
    for run in ["gone", "gone-kid"] {
        ask("release", &json!({"run": run})).unwrap();
    }
}
