//! No merge reaches the target without the test and the review that were asked for.

use std::io::Read;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::after;
use crate::shop::Shop;

/// Starts to integrate `a`, with a test that is under way and ends once its folder has a file `go`.
pub fn begin_test(shop: &Shop) -> Child {
    let test = "printf '>'; timeout 100 sh -c 'until test -e go; do sleep .1; done'";
    let mut command = shop.command(&["task", "integrate", "a", "--json", "--test", test]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    await_test(&mut child);
    child
}

fn await_test(integration: &mut Child) {
    let (mut said, stderr) = ([0], integration.stderr.as_mut().unwrap());
    while said != *b">" {
        stderr.read_exact(&mut said).unwrap();
    }
}

#[test]
fn a_target_that_moves_during_the_test_is_merged_and_tested_again() {
    let shop = after("sed -i s/1/A/ list");
    let mut integration = begin_test(&shop);
    shop.0.sh("sed -i s/5/M/ list; git commit -qam other; touch .worktrees/a.trial/go");
    await_test(&mut integration);
    let tested = shop.0.sh("cd .worktrees/a.trial; git rev-parse HEAD; cat list; touch go");
    assert!(integration.wait_with_output().unwrap().status.success());
    assert_eq!(shop.0.sh("git rev-parse main; cat list"), tested);
    assert_eq!(shop.read("list"), "A\n2\n3\n4\nM\n");
}

#[test]
fn a_landing_that_could_not_begin_binds_nobody() {
    for obstacle in [".git/rebase-merge", ".git/index.lock", ".git/refs/heads/main.lock"] {
        let shop = after("echo A > api/a");
        let fail = || {
            shop.0.add(&[obstacle]);
            shop.task(2, &["integrate", "a"]);
            std::fs::remove_file(shop.0.path(obstacle)).unwrap();
        };
        fail();
        shop.task(0, &["sync", "a"]);
        fail();
        let stopped = shop.task(1, &["integrate", "a", "--test", "true", "--review"]);
        assert_eq!(stopped["candidate"]["passed"], "true", "{obstacle}");
        shop.task(0, &["accept", "a"]);
        fail();
        shop.task(0, &["reject", "a"]);
        let state = shop.0.sh("git status -s; git rev-list --count main; cat api/a");
        assert_eq!(state, "1\napi/a", "{obstacle}");
    }
}

#[test]
fn a_meeting_of_claims_and_an_acceptance_are_events_with_their_causes() {
    let shop = after("echo A > api/a");
    shop.refuses(&["start", "b", "--claim", "api/a"], "may both write");
    shop.task(0, &["start", "b", "--claim", "api/a", "--allow-overlap"]);
    let commit = &shop.task(1, &["integrate", "a", "--review"])["candidate"]["commit"];
    shop.task(0, &["accept", "a"]);
    shop.task(0, &["integrate", "a"]);
    let (a, b) = (shop.events("a"), shop.events("b"));
    let is_caused = |event: &Value, kind: &str, cause: &Value| {
        assert_eq!(event["type"], format!("workspace.{kind}"));
        assert_eq!(event["context"]["parent_event_id"], cause["event_id"], "{event}");
    };
    for (event, started) in b.iter().zip([false, true]) {
        let data = &event["data"];
        assert_eq!(event["type"], "workspace.claims_conflict");
        let facts = json!([data["other_task"], data["path"], data["started"]]);
        assert_eq!(facts, json!(["a", "api/a", started]));
        assert!(data["caused_by"].as_array().unwrap().contains(&a[0]["event_id"]), "{event}");
    }
    is_caused(&b[0], "claims_conflict", &a[0]);
    is_caused(&b[2], "claims_taken", &b[1]);
    is_caused(&a[2], "merged", &a[1]);
    is_caused(&a[3], "accepted", &a[2]);
    is_caused(&a[4], "integrated", &a[3]);
    assert!(a[2..5].iter().all(|event| event["data"]["commit"] == *commit));
}
