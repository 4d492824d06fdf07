//! Git hands a run no denied file: its copies are closed, or the launch stops.

use std::os::unix::process::CommandExt;
use std::process::Command;

use bstr::ByteSlice;
use fs_tests::{Project, agent};
use serde_json::{Value, json};

const SHOW: [&str; 3] = ["git", "show", "HEAD:secrets/key"];

fn repository(then: &str) -> Project {
    let project = Project::with(&["src/a.c", "secrets/"]);
    project.sh(&format!(
        "echo hidden >secrets/key; {then}; git init -q; git add .
         git -c user.name=test -c user.email=test@localhost commit -qm one"
    ));
    project
}

/// The status, stdout and stderr.
fn outcome(mut command: Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| bytes.to_str_lossy().into_owned();
    (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
}

#[test]
fn the_launch_stops_and_each_way_out_works() {
    let (project, policy) = (repository("true"), json!({"deny": ["secrets/**"]}));
    let (status, stdout, stderr) = outcome(project.launch(&policy).command(&SHOW));
    assert_eq!((status, &*stdout), (125, ""));
    assert!(
        stderr.contains("\n  secrets/key\n") && stderr.contains("--allow-git-history"),
        "{stderr}"
    );

    let closed = json!({"deny": ["secrets/**", ".git"]});
    let (status, stdout, _) = outcome(project.launch(&closed).command(&SHOW));
    assert_eq!((status, &*stdout), (128, ""), "git runs, and finds no repository");

    let (status, stdout, _) =
        outcome(project.launch(&json!({"protect": ["secrets"]})).command(&SHOW));
    assert_eq!((status, &*stdout), (0, "hidden\n"));

    let launch = project.launch(&policy).flags(&["--allow-git-history"]);
    let file = launch.events_file();
    let (status, stdout, _) = outcome(launch.command(&SHOW));
    assert_eq!((status, &*stdout), (0, "hidden\n"));
    let text = std::fs::read_to_string(file).unwrap();
    let events = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let accepted = events.filter(|event| event["type"] == "filesystem.git_history_accepted");
    let paths: Vec<Value> = accepted.map(|event| event["data"]["paths"].clone()).collect();
    assert_eq!(paths, [json!(["secrets/key"])]);
}

fn drop_in(project: &Project, accept: &str, words: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(agent());
    command.arg0("landlock-launcher").args(words).current_dir(project.root());
    command.env("TEMPORALITY_FS_POLICY", r#"{"deny": ["secrets/**"]}"#);
    command.env("TEMPORALITY_FS_ROOT", project.root()).env("FS_AGENT_ALLOW_GIT_HISTORY", accept);
    outcome(command)
}

#[test]
fn the_drop_in_launcher_closes_a_tracked_file_and_goes_on() {
    // Git reads a file again if it is as new as the index.
    let project = repository("touch -d yesterday secrets/key");
    project.sh("git config user.name test; git config user.email test@localhost");
    let (_, stdout, stderr) = drop_in(&project, "0", &SHOW);
    assert!(!stdout.contains("hidden"), "{stdout}");
    assert!(stderr.contains("closed git's copies of secrets/key"), "{stderr}");
    // The new file changes the tree that names the closed blob.
    let script = "rm src/a.c; echo b >b; git add b; git commit -qam two; git log --format=%s";
    let (status, stdout, stderr) = drop_in(&project, "0", &["sh", "-ec", script]);
    assert_eq!((status, &*stdout), (0, "two\none\n"), "{stderr}");
    project.sh("git fsck --strict");
    assert_eq!(drop_in(&project, "1", &SHOW), (0, "hidden\n".into(), String::new()));
}

#[test]
fn the_drop_in_launcher_closes_all_objects_of_a_damaged_repository() {
    let project = repository("true");
    project.sh("truncate -s -1 .git/index");
    let script = "cat .git/objects/*/* | wc -c; rm .git/index";
    let (status, stdout, stderr) = drop_in(&project, "0", &["sh", "-c", script]);
    assert_eq!((status, stdout.trim()), (0, "0"), "{stderr}");
    assert!(stderr.contains("all of git's objects") && stderr.contains("damaged"), "{stderr}");
    assert_eq!(drop_in(&project, "0", &["git", "log", "--format=%s"]).1, "one\n");
}

#[test]
fn an_older_copy_is_closed_and_git_still_works() {
    let (project, policy) = (repository("true"), json!({"deny": ["secrets/**"]}));
    project.sh("git config user.name test; git config user.email test@localhost
         git rm -qr secrets; echo secrets >.gitignore; git add .; git commit -qm two; git gc -q
         git clone -q --bare --no-local . remote.git; echo remote.git >.git/info/exclude");
    let run = |script: &str| outcome(project.launch(&policy).command(&["sh", "-ec", script]));
    let (_, stdout, stderr) = run("git log -p; git cat-file --batch-all-objects --batch");
    assert!(!stdout.contains("hidden") && stderr.contains("closed git's copies"), "{stderr}");

    let (_, stdout, stderr) = run("cd .git/objects/pack; p=$(echo pack-closed-*.pack); k=${p%pack}keep
         for step in \"cat $p\" \"ln $p x\" \"mv $p x\" \"rm -f $p\" \"rm -f $k\" \"cp /dev/null $k\"; do
             $step 2>&1 | grep -c 'Permission denied'
         done");
    assert_eq!(stdout, "1\n".repeat(6), "{stderr}");

    let (status, _, stderr) = run("git checkout -qb side; echo b >b; git add b; git commit -qm side
         git checkout -q -; echo more >>src/a.c; git commit -qam three; git merge -q --no-edit side
         git log -p -- src; git blame src/a.c; git push -q remote.git HEAD; git fetch -q remote.git");
    assert_eq!((status, &*stderr), (0, ""));
    // Blame compares the new file with the one that the same commit removed.
    let (status, stdout, stderr) = run("git blame .gitignore; git log -p --stat");
    assert!(status == 0 && stdout.contains("+(fs-agent: this run may not read"), "{stderr}");
    project.sh("git fsck --strict; git gc -q; git show HEAD~3:secrets/key | grep -q hidden");
}

#[test]
fn a_run_inside_a_run_starts_where_copies_are_closed() {
    let (project, inner) = (repository("true"), agent().display().to_string());
    let policy = json!({"deny": ["secrets/**"], "host": {"read": [inner]}});
    project.sh("git rm -qr secrets; git -c user.name=T -c user.email=t@localhost commit -qm two
         git remote add origin https://bot:password@example.invalid/shop.git");
    let script = "git log --format=%s; git cat-file -p HEAD~:secrets/key";
    let words = [&*inner, "run", "--deny", "secrets", "--", "sh", "-c", script];
    let (_, stdout, stderr) = outcome(project.launch(&policy).command(&words));
    assert_eq!(stdout, "two\none\n", "{stderr}");
}

#[test]
fn a_store_that_the_run_may_only_read_is_changed_only_for_its_own_worktree() {
    let project = Project::with(&["a"]);
    // The folder beside the project is a temporary one, which the run could write.
    let other = project.beside("home").join("other");
    let path = other.display();
    project.sh(&format!(
        "commit() {{ git add -A; git -c user.name=T -c user.email=t@localhost commit -qm .; }}
         git init -q '{path}'; (cd '{path}'; echo hidden >.env; commit; rm .env; commit)
         git init -q; echo '{path}/.git/objects' >.git/objects/info/alternates"
    ));
    let policy = json!({"deny": [".env"], "host": {"read": [format!("{path}/**")]}});
    let before = fs_tests::Snapshot::of(&other);
    let (status, _, stderr) = outcome(project.launch(&policy).command(&["true"]));
    assert!(status == 125 && stderr.contains("outside the workspace"), "{stderr}");
    assert_eq!(fs_tests::Snapshot::of(&other), before);

    project.sh(&format!("rm -rf .git a; git -C '{path}' worktree add -q -b linked \"$PWD\""));
    let script = "git log --format=%s; git cat-file -p HEAD~:.env";
    let (_, stdout, stderr) = outcome(project.launch(&policy).command(&["sh", "-c", script]));
    assert_eq!(stdout, ".\n.\n", "{stderr}");
}

#[test]
fn a_run_that_may_write_the_home_folder_cannot_touch_the_cache() {
    let project = repository("for n in $(seq 600); do echo . >src/$n; done");
    let policy = json!({"deny": ["**/.env"], "host": {"write": ["~/**"]}});
    let script = "cd ~; touch beside && cd .local/state/fs-agent/history || exit 2
                  ! touch new && ! mv ~/.local ~/moved";
    let (status, _, stderr) = outcome(project.launch(&policy).command(&["sh", "-c", script]));
    assert_eq!(status, 0, "{stderr}");
    let cache = project.beside("home").join(".local/state/fs-agent/history");
    assert!(cache.read_dir().unwrap().count() > 0 && !cache.join("new").exists());
}
