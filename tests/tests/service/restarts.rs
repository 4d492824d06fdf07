//! Nothing comes back unenforced, whichever of the container, the daemon and the host restarts.

use fs_tests::daemon::eventually;

use crate::container::{Container, ONLY_ONE_READ, READ_BOTH, register_with};
use crate::host::{AS_KERNEL, Host, attempt, has_bpf, install, listed, sh, workspace};

fn property(name: &str) -> String {
    sh(&format!("systemctl show --value --property={name} fs-agent.service")).trim().into()
}

#[test]
fn the_service_is_ready_and_watched_and_comes_before_docker() {
    let _host = Host::shared();
    let status = if has_bpf() { "BPF-LSM enforces" } else { "Landlock launchers only" };
    assert!(sh("systemctl status --lines=0 fs-agent").contains(status));
    assert_ne!(property("WatchdogTimestampMonotonic"), "0");
    for name in ["Before", "WantedBy"] {
        let units = property(name);
        assert!(
            units.contains("docker.service") && units.contains("containerd.service"),
            "{units}"
        );
    }
    assert_eq!(sh("systemctl is-enabled fs-agent.service fs-agent.socket"), "enabled\nenabled\n");
}

#[test]
fn a_container_stays_governed_through_every_restart() {
    let (host, project) = (Host::alone(), workspace(&[]));
    // Docker logs only whole lines.
    let sandbox = Container::start(&host, "lasting", &project, "", &format!("echo $({READ_BOTH})"));
    assert_eq!(sandbox.printed(1), "src/a.c.env\n");
    sandbox.register("").succeeded();
    let mut starts = 0;
    // With BPF-LSM the container's own first command is refused. Without, there is the launcher.
    let mut restart = |how: &str| {
        sh(how);
        starts += 1;
        if has_bpf() {
            let expected = format!("src/a.c.env\n{}", ONLY_ONE_READ.repeat(starts));
            assert_eq!(sandbox.printed(1 + starts), expected, "{how}");
        } else {
            assert_eq!(sandbox.exec(READ_BOTH).succeeded(), ONLY_ONE_READ, "{how}");
        }
        // This starts the daemon through its socket, if it is down.
        assert_eq!(listed("lasting").unwrap()["state"], "active");
        host.refusal("lasting", ".env", starts as u64);
    };
    restart("docker restart --time=0 lasting");
    restart(
        "systemctl stop fs-agent.service; docker restart --time=0 lasting
         test $(systemctl is-active fs-agent.service) = inactive",
    );
    // A reboot leaves neither pins nor cgroups, and then Docker is wanted.
    restart(
        "docker kill lasting; systemctl stop docker.service fs-agent.service
         rm -rf /sys/fs/bpf/fs-agent; systemctl reset-failed; systemctl start docker.service
         systemctl is-active fs-agent.service; docker start lasting",
    );

    let (pid, folder) = (property("MainPID"), sh("stat -c %i /run/fs-agent /run/fs-agent/events"));
    sh("systemctl kill --signal=KILL fs-agent.service");
    assert_eq!(sandbox.exec(READ_BOTH).succeeded(), ONLY_ONE_READ);
    eventually("it is back", || property("ActiveState") == "active" && property("MainPID") != pid);
    host.refusal("lasting", ".env", 4);

    let pid = property("MainPID");
    install();
    assert_ne!(property("MainPID"), pid);
    assert_eq!(sandbox.exec(READ_BOTH).succeeded(), ONLY_ONE_READ);
    host.refusal("lasting", ".env", 5);
    assert_eq!(sh("stat -c %i /run/fs-agent /run/fs-agent/events"), folder);
}

/// Restarts the container with the daemon down, and says whether Docker could.
#[track_caller]
fn restarts_unwatched(name: &str) -> bool {
    sh("systemctl stop fs-agent.socket fs-agent.service");
    let outcome = attempt(&format!("docker restart --time=0 {name}"));
    if outcome.status != Some(0) {
        outcome.failed(1, "pivot_root .: permission denied");
    }
    outcome.status == Some(0)
}

/// Starts the daemon, and then the container as soon as that can be done.
fn recovers(name: &str) {
    sh("systemctl start fs-agent.service");
    eventually("it starts", || attempt(&format!("docker start {name}")).status == Some(0));
}

