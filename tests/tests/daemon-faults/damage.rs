//! Starting with files that are damaged, or of an earlier format.

use std::fs;

use fs_tests::daemon::{Cgroup, STDERR, ask, eventually, metric};
use fs_tests::{Project, sh};
use serde_json::json;

use crate::{FOLDER, fresh_daemon, policy, states};

/// Defines `sql`, and moves the write-ahead log into the registry.
const PRELUDE: &str = r#"sql() {
    /usr/bin/python3 -Sc 'import sqlite3, sys; c = sqlite3.connect("runs.db"); c.executescript(sys.argv[1]); c.close()' "$1"
}; sql 'PRAGMA wal_checkpoint(TRUNCATE)'"#;

fn damage(script: &str) {
    sh(FOLDER.as_ref(), &format!("{PRELUDE}\n{script}"));
}

#[test]
fn a_damaged_registry_stops_no_daemon_and_hides_no_run() {
    let (mut daemon, project) = (fresh_daemon(), Project::with(&[".env"]));
    let cgroups = ["/damage-a", "/damage-b"].map(Cgroup::new);
    let requests = [("a", policy()), ("b", json!({}))];
    let register = |index: usize| {
        ask(
            "register",
            &cgroups[index].registration(requests[index].0, &project, &requests[index].1),
        )
    };
    for (script, expected) in [
        (": >runs.db", ["a lost", "b revoked"]),
        ("yes | head -c 9000 >runs.db", ["a lost", "b revoked"]),
        (r#"sql "UPDATE runs SET run = '{' WHERE name = 'a'""#, ["a lost", "b revoked"]),
        (r#"sql "UPDATE runs SET run = x'ff' WHERE name = 'b'""#, ["a active", "b revoked"]),
        (
            r#"sql "DELETE FROM blobs WHERE CAST(bytes AS TEXT) LIKE '%.env%'""#,
            ["a lost", "b revoked"],
        ),
        (r#"sql "UPDATE runs SET run = json_set(run, '$.revision', 0)""#, ["a lost", "b revoked"]),
        (
            r#"rm -r runs.db.d; sql "UPDATE runs SET run = '?' || run WHERE name = 'a'""#,
            ["a lost", "b revoked"],
        ),
        (
            "for f in runs.db.d/*; do echo x >$f; done; yes | head -c 9000 >events.db",
            ["a active", "b revoked"],
        ),
    ] {
        register(0).and(register(1)).unwrap();
        ask("revoke", &json!({"run": "b"})).unwrap();
        daemon.kill();
        damage(script);
        fs::write(STDERR, "").unwrap();
        daemon.start();
        assert_eq!(states(), expected, "{script}");
        assert!(register(1).unwrap_err().contains("was revoked"), "{script}");
        if expected[0] == "a lost" {
            let remedy = "lost the policy of the run a, so its containers cannot start";
            assert!(fs::read_to_string(STDERR).unwrap().contains(remedy), "{script}");
            assert!(register(0).unwrap_err().contains(remedy), "{script}");
            assert!(metric("runs_lost") >= 1);
        }
        for run in ["a", "b"] {
            ask("release", &json!({"run": run})).unwrap();
        }
    }
    assert_eq!(sh(FOLDER.as_ref(), "head -c 4 runs.db.damaged-*[0-9] | grep -c '^y$'"), "2\n");
    daemon.kill();
    daemon.start();
    assert_eq!(states(), [""; 0]);
}

#[test]
fn a_registry_that_is_removed_under_the_daemon_is_written_again() {
    let (mut daemon, project) = (fresh_daemon(), Project::with(&[".env"]));
    let cgroup = Cgroup::new("/removed");
    ask("register", &cgroup.registration("kept", &project, &policy())).unwrap();
    sh(FOLDER.as_ref(), "rm -rf runs.db.d runs.db-wal runs.db");
    eventually("it is back", || fs::exists(format!("{FOLDER}/runs.db")).unwrap());
    // This waits for the write to end.
    states();
    daemon.kill();
    daemon.start();
    assert_eq!(states(), ["kept active"]);
}

#[test]
fn a_registry_of_format_1_opens_whole() {
    let (mut daemon, project) = (fresh_daemon(), Project::with(&[".env"]));
    let cgroups = ["/old-a", "/old-b", "/old-c"].map(Cgroup::new);
    let mut requests =
        [0, 1, 2].map(|n| cgroups[n].registration(["a", "b", "c"][n], &project, &policy()));
    requests[0]["context"]["project"] = "shop".into();
    requests[1]["parent"] = "a".into();
    let answers = requests.each_ref().map(|request| ask("register", request).unwrap());
    ask("revoke", &json!({"run": "c"})).unwrap();
    let listed = ask("runs", &json!(null)).unwrap();
    daemon.kill();
    damage(
        r#"rm -r runs.db.d; sql "PRAGMA user_version = 1; UPDATE runs SET
        name = json_extract(run, '$.context.run'),
        run = json_remove(run, '$.is_lost', '$.is_narrowing', '$.revision', '$.epoch')""#,
    );
    for _ in 0..2 {
        daemon.start();
        assert_eq!(ask("runs", &json!(null)).unwrap(), listed);
        assert_eq!(ask("register", &requests[1]).unwrap(), answers[1]);
        daemon.kill();
    }
    daemon.start();
    ask("revoke", &json!({"run": "a"})).unwrap();
    ask("release", &json!({"run": "a"})).unwrap();
    daemon.kill();
    daemon.start();
    assert_eq!(states(), ["b revoked", "c revoked"]);
    for run in ["b", "c"] {
        ask("release", &json!({"run": run})).unwrap();
    }
}
