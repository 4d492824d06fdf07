//! `task plan`, and the policy at a worktree's root as `check` tells it.

use bstr::ByteSlice;
use serde_json::json;

use crate::shop::{Shop, writer};

#[test]
fn overlap_is_exact() {
    let shop = Shop::without_git();
    for (a, b, path) in [
        ("src/**/*.go", "src/api/", Some("src/api/x.go")),
        ("src/backend", "src/backend/auth/", Some("src/backend/auth")),
        ("{a,b}/x.c", "[b-d]/*", Some("b/x.c")),
        ("**/*.md", "**/*.rs", None),
        ("README.md", "**/*.rs", None),
        ("list", "**/*.rs", None),
        ("src/auth/", "src/authors/", None),
    ] {
        let plan = shop.plan(&json!({"tasks": [writer("a", a), writer("b", b)]}));
        assert_eq!(plan["conflicts"][0]["path"].as_str(), path, "{a} {b}");
        assert_eq!(plan["waves"].as_array().unwrap().len(), 1 + usize::from(path.is_some()));
        assert_eq!(plan["suggestions"][0].is_string(), path.is_some());
    }
}

#[test]
fn readers_and_refused_claims_are_reported_apart() {
    let reader = json!({"id": "r", "depends_on": null, "title": "Look",
        "workspace_claims": [{"path": "api/a", "access": "read"}]});
    let tasks = [reader, writer("w", "api/"), writer("c", "ci/")];
    let plan = Shop::without_git().plan(&json!({"tasks": tasks}));
    assert_eq!((&plan["waves"], &plan["conflicts"]), (&json!([["r", "w", "c"]]), &json!([])));
    assert_eq!(plan["read_overlaps"], json!([{"tasks": ["r", "w"], "path": "api/a"}]));
    assert_eq!(plan["forbidden"].as_array().unwrap().len(), 1);
    assert_eq!(plan["forbidden"][0]["why"], "protect ci (fs-agent.toml:2)");
    assert_eq!(plan["restricted"][0]["path"], "api/.env");
}

#[test]
fn a_faulty_plan_names_its_fault() {
    let shop = Shop::without_git();
    let needs = |id, need| json!({"id": id, "depends_on": [need]});
    for (tasks, cause) in [
        (json!([needs("x", "a"), needs("a", "b"), needs("b", "a")]), "cycle: a -> b -> a"),
        (json!([needs("a", "z")]), "a depends on z, which is not in the plan"),
        (json!([{"id": "a"}, {"id": "a"}]), "two tasks named a"),
        (json!([{"id": "../a"}]), "cannot name a task"),
        (json!([{"id": "a", "dependsOn": ["b"]}]), "did you mean \"depends_on\""),
        (json!([writer("a", "/etc")]), "not relative"),
    ] {
        let text = format!("\u{feff}{:#}", json!({"tasks": tasks})).replace('\n', "\r\n");
        std::fs::write(shop.0.path("plan.json"), text).unwrap();
        shop.refuses(&["plan", "plan.json"], cause);
    }
}

#[test]
fn rules_start_again_at_a_worktree_whatever_its_name() {
    let shop = Shop::without_git();
    for (flags, question, path, says) in [
        ("--write src", "write", "x/src/a", "allowed"),
        ("--write src", "write", "x/a", "no write rule"),
        ("--write **/tests", "write", "tests/a", "no write rule"),
        ("--read .*/** --read src", "read", "x/a", "no read rule"),
        ("--deny .worktrees", "read", "x/a", "deny **/.worktrees"),
        ("--protect .worktrees/x", "write", "x/a", "protect .worktrees/x"),
        ("--protect .worktrees/x", "write", "y/a", "allowed"),
        ("--deny keys", "read", "keys/a", "deny **/keys"),
        ("", "read", "x/secrets/key", "deny secrets"),
    ] {
        let mut check = shop.command(&["check", question, &format!(".worktrees/{path}")]);
        let answer = check.args(flags.split_whitespace()).output().unwrap();
        assert!(answer.stdout.contains_str(says), "{flags} {path}: {}", answer.stdout.as_bstr());
        assert_eq!(answer.status.success(), says == "allowed");
    }
}

#[test]
fn every_pair_is_counted_where_not_all_are_listed() {
    let tasks: Vec<_> = (0..300).map(|n| writer(&format!("t{n}"), &format!("**/d{n}/"))).collect();
    let plan = Shop::without_git().plan(&json!({"tasks": tasks}));
    assert_eq!(plan["conflicts"].as_array().unwrap().len(), 20_000);
    assert_eq!(plan["more_conflicts"], 300 * 299 / 2 - 20_000);
    assert_eq!(plan["waves"].as_array().unwrap().len(), 300);
    assert_eq!(plan["restricted"][299]["path"], "ci/d299");
}

#[test]
fn braces_cannot_multiply_past_the_limit() {
    let shop = Shop::without_git();
    let tasks: Vec<_> = (0..200).map(|n| writer(&format!("t{n}"), &"{a,b}".repeat(10))).collect();
    std::fs::write(shop.0.path("plan.json"), json!({"tasks": tasks}).to_string()).unwrap();
    shop.refuses(&["plan", "plan.json"], "200000 patterns");
}

/// Seeded: a plan with a few bytes changed gives a schedule of all its tasks, or an error.
#[test]
fn a_mangled_plan_is_scheduled_or_refused() {
    use fs_agent::confinement::{Confinement, Terms};
    use fs_agent::task::Plan;

    let shop = Shop::without_git();
    let layout = fs_agent::layout::Layout::here(shop.0.root()).unwrap();
    let policy = fs_agent::policy::Policy::from_json(r#"{"deny": ["**/.env"]}"#, "test").unwrap();
    let confinement = Confinement::new(Terms::for_host(policy, &layout).unwrap(), layout).unwrap();
    let reader = json!({"id": "c", "depends_on": ["a"],
        "workspace_claims": [{"path": "{api,web}/[a-c]?/**/*.rs", "access": "read"}]});
    let sound = json!({"tasks": [writer("a", "api/**/x*"), writer("b", "./api/é/"), reader]});
    let (mut random, mut scheduled) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..5000 {
        let mut text = sound.to_string().into_bytes();
        for _ in 0..random.usize(1..4) {
            let (at, byte) = (random.usize(..text.len()), random.choice(b"*?[]{},/.!\\\"ab \xff"));
            text.splice(at..at + random.usize(..2), byte.filter(|_| random.bool()).copied());
        }
        let Ok(plan) = Plan::read(&text[..]) else { continue };
        let Ok(schedule) = plan.schedule(&confinement) else { continue };
        assert_eq!(schedule.waves.concat().len(), plan.tasks.len(), "{}", text.as_bstr());
        scheduled += 1;
    }
    assert!(scheduled > 200, "{scheduled}");
}
