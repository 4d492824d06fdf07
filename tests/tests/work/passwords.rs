//! A run does not get the passwords in git's files, and its git works all the same.

use std::os::unix::process::CommandExt;
use std::process::Command;

use bstr::ByteSlice;
use fs_tests::{Backend, Launch, Project, agent, in_guest};
use serde_json::json;

const SECRET: &str = "hunter2";

fn is_brokered() -> bool {
    Backend::current() == Backend::Landlock
}

fn repository(then: &str) -> Project {
    let project = Project::with(&["a"]);
    project.sh(&format!(
        "export HOME=../home; unset XDG_CONFIG_HOME
         git config --global user.name Tester; git config --global user.email tester@localhost
         git init -qb main; git add .; git commit -qm first
         {then}"
    ));
    project
}

/// Both outputs of a command that must succeed and must not print the secret.
#[track_caller]
fn said(mut command: Command) -> String {
    let done = command.output().unwrap();
    let said = [done.stdout, done.stderr].concat().to_str_lossy().into_owned();
    assert!(done.status.success() && !said.contains(SECRET), "{said}");
    said
}

#[track_caller]
fn run(project: &Project, script: &str) -> String {
    said(project.launch(&json!({"deny": ["**/.env"]})).command(&["sh", "-ec", script]))
}

