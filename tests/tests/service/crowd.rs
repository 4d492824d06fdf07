//! Many short runs at once.

use std::collections::HashSet;

use fs_tests::Backend;
use fs_tests::daemon::eventually;
use serde_json::Value;

use crate::host::{AS_USER, Host, sh, total, workspace};

const RUNS: usize = 200;

#[test]
fn every_short_run_is_refused_on_its_first_read() {
    let (host, project) = (Host::shared(), workspace(&["crowd.key"]));
    let printed = sh(&format!(
        "cd {}; seq {RUNS} | HOME=/nonexistent {AS_USER} xargs -P16 -I{{}} \
         fs-agent run --deny crowd.key -- /bin/busybox cat crowd.key Makefile 2>../errors || true",
        project.root().display()
    ));
    let errors = project.sh("cat ../errors");
    assert_eq!(printed, "Makefile".repeat(RUNS), "{errors}");
    assert_eq!(errors.matches("'crowd.key': Permission denied").count(), RUNS, "{errors}");

    let refusals = |events: &[Value]| -> Vec<Value> {
        events.iter().filter(|event| event["data"]["path"] == "crowd.key").cloned().collect()
    };
    host.journal.wait_until(|state| refusals(&state.events).len() >= RUNS);
    let refusals = refusals(&host.journal.state().events);
    let runs: HashSet<_> = refusals.iter().map(|event| &event["context"]["run"]).collect();
    assert_eq!((runs.len(), total(&refusals)), (RUNS, RUNS as u64));
    for refusal in &refusals {
        assert_eq!(refusal["data"]["backend"], Backend::current().word());
        assert_eq!(refusal["context"]["actor"]["id"], "uid:10002");
    }
    eventually("the runs are reclaimed", || {
        sh(&format!("{AS_USER} fs-agent runs --json")) == "[]\n"
    });
}
