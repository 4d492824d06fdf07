//! Real tools under a realistic policy give the results that they give unconfined.
//!
//! Each script in `jobs` defines `prepare`, which runs first and unconfined, and `work`.

mod job;
mod passwords;
mod protected;
mod toolchains;

use crate::job::{CARGO, CC, EDIT, GIT, NPM, PYTHON, SYNC};

#[test]
fn git_clones_commits_rebases_and_stashes() {
    GIT.compare();
}

#[test]
fn make_and_cc_build_a_program() {
    CC.compare();
}

#[test]
fn cargo_builds_a_program() {
    CARGO.compare();
}

#[test]
fn pip_installs_a_wheel_into_a_venv() {
    PYTHON.compare();
}

#[test]
fn npm_installs_a_tarball() {
    NPM.compare();
}

#[test]
fn sed_and_an_editor_save_in_place() {
    EDIT.compare();
}

#[test]
fn tar_rsync_and_mv_keep_all_that_they_should() {
    SYNC.compare();
}
