//! `docker run --cgroup-parent`, which leaves no moment before registration.

use std::path::Path;

use crate::container::{Container, ONLY_ONE_READ, POLICY, READ_BOTH, answer, register};
use crate::host::{AS_KERNEL, Host, attempt, has_bpf, listed, sh, use_cgroup_driver, workspace};

#[test]
fn a_container_under_a_registered_parent_is_held_from_its_first_command() {
    let host = Host::alone();
    for driver in ["systemd", "cgroupfs"] {
        use_cgroup_driver(driver);
        let project = workspace(&[]);
        let flags = format!("--cgroup-parent --workspace {}", project.root().display());
        let parent = answer(register(AS_KERNEL, driver, &flags));
        // A repeat gives the same parent, for the folder that has the workspace's path by then.
        project.sh("cd ..; mv project old; cp -a old project");
        assert_eq!(answer(register(AS_KERNEL, driver, &flags)), parent);
        let [flag, cgroup] = ["cgroup_parent", "cgroup"].map(|key| parent[key].as_str().unwrap());
        assert_eq!(flag.starts_with('/'), driver == "cgroupfs");

        let flags = format!("--cgroup-parent {flag} --env 'TEMPORALITY_FS_POLICY={POLICY}'");
        let launched = format!("temporality-landlock sh -c \"{READ_BOTH}\" 2>/dev/null");
        let first = if has_bpf() { READ_BOTH } else { &launched };
        let sandbox = Container::start(&host, driver, &project, &flags, first);
        assert_eq!(sandbox.printed(1), ONLY_ONE_READ);
        host.refusal(driver, ".env", 1);
        project.sh("cd ..; mv project older; cp -a older project");
        let flags = format!("--cgroup-parent --workspace {}", project.root().display());
        let again = register(AS_KERNEL, driver, &flags);
        assert!(again.status != Some(0) && again.stderr.contains("stop the containers"));

        drop(sandbox);
        assert_eq!(listed(driver).unwrap()["state"], "active");
        sh(&format!("{AS_KERNEL} fs-agent release {driver}"));
        assert_eq!(host.event(driver, "run_ended")["data"]["cause"], "released");
        assert!(!Path::new("/sys/fs/cgroup").join(&cgroup[1..]).exists());
    }
    use_cgroup_driver("systemd");
}

#[test]
fn a_privileged_container_under_a_parent_never_runs_unconfined() {
    let (host, project) = (Host::alone(), workspace(&[]));
    let flags = format!("--cgroup-parent --workspace {}", project.root().display());
    let parent = answer(register(AS_KERNEL, "mighty", &flags));
    let parent = parent["cgroup_parent"].as_str().unwrap();
    // With the daemon down, only the kernel stands in the way.
    sh("systemctl stop fs-agent.socket fs-agent.service");
    for (name, power) in
        [("mighty-1", "--privileged --pid=host"), ("mighty-2", "--cap-add=SYS_MODULE")]
    {
        let (sandbox, flags) = (Container(name), format!("--cgroup-parent {parent} {power}"));
        sandbox.try_start(&host, &project, &flags, &format!("touch /scratch/{name}; exit"));
        attempt(&format!("timeout 120 docker wait {name}"));
        assert_eq!(project.beside("scratch").join(name).exists(), !has_bpf(), "{power}");
    }
    sh("systemctl start fs-agent.service");
    if has_bpf() {
        assert_eq!(host.event("mighty", "denied")["data"]["reason"], "privileged");
    }
    sh("fs-agent release mighty");
}

#[test]
fn a_container_that_brings_dockers_socket_under_a_parent_is_refused_it_and_killed() {
    let (host, project) = (Host::alone(), workspace(&[]));
    let flags = format!("--cgroup-parent --workspace {}", project.root().display());
    let parent = answer(register(AS_KERNEL, "smuggler", &flags));
    let flags = format!(
        "--cgroup-parent {} --user 0:0 --env FS_AGENT_SOCKET=/socket \
         --volume /run/docker.sock:/socket --volume /usr/bin/fs-agent:/bin/fs-agent:ro",
        parent["cgroup_parent"].as_str().unwrap()
    );
    // With the daemon down, only the kernel stands in the way.
    sh("systemctl stop fs-agent.socket fs-agent.service");
    let first = if has_bpf() { "fs-agent runs 2>&1" } else { "echo" };
    let sandbox = Container::start(&host, "smuggler", &project, &flags, first);
    let printed = sandbox.printed(1);
    sh("systemctl start fs-agent.service");
    assert_eq!(printed.contains("\"/socket\": Permission denied"), has_bpf(), "{printed}");
    assert_eq!(sh("timeout 120 docker wait smuggler"), "137\n");
    let is_told = |event: &serde_json::Value| {
        event["context"]["run"] == "smuggler"
            && event["data"]["explanation"]
                .as_str()
                .is_some_and(|it| it.contains("Docker's socket"))
    };
    host.journal.wait_until(|state| state.events.iter().any(is_told));
    sh("fs-agent release smuggler");
}
