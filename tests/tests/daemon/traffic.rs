//! What really passes the sockets, against the published schema.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use fs_tests::daemon::{Cgroup, Daemon, ask};
use fs_tests::{Project, agent};
use serde_json::{Value, json};

use crate::{FILES, is_bpf, policy};

/// Checks each pair of a definition's path and a value. The schema lets answers gain keys, but
/// today's must all be in it.
const VALIDATE: &str = "
import json, sys
from jsonschema import Draft202012Validator as Validator
def close(node: dict) -> dict:
    return {'additionalProperties': False, **node} if 'properties' in node else node
schema = json.load(open(sys.argv[1]), object_hook=close)
Validator.check_schema(schema)
for path, value in json.load(open(sys.argv[2])):
    Validator({'$defs': schema['$defs'], '$ref': '#/$defs/' + path}).validate(value)";

/// The lines that the daemon reads and writes during `work`, each after its descriptor.
fn overheard(daemon: &Daemon, project: &Project, work: impl FnOnce()) -> Vec<(String, Value)> {
    let mut strace = Command::new("strace");
    strace.args(["-xx", "-z", "-s1000000", "-etrace=recvfrom,sendto,sendmsg", "-o"]);
    strace.arg(project.beside("trace")).arg(format!("-p{}", daemon.pid()));
    let mut strace = strace.stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(strace.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains("attached"));
    work();
    // Once this is answered, all before it has been traced.
    ask("status", &Value::Null).unwrap();
    project.sh(&format!("kill {}", strace.id()));
    strace.wait().unwrap();

    let (mut partial, mut lines) = (HashMap::<_, Vec<u8>>::new(), Vec::new());
    for call in fs::read_to_string(project.beside("trace")).unwrap().lines() {
        let Some((head, rest)) = call.split_once('"') else { continue };
        let descriptor = head.split(['(', ',']).nth(1).unwrap().to_owned();
        let bytes = partial.entry((descriptor.clone(), head.starts_with("recv"))).or_default();
        for digits in rest.split('"').next().unwrap().split("\\x").skip(1) {
            bytes.push(u8::from_str_radix(digits, 16).unwrap());
            if digits == "0a" {
                let line = serde_json::from_slice(&std::mem::take(bytes)).unwrap();
                lines.push((descriptor.clone(), line));
            }
        }
    }
    lines
}

/// Has every command that speaks to the daemon do so, and asks the gateway.
fn converse(project: &Project) {
    let cgroups = ["/talk", "/talk-kid"].map(Cgroup::new);
    let program = agent().display().to_string();
    fs::write(project.beside("policy.json"), policy().to_string()).unwrap();
    project.sh(&format!(
        "{program} register --cgroup /talk --run talk --workspace . --policy ../policy.json \
             --project shop --task t1 --actor u7 --actor-type user --execution-identity ci
         {program} register --cgroup /talk-kid --run talk-kid --workspace . --parent talk
         {program} runs; {program} tighten talk --deny docs || true
         for backend in bpf landlock; do
             ! {program} run --backend $backend --deny .env -- cat .env
         done"
    ));
    cgroups[0].probe(project).sh(&format!("cat .env || true; {program} why"));
    let checks = json!([["read", ".env"], ["rename", "src/a.c", "fixed"], ["read", [255]]]);
    ask("check", &json!({"run": "talk", "checks": checks})).unwrap();
    for (op, path) in [("list", "."), ("list", "absent"), ("open", "src/a.c"), ("open", ".env")] {
        ask(op, &json!({"run": "talk", "path": path})).unwrap();
    }
    for op in ["flush", "git_history"] {
        ask(op, &Value::Null).unwrap();
    }
    project.sh(&format!(
        "{program} revoke talk; {program} runs; {program} release talk-kid; {program} release talk
         ! {program} release talk"
    ));
}

#[test]
fn every_kind_of_line_fits_the_schema() {
    let (daemon, project) = (Daemon::get(), Project::with(FILES));
    let (mut asked, mut seen) = (HashMap::<_, VecDeque<_>>::new(), BTreeSet::new());
    let mut cases = Vec::new();
    for (descriptor, line) in overheard(&daemon, &project, || converse(&project)) {
        let waiting = asked.entry(descriptor).or_default();
        if let Some(op) = line["op"].as_str() {
            waiting.push_back(op.to_owned());
            cases.push(json!(["request", line]));
            continue;
        }
        let op = line.get("event").is_none().then(|| waiting.pop_front().unwrap());
        if let (Some(op), Some(answer)) = (op, line.get("ok")) {
            cases.push(json!([format!("answers/properties/{op}"), answer]));
            seen.insert(op);
        }
        seen.extend(line.as_object().unwrap().keys().cloned());
        cases.push(json!(["reply", line]));
    }
    // The daemon's complaint names all that it knows.
    let complaint = ask("unheard", &Value::Null).unwrap_err();
    let known = complaint.split('`').skip(3).step_by(2).chain(["ok", "error", "event"]);
    let missing: Vec<_> = known.filter(|kind| !seen.contains(*kind)).collect();
    assert_eq!(missing, if is_bpf() { &[][..] } else { &["confine", "tighten", "event"] });

    fs::write(project.path("schema"), include_str!("../../../fs-agent/protocol.schema.json"))
        .unwrap();
    fs::write(project.path("cases"), json!(cases).to_string()).unwrap();
    fs::write(project.path("validate"), VALIDATE).unwrap();
    project.sh("/usr/bin/python3 validate schema cases");
}
