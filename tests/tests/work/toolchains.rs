//! Under the default host rules, toolchains work from a home folder that is otherwise closed.

use std::path::Path;

use fs_tests::{Launch, NOBODY, Project, closed_folder, denied, in_guest, is_long, sh};
use serde_json::json;

use crate::job::{CARGO, CC, GIT, NPM, PYTHON, obstacles, with_plain_environment};

const BINS: [&str; 3] = [".cargo/bin", ".pyenv/versions/local/bin", ".nvm/versions/node/local/bin"];

fn every_toolchain_works(home: &Path, ordinary: bool) {
    let path = BINS.map(|bin| home.join(bin).display().to_string()).join(":")
        + ":/usr/local/bin:/usr/bin:/bin";
    // Under emulation the others take minutes, and each has a test of its own.
    let jobs: &[_] = if in_guest() && !is_long() { &[GIT] } else { &[GIT, CC, CARGO, PYTHON, NPM] };
    for job in jobs {
        let project = Project::with(&[]);
        let start = |policy| {
            let launch = if ordinary {
                Launch::ordinary(&project, policy)
            } else {
                Launch::new(&project, policy)
            };
            with_plain_environment(launch)
                .env("HOME", home)
                .env("PATH", &path)
                .env("PYTHON", "python3")
                .start()
        };
        let (status, output) = start(None).sh(&format!("{}\nprepare", job.script));
        assert_eq!(status, 0, "{output}");

        let policy = json!({});
        let mut run = start(Some(&policy));
        let (status, output) = run.sh(&format!("{}\nwork", job.script));
        assert_eq!(run.sh("git config user.name"), (0, "From home\n".into()));
        assert_eq!(run.sh("cat ~/.cargo/credentials.toml").0, 1);
        let ended = run.end();
        assert_eq!(status, 0, "{output}\n{}", ended.stderr);
        let credentials = home.join(".cargo/credentials.toml").display().to_string();
        assert_eq!(obstacles(&ended.events), [denied("read", credentials)]);
    }
}

#[test]
fn toolchains_work_for_the_caller_and_for_an_ordinary_user() {
    let home = closed_folder();
    sh(home.path(), include_str!("jobs/home.sh"));
    every_toolchain_works(home.path(), false);
    if rustix::process::geteuid().is_root() {
        sh(home.path(), &format!("chown -R {NOBODY}:{NOBODY} ."));
        every_toolchain_works(home.path(), true);
    }
}
