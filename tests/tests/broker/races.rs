//! There is no gap between a check and its use.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use fs_tests::{Project, Snapshot};
use serde_json::json;

use crate::{compile, output, under};

const RACE: &str = include_str!("programs/race.c");

#[test]
fn rewriting_the_path_and_swapping_links_never_reaches_a_denied_file() {
    let project = Project::with(&[
        "shut/file",
        "open/file",
        "open/spare -> ../shut/file",
        "swap/file",
        "spare -> shut",
    ]);
    let (race, before) = (compile(&project, "race", RACE), Snapshot::of(&project.path("shut")));
    let launch = project.launch(&json!({"deny": ["shut/**"]}));
    let printed = output(launch.command(&[&race, "paths"]));
    assert!(printed.starts_with("0 leaks"), "{printed}");
    assert_eq!(before.differences(&Snapshot::of(&project.path("shut"))), [""; 0]);
}

#[test]
fn another_run_cannot_slip_a_folder_into_the_rename_of_a_file() {
    let project = Project::with(&["services/a/prod.yaml", "services/f"]);
    let (race, policy) =
        (compile(&project, "race", RACE), json!({"deny": ["services/*/prod.yaml"]}));
    let mut swapper = project.launch(&policy).command(&[&race, "swap"]).spawn().unwrap();
    let printed = project.launch(&policy).command(&[&race, "rename"]).output();
    swapper.kill().and_then(|()| swapper.wait()).unwrap();
    let printed = String::from_utf8(printed.unwrap().stdout).unwrap();
    assert!(printed.starts_with("0 leaks"), "{printed}");
    assert!(!project.path("out/prod.yaml").exists());
}

#[test]
fn another_run_cannot_lead_a_bind_into_a_protected_folder() {
    let project = Project::with(&["shut/", "swap/", "spare -> shut"]);
    let (race, policy) = (compile(&project, "race", RACE), json!({"protect": ["shut/**"]}));
    let mut binder = project.launch(&policy).command(&[&race, "bind"]);
    let mut binder = binder.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(binder.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.next().unwrap();
    let mut swapper = project.launch(&policy).command(&[&race, "relink"]).spawn().unwrap();
    let printed = lines.next();
    swapper.kill().and_then(|()| swapper.wait()).and_then(|_| binder.wait()).unwrap();
    assert!(printed.as_ref().is_some_and(|it| it.starts_with("0 leaks")), "{printed:?}");
    assert!(!project.path("shut/socket").exists());
}

/// The drop-in launcher has no help from Landlock here, on any ABI.
#[test]
fn without_pidfd_getfd_no_race_reaches_a_denied_socket_or_watches_a_denied_folder() {
    let project = Project::with(&["open/", "shut/"]);
    for folder in ["open", "shut"] {
        let listener = UnixListener::bind(project.path(format!("{folder}/socket"))).unwrap();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                client.write_all(folder.as_bytes()).ok();
            }
        });
    }
    let race = compile(&project, "race", include_str!("programs/socket-race.c"));
    let unlent = compile(&project, "unlent", include_str!("programs/unlent.c"));
    let launcher = project.beside("landlock-launcher");
    std::os::unix::fs::symlink(fs_tests::agent(), &launcher).unwrap();
    let mut command = std::process::Command::new(launcher);
    command.arg(race).current_dir(project.root()).env("TEMPORALITY_FS_ROOT", project.root());
    let printed =
        output(under(&unlent, command.env("TEMPORALITY_FS_POLICY", r#"{"deny": ["shut/**"]}"#)));
    assert!(printed.starts_with("0 leaks"), "{printed}");
}
