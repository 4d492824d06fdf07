//! The service when its settings or its registry are broken, and volumes that come and go.

use fs_tests::daemon::eventually;

use crate::container::{Container, ONLY_ONE_READ, READ_BOTH};
use crate::host::{Host, attempt, has_bpf, install, listed, sh, workspace};

#[test]
fn no_registered_sandbox_starts_without_the_daemon_or_its_record() {
    let (host, project) = (Host::alone(), workspace(&[]));
    let sandbox = Container::start(&host, "unknown", &project, "", "");
    sandbox.register("").succeeded();

    // A reboot, after a mistake in the settings.
    sh("docker kill unknown; systemctl stop docker.socket docker.service fs-agent.service
        rm -rf /sys/fs/bpf/fs-agent; cd /etc/fs-agent; cp daemon.toml good; echo oops >>daemon.toml");
    install();
    let status = sh("dpkg-query --admindir=/tmp/dpkg --show --showformat='${Status}' fs-agent");
    let docker = attempt("systemctl reset-failed; systemctl start docker.service");
    sh("systemctl stop docker.service fs-agent.service; mv /etc/fs-agent/good /etc/fs-agent/daemon.toml
        cd /var/lib/fs-agent; rm -f runs.db-wal; : >runs.db
        systemctl reset-failed; systemctl start docker.service");
    assert_eq!((&*status, docker.status), ("install ok installed", Some(1)));
    let errors = || sh("journalctl --priority=err --output=cat --unit=fs-agent --unit=docker");
    for words in
        ["cannot use the configuration", "Docker stays down", "lost the policy of the run unknown"]
    {
        eventually(words, || errors().contains(words));
    }

    assert_eq!(listed("unknown").unwrap()["state"], "lost");
    assert_ne!(sh("docker start unknown >&2 || true; timeout 120 docker wait unknown"), "0\n");
    sh("fs-agent release unknown; docker start unknown");
    sandbox.register("").succeeded();
    assert_eq!(sandbox.exec(READ_BOTH).succeeded(), ONLY_ONE_READ);
}

#[test]
fn no_registered_sandbox_is_kept_from_restarting_by_a_volume_with_options() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let folder = project.root().display();
    sh(&format!("docker volume create --opt type=none --opt o=bind --opt device={folder} options"));
    let sandbox = Container::start(&host, "options", &project, "--volume options:/data", "");
    sandbox.register("--workspace /data").succeeded();
    // Docker's own folder for the volume is empty now. The daemon looks at a stopped container.
    let point = "$(docker volume inspect --format '{{.Mountpoint}}' options)";
    assert_eq!(sh(&format!("docker kill options >&2; sleep 5; ls -A {point}")), "");
    sh("docker start options");
    // Without BPF-LSM the launcher looks for itself.
    let expected = if has_bpf() { ONLY_ONE_READ } else { "src/a.c.env" };
    assert_eq!(sh(&format!("docker exec options sh -c 'cd /data; {READ_BOTH}'")), expected);
}