#[test]
fn a_workspace_that_the_host_replaces_is_never_open() {
    let (host, project) = (Host::alone(), workspace(&[]));
    project.sh("cd ..; mv project first; cp -a first second; ln -s first project");
    let sandbox = Container::start(&host, "replaced", &project, "", "");
    sandbox.register("").succeeded();
    let changes = [
        "ln -sfn second project",
        "mv second old; cp -a old second",
        "mount -t tmpfs none second; cp -a old/. second",
    ];
    // The launcher looks for itself each time, so once is enough there.
    for change in &changes[..if has_bpf() { 3 } else { 1 }] {
        project.sh(&format!("cd ..; {change}"));
        assert_eq!(restarts_unwatched("replaced"), !has_bpf(), "{change}");
        recovers("replaced");
        assert_eq!(sandbox.exec(READ_BOTH).succeeded(), ONLY_ONE_READ, "{change}");
    }
    if has_bpf() {
        assert_eq!(host.event("replaced", "denied")["data"]["reason"], "other_workspace");
        project.sh("cd ..; umount --lazy second");
    }
}

#[test]
fn a_replaced_workspace_is_not_found_in_another_volume() {
    let (host, project) = (Host::alone(), workspace(&[]));
    project.sh("cp -a . ../previous");
    let flags = format!("--volume {}:/old/workspace", project.beside("previous").display());
    let sandbox = Container::start(&host, "swapped", &project, &flags, "");
    sandbox.register("").succeeded();
    project.sh("cd ..; mv project aside; mv previous project; mv aside previous");
    assert_eq!(restarts_unwatched("swapped"), !has_bpf());
    recovers("swapped");
    assert_eq!(sandbox.exec(READ_BOTH).succeeded(), ONLY_ONE_READ);
}

#[test]
fn a_volume_below_the_workspace_is_governed_through_restarts() {
    let (host, project) = (Host::alone(), workspace(&["vendor/", "again/"]));
    project.sh("mkdir ../vendor; printf lib >../vendor/lib.c; echo key >../vendor/.env
        chown -R 10001:10001 ../vendor");
    let [vendor, src] = [project.beside("vendor"), project.path("src")];
    let (vendor, src) = (vendor.display(), src.display());
    let flags = format!("--volume {vendor}:/workspace/vendor --volume {src}:/workspace/again");
    let sandbox = Container::start(&host, "volume", &project, &flags, "");
    sandbox.register("").succeeded();
    let is_governed = || {
        let read = sandbox.exec("touch vendor/new || true; cat again/a.c vendor/lib.c vendor/.env");
        read.failed(1, "'vendor/.env': Permission denied");
        assert_eq!(read.stdout, "src/a.clib");
        assert_eq!(project.sh("ls -A ../vendor"), ".env\nlib.c\n");
    };
    is_governed();
    host.refusal("volume", "vendor/.env", 1);
    assert!(restarts_unwatched("volume"));
    is_governed();

    project.sh("cd ..; mv vendor old; cp -a old vendor");
    assert_eq!(restarts_unwatched("volume"), !has_bpf());
    recovers("volume");
    is_governed();
}

/// A new container has new mounts, in which the daemon has yet to find the rule's files.
#[test]
fn a_rule_outside_the_workspace_is_not_lost_in_a_restart() {
    let (host, project) = (Host::alone(), workspace(&[]));
    let policy = r#"{"deny": ["**/.env"], "host": {"deny": ["/etc/hostname"]}}"#;
    let sandbox = Container::start(&host, "outside", &project, "", "");
    register_with(policy, AS_KERNEL, "outside", "--container outside").succeeded();
    let is_governed = || {
        let read = sandbox.exec_with(policy, "cat src/a.c /etc/hostname");
        read.failed(1, "'/etc/hostname': Permission denied");
        assert_eq!(read.stdout, "src/a.c");
    };
    is_governed();
    assert_eq!(restarts_unwatched("outside"), !has_bpf());
    sh("systemctl start fs-agent.service");
    if has_bpf() {
        attempt("docker start outside").failed(1, "pivot_root .: permission denied");
    } else {
        is_governed();
    }
}