#[test]
fn the_settings_are_closed_and_unchanged_and_git_reads_a_copy() {
    let project = repository(
        r"git remote add origin https://bot:hunter2@example.invalid/shop.git
        git config http.https://example.invalid/.extraheader 'AUTHORIZATION: bearer hunter2'
        printf '[http]\nproxy = me:hunter2@proxy:1\n[a]\nkept = included\n' >.git/more
        git config include.path more
        git config --global url.https://hunter2@example.invalid/.insteadOf short:
        git config --global credential.helper '!f() { echo password=hunter2; }; f'
        printf '#!/bin/sh\ngit config a.kept\n' >.git/hooks/pre-commit; chmod +x .git/hooks/*",
    );
    let settings = || project.sh("cat .git/config .git/more ../home/.gitconfig");
    let before = settings();
    let output = run(
        &project,
        "git config -l; git remote -v; cat .git/HEAD
         cat .git/config .git/more ~/.gitconfig || :
         mv .git/config moved && exit 1
         git config a.lost 1 && exit 1
         echo b >>a; git commit -qam second; git status -sb; git log -1 --format=%an:%s",
    );
    for expected in [
        "origin\thttps://example.invalid/shop.git (fetch)",
        "http.proxy=proxy:1",
        // Only a broker can serve other contents.
        if is_brokered() {
            "url = \"https://example.invalid/shop.git\""
        } else {
            "cat: .git/config: Permission denied"
        },
        "\nincluded\n",
        "Tester:second",
        ".git/config holds a password",
    ] {
        assert!(output.contains(expected), "{expected}\n{output}");
    }
    assert_eq!(settings(), before);
    assert_eq!(project.sh("git log -1 --format=%s"), "second\n");
    assert_eq!(run(&project, "git status -s"), "", "it is said once");
    let login_shell = project.launch(&json!({})).command(&["bash", "-lc", "git log --oneline"]);
    assert!(said(login_shell).contains(" second\n"));

    // The rest does not depend on the backend.
    if in_guest() {
        return;
    }
    project
        .sh("git remote remove origin; git config --remove-section http.https://example.invalid/
                rm .git/more");
    assert!(run(&project, "cat .git/config").contains("[include]"));
}

#[test]
fn submodules_worktrees_and_other_repositories_each_have_their_own_settings() {
    let project = repository(
        "git clone -q . ../outside/lib
         git -c protocol.file.allow=always submodule -q add \"$PWD/../outside/lib\" deps/lib
         git commit -qm lib; git worktree add -q side; echo side >.git/info/exclude
         git -C deps/lib config remote.origin.url https://bot:hunter2@example.invalid/lib
         git config extensions.worktreeConfig true
         git -C side config --worktree http.extraHeader 'Key: hunter2'
         git -C side config --worktree a.own side",
    );
    let script =
        "grep -rs hunter .git && exit 1
         echo b >>deps/lib/a; git status -s; git -C deps/lib commit -qam inner; git commit -qam outer
         git submodule -q foreach git config remote.origin.url
         cd side; git config a.own; git commit -q --allow-empty -m aside
         git init -q ../new; git -C ../new config a.own new; git -C ../new config a.own";
    // Later versions of git than Debian 12's cannot do without a submodule's own file.
    let launch = project.launch(&json!({}));
    let launch = if is_brokered() { launch } else { launch.env("PATH", "/usr/bin:/bin") };
    let output = said(launch.command(&["sh", "-ec", script]));
    assert!(output.contains("deps/lib\nhttps://example.invalid/lib\nside\nnew\n"), "{output}");
    assert_eq!(project.sh("git status -s -uno; git log -1 --format=%s side --"), "aside\n");
}

#[test]
fn a_password_in_a_reflog_is_overwritten_and_the_entry_stays() {
    let project = repository(
        "GIT_REFLOG_ACTION='pull https://bot:hunter2@example.invalid/r' git commit -q --allow-empty -m b",
    );
    let output = run(&project, "cat .git/logs/refs/heads/main; git commit -q --allow-empty -m c");
    assert!(output.contains("overwrote a password"), "{output}");
    let entry = project.sh("git reflog --format=%gs | sed -n 2p");
    assert_eq!(entry, "pull https://************example.invalid/r: b\n");
}

#[test]
fn an_include_brings_no_closed_file_into_the_copy() {
    let project = repository(
        "printf '[a]\\nb = hunter2\\n' | tee .env >../home/private
         git config include.path ../.env; git config --add include.path '~/private'
         git config http.extraHeader 'Key: other'",
    );
    assert!(
        run(&project, "git config -l; grep -rs hunter $FS_AGENT_GIT_SETTINGS/ || :")
            .contains("Tester")
    );
}

#[test]
fn the_drop_in_launcher_does_the_same_for_a_clone_in_the_workspace() {
    let project = repository(
        "git clone -q . shop; rm -rf .git
         git -C shop remote set-url origin https://bot:hunter2@example.invalid/shop",
    );
    let mut command = Command::new(agent());
    command.arg0("landlock-launcher").current_dir(project.root());
    command.args(["sh", "-ec", "cd shop; git remote -v; cat .git/config; /usr/bin/git status"]);
    command.env("TEMPORALITY_FS_POLICY", "{}").env("TEMPORALITY_FS_ROOT", project.root());
    command.env("HOME", project.beside("home")).env_remove("XDG_STATE_HOME");
    assert!(said(command).contains("https://example.invalid/shop (push)"));
}

#[test]
fn a_narrower_run_gets_the_copy_only_if_it_may_read_the_settings() {
    let project = repository("git remote add origin https://bot:hunter2@example.invalid/shop");
    let nested = format!("{} run", agent().display());
    let output = run(
        &project,
        &format!("{nested} -- git remote; ! {nested} --deny .git -- cat .git/config"),
    );
    assert!(output.starts_with("origin\n") && !output.contains("example"), "{output}");
}

const REMOTE: &str = "git config remote.o.url https://bot:hunter2@example.invalid/shop";

#[test]
fn a_run_cannot_hide_settings_from_the_next_launch() {
    let cases = [
        (".git", "echo .. >.git/commondir"),
        ("shop/.git", "mkdir .git; touch .git/HEAD"),
        (".git/modules/deps/lib", "touch .git/modules/deps/HEAD"),
    ];
    for (folder, hide) in cases.iter().take(if in_guest() { 1 } else { cases.len() }) {
        let project = Project::with(&["a"]);
        project.sh(&format!("git init -q --bare {folder}; GIT_DIR={folder} {REMOTE}"));
        assert!(run(&project, hide).contains("holds a password"), "{hide}");
        let output = run(&project, &format!("cat {folder}/config || :; cat {folder}/HEAD"));
        assert!(output.contains("ref: refs/heads/"), "{output}");
    }
}

#[test]
fn the_repository_above_the_workspace_is_searched() {
    let project = repository(&format!("{REMOTE}; mkdir -p app/.git"));
    let policy = json!({"host": {"read": [project.root().join(".git/**")]}});
    let mut command = Command::new(agent());
    command.arg0("landlock-launcher").current_dir(project.root().join("app"));
    command.args(["sh", "-ec", "cat ../.git/config || :; cat ../.git/HEAD"]);
    command.env("TEMPORALITY_FS_POLICY", policy.to_string());
    command.env("TEMPORALITY_FS_ROOT", project.root().join("app"));
    command.env("HOME", project.beside("home")).env_remove("XDG_STATE_HOME");
    let output = said(command);
    assert!(output.contains("refs/heads/main") && output.contains("holds a password"), "{output}");
}

#[test]
fn what_is_too_large_to_search_is_closed_and_the_launch_goes_on() {
    let login = "echo https://bot:hunter2@example.invalid";
    let cases = [
        (".git/FETCH_HEAD", format!("{login} >$file; truncate -s 300M $file")),
        (".git/config", format!("{login} >>$file; truncate -s 17M $file")),
        (".git/config", "seq -f '[include]path=%g' 1001 >>$file".into()),
        (
            ".git/logs/refs/heads/main",
            format!("{login} >.git/logs/HEAD; seq -f .git/logs/refs/%g 200 | xargs truncate -s 1G"),
        ),
    ];
    for (file, grow) in cases.iter().take(if in_guest() { 1 } else { cases.len() }) {
        let project = repository("");
        run(&project, &format!("file={file}; {grow}"));
        let output = run(&project, &format!("head -c 999 {file} && exit 1; cat .git/HEAD"));
        for expected in ["refs/heads/main\n", "Permission denied", "is too large to search"] {
            assert!(output.contains(expected), "{expected}\n{output}");
        }
    }
}

#[test]
fn settings_that_cannot_be_read_are_closed() {
    let project = repository(&format!("{REMOTE}; chmod 0 .git/config"));
    let launch = Launch::ordinary(&project, Some(&json!({})));
    let script = "chmod 600 .git/config || :; cat .git/config || cat .git/HEAD";
    assert!(said(launch.command(&["sh", "-ec", script])).starts_with("ref: refs/heads/main"));
}

#[test]
fn the_include_of_a_file_with_a_password_cannot_be_removed() {
    let project = repository(
        "git config include.path more; git config -f .git/more http.extraHeader 'Key: hunter2'",
    );
    let output = run(
        &project,
        "true >.git/config && exit 1; sed -i /path/d .git/config && exit 1; git status",
    );
    assert!(output.contains("Permission denied"), "{output}");
    assert_eq!(project.sh("git config include.path"), "more\n");
}

#[test]
fn a_credential_store_in_the_project_is_closed() {
    let project = repository(
        "git config credential.helper 'store --file=.git/logins'
         echo https://bot:hunter2@example.invalid >.git/logins",
    );
    assert!(run(&project, "cat .git/logins || git status").contains("Permission denied"));
}

#[test]
fn for_a_container_the_files_are_closed_and_nothing_is_written() {
    use std::os::fd::AsFd;

    use fs_agent::confinement::{Confinement, Terms};
    use fs_agent::layout::{Layout, Place};

    let project = repository(
        "git config include.path more; git config -f .git/more http.extraHeader 'Key: hunter2'
         echo 'of https://bot:hunter2@example.invalid' >.git/FETCH_HEAD",
    );
    let (layout, root) = (Layout::here(project.root()).unwrap(), std::fs::File::open("/").unwrap());
    let policy = fs_agent::policy::Policy::default();
    let mut terms = Terms::for_container(policy, &layout, root.as_fd()).unwrap();
    fs_agent::git::close_passwords(&mut terms, &layout, root.as_fd());
    let confinement = Confinement::new(terms, layout).unwrap();
    let rights = |path: &str| confinement.rights(&Place::Workspace(path.into()));
    let is_open = |path| rights(path).contains(rights("a"));
    assert_eq!([".git/config", ".git/more", ".git/FETCH_HEAD"].map(is_open), [false; 3]);
    assert!(is_open(".git/HEAD"));
    assert!(!rights(".git/more").contains(rights(".git/config")), "that one can be read");
    assert!(project.sh("cat .git/FETCH_HEAD").contains(SECRET));
}
