//! Temporality's flow, from a sandbox's start to its removal.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use fs_tests::Backend;
use fs_tests::daemon::eventually;
use serde_json::{Value, json};

use crate::container::{Container, ONLY_ONE_READ, READ_BOTH, answer, register};
use crate::host::{AS_KERNEL, Host, METRICS, attempt, has_bpf, install, listed, sh, workspace};

fn metric(name: &str) -> u64 {
    let (mut stream, mut page) = (TcpStream::connect(METRICS).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: guest\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    let prefix = format!("fs_agent_{name} ");
    page.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
}

#[test]
fn a_sandboxs_refusals_reach_the_journal_and_journald() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let sandbox = Container::start(&host, "flow", &project, "", "");
    let identity = "--project shop --task task-3 --actor user-7 --actor-type agent";
    // The kernel has a container of its own, and sees neither the host's processes nor its cgroups.
    let kernel = json!({"services": {"agent-kernel": {
        "image": host.image, "network_mode": "none", "cap_drop": ["ALL"], "user": "10001:10001",
    }}});
    let (stack, added) =
        (project.beside("scratch"), include_str!("../../../packaging/compose.override.yml"));
    fs::write(stack.join("docker-compose.yml"), kernel.to_string()).unwrap();
    fs::write(stack.join("compose.override.yml"), added).unwrap();
    let kernel = format!(
        "cd {}; docker-compose run --rm -T --volume $file:$file:ro agent-kernel \
         sh -ec 'test -x $KERNEL_SANDBOX_LAUNCHER; PATH=/usr/lib/fs-agent; exec \"$@\"' sh",
        stack.display()
    );
    let registered = answer(register(&kernel, "flow", &format!("--container flow {identity}")));
    assert_eq!(registered["backend"], Backend::current().word());
    assert_eq!(answer(sandbox.register(identity)), registered);
    sandbox.register("--deny Makefile").failed(2, "cannot be replaced");

    let work = format!(
        "{READ_BOTH}; echo new >src/b.c; touch /cache/x /scratch/x /tmp/x
         if (echo x >Makefile); then exit 1; fi; if touch src/.env; then exit 1; fi"
    );
    assert_eq!(sandbox.exec(&work).succeeded(), ONLY_ONE_READ);
    assert_eq!(project.sh("cat Makefile src/b.c; ls -A src"), "Makefilenew\na.c\nb.c\n");

    let refusal = host.refusal("flow", ".env", 1);
    let context = json!({
        "project": "shop", "run": "flow", "task": "task-3",
        "actor": {"id": "user-7", "type": "agent"},
        "parent_event_id": host.event("flow", "run_registered")["event_id"],
    });
    assert_eq!(refusal["context"], context);
    let data = ["errno", "rule", "program", "backend", "policy_version"];
    assert_eq!(
        json!(data.map(|key| &refusal["data"][key])),
        json!(["EACCES", "**/.env", "cat", registered["backend"], registered["policy_version"]])
    );
    assert_eq!(refusal["data"]["reported_by"], json!((!has_bpf()).then_some(10001)));
    assert_eq!(host.event("flow", "changed")["data"]["path"], "src/b.c");

    let query = "journalctl -u fs-agent -o json FS_AGENT_RUN=flow FS_AGENT_PATH=.env";
    eventually("journald has it", || !sh(query).is_empty());
    let entry: Value = serde_json::from_str(&sh(query)).unwrap();
    assert_eq!(entry["FS_AGENT_EVENT_ID"], refusal["event_id"]);

    let read_log = "fs-agent events --json --run flow --since 2h";
    let in_group = format!("setpriv --reuid=10003 --regid=10003 --groups=fs-agent {read_log}");
    assert!(sh(&in_group).contains(refusal["event_id"].as_str().unwrap()));
    assert_ne!(attempt(&format!("{AS_KERNEL} {read_log}")).status, Some(0));
    assert_eq!(metric("bpf_enforcing"), u64::from(has_bpf()));
    assert!(metric("runs") >= 1 && metric("refusals_total") >= 3);
    assert!(metric("journal_delivered_total") >= 1);
    let findings: Vec<Value> = sh("fs-agent doctor --json")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for (check, works) in
        [("daemon", true), ("cgroups", true), ("journal", true), ("bpf", has_bpf())]
    {
        let finding = findings.iter().find(|finding| finding["check"] == check).unwrap();
        assert_eq!(finding["works"], works, "{finding}");
    }

    drop(sandbox);
    assert_eq!(host.event("flow", "run_ended")["data"]["cause"], "exited");
    assert_eq!(listed("flow"), None);
}

#[test]
fn no_sandbox_gets_an_old_launcher_after_an_upgrade() {
    let (host, project) = (Host::alone(), workspace(&[]));
    let added = include_str!("../../../packaging/compose.override.yml");
    let value =
        |key: &str| added.lines().rev().find_map(|line| line.trim().strip_prefix(key)).unwrap();
    let flags = format!("--volume {}:{}:ro", value("source: "), value("target: "));
    let kernel = Container::start(&host, "upgraded", &project, &flags, "");
    let look = format!("busybox stat -Lc %i {}", value("KERNEL_SANDBOX_LAUNCHER: "));
    let seen = || sh(&format!("docker exec {} {look}", kernel.0));
    let before = seen();
    install();
    assert_ne!(seen(), before);
    assert_eq!(seen(), sh("stat -Lc %i /usr/bin/fs-agent"));
}

#[test]
fn tighten_applies_or_errs_and_revoke_kills() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let sandbox = Container::start(&host, "narrowed", &project, "", "");
    let before = answer(sandbox.register(""));
    let tightened = attempt(&format!("{AS_KERNEL} fs-agent tighten narrowed --deny Makefile"));
    let read = sandbox.exec("cat src/a.c Makefile");
    if has_bpf() {
        assert!(tightened.succeeded().contains("open already"));
        read.failed(1, "'Makefile': Permission denied");
        assert_eq!(read.stdout, "src/a.c");
        let version = &host.refusal("narrowed", "Makefile", 1)["data"]["policy_version"];
        assert_ne!(*version, before["policy_version"]);
        assert_eq!(host.event("narrowed", "run_tightened")["data"]["policy_version"], *version);
    } else {
        tightened.failed(2, "only with BPF-LSM");
        assert_eq!(read.succeeded(), "src/a.cMakefile");
    }

    assert_eq!(sh(&format!("{AS_KERNEL} fs-agent revoke narrowed; docker wait narrowed")), "137\n");
    assert_eq!(host.event("narrowed", "run_ended")["data"]["cause"], "revoked");
    // It does not stay up again, whether or not Docker gets as far as starting it.
    assert_ne!(sh("docker start narrowed >&2 || true; timeout 120 docker wait narrowed"), "0\n");
    sandbox.register("").failed(2, "was revoked");
    sh("fs-agent release narrowed");
    assert_eq!(listed("narrowed"), None);
}
