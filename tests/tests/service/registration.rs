//! Which containers can be registered, and by whom.

use crate::container::{Container, register};
use crate::host::{AS_KERNEL, AS_USER, Host, listed, workspace};

#[test]
fn a_container_that_holds_dockers_socket_is_refused_unless_its_project_may() {
    let (host, project) = (Host::shared(), workspace(&[]));
    // The service has a /tmp of its own, so it cannot see where this link leads.
    project.sh("ln -s /run/docker.sock ../link");
    let flags = format!("--volume {}:/socket", project.beside("link").display());
    let sandbox = Container::start(&host, "dood", &project, &flags, "");
    sandbox.register("--project shop").failed(2, "holds Docker's socket");
    assert_eq!(listed("dood"), None);
    sandbox.register("--project trusted").succeeded();
}

#[test]
fn a_container_is_known_by_name_id_or_pid_and_bad_requests_are_named() {
    let (host, project) = (Host::shared(), workspace(&[]));
    let sandbox = Container::start(&host, "named", &project, "", "");

    register(AS_USER, "named", "--container named").failed(2, "only root and the configured");
    register(AS_KERNEL, "named", "--container absent").failed(2, "there is no container");
    sandbox.register("--workspace /absent").failed(2, "cannot use /absent as the workspace");
    sandbox.register("--workspace /bin").failed(2, "not in a bind mount or a volume");
    assert_eq!(listed("named"), None);

    let registered = sandbox.register("").succeeded();
    for (flag, key) in [("container", "Id"), ("pid", "State.Pid")] {
        let target = format!("--{flag} $(docker inspect --format '{{{{.{key}}}}}' named)");
        assert_eq!(register("", "named", &target).succeeded(), registered);
    }
    register(AS_KERNEL, "other", "--container named").failed(2, "belongs to the run named");
}
