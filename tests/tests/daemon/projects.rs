//! Runs as Temporality names them: within a project, and with parents that have no container.

use fs_tests::Project;
use fs_tests::daemon::{Cgroup, Daemon, ask};
use serde_json::{Value, json};

use crate::{FILES, fails, is_bpf, policy, read, refused, with};

fn state(project: &str, run: &str) -> Value {
    let runs = ask("runs", &Value::Null).unwrap();
    let is_it = |it: &&Value| it["context"]["project"] == project && it["context"]["run"] == run;
    runs.as_array().unwrap().iter().find(is_it).map_or(Value::Null, |it| it["state"].clone())
}

#[test]
fn two_projects_can_each_have_a_run_of_one_name() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let cgroups = ["/twin-a", "/twin-b", "/twin-kid"].map(Cgroup::new);
    let request = |index: usize, name: &str, run: &str, policy: &Value| {
        let context = json!({"run": run, "project": name});
        with(cgroups[index].registration(run, &project, policy), "context", context)
    };
    ask("register", &request(0, "a", "twin", &policy())).unwrap();
    ask("register", &request(1, "b", "twin", &json!({"deny": ["docs"]}))).unwrap();
    let child = with(request(2, "b", "twin/1", &json!({})), "parent", "twin".into());
    assert_eq!(ask("register", &child).unwrap()["policy"]["deny"], json!(["docs"]));
    for (name, failed) in [("a", 1), ("b", 0)] {
        let checks = json!({"run": "twin", "project": name, "checks": [["read", ".env"]]});
        assert_eq!(ask("check", &checks).unwrap()["failed"].as_array().unwrap().len(), failed);
    }

    fails(ask("revoke", &json!({"run": "twin"})), "conflict", "name the project");
    fails(ask("revoke", &json!({"run": "twin", "project": "c"})), "not_found", "in the project c");
    ask("revoke", &json!({"run": "twin", "project": "b"})).unwrap();
    let states = [state("a", "twin"), state("b", "twin"), state("b", "twin/1")];
    assert_eq!(states, ["active", "revoked", "revoked"]);
    let mut spared = cgroups[0].probe(&project);
    assert_eq!((read(&mut spared, ".env"), read(&mut spared, "docs/a.md")), (refused(), Ok(0)));
    let program = fs_tests::agent().display().to_string();
    project
        .sh(&format!("for run in 'twin --project b' twin/1 twin; do {program} release $run; done"));
    assert_eq!(state("a", "twin"), Value::Null);
}

#[test]
fn a_parent_needs_no_container_and_still_governs_its_children() {
    let (_daemon, project) = (Daemon::get(), Project::with(FILES));
    let [kid, own] = ["/idle-kid", "/idle"].map(Cgroup::new);
    let request = |cgroup: &Cgroup, run: &str| {
        let context = json!({"run": run, "project": "shop", "actor": {"id": "u7"}});
        with(cgroup.registration(run, &project, &policy()), "context", context)
    };
    let child = with(request(&kid, "idle/1"), "parent", "idle".into());
    fails(ask("register", &with(child.clone(), "policy", json!({}))), "not_found", "whole policy");
    let answer = ask("register", &child).unwrap();
    assert!(answer["note"].as_str().unwrap().contains("idle is not registered"));
    let mut inside = kid.probe(&project);
    assert_eq!((read(&mut inside, ".env"), read(&mut inside, "docs/a.md")), (refused(), Ok(0)));
    if is_bpf() {
        ask("tighten", &json!({"run": "idle", "policy": {"deny": ["docs"]}})).unwrap();
        assert_eq!(read(&mut inside, "docs/a.md"), refused());
        let late = ask("register", &request(&own, "idle")).unwrap();
        assert_eq!(late["policy"]["deny"], json!(["**/.env", "docs"]));
        ask("release", &json!({"run": "idle"})).unwrap();
    }
    drop(inside);
    ask("revoke", &json!({"run": "idle"})).unwrap();
    assert_eq!([state("shop", "idle"), state("shop", "idle/1")], ["revoked"; 2]);
    fails(ask("register", &request(&own, "idle")), "conflict", "was revoked");
    let sibling = with(request(&own, "idle/2"), "parent", "idle".into());
    fails(ask("register", &sibling), "conflict", "parent run was revoked");
    for run in ["idle", "idle/1"] {
        ask("release", &json!({"run": run})).unwrap();
    }
}
