//! The repositories here are made by git itself.

mod closing;
pub(super) mod faults;

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use rustix::process::{Gid, Uid};

use super::*;
use crate::confinement::Terms;
use crate::policy::Policy;

const DENY: &str = r#"{"deny": ["**/*.key", "secrets/**"]}"#;
const FILES: &str =
    "mkdir -p src/deep secrets; for f in src/a src/deep/b.key secrets/c; do echo $f >$f; done";
const BOTH: [&str; 2] = ["secrets/c", "src/deep/b.key"];
const NONE: [&str; 0] = [];

fn sh(folder: &Path, script: &str) {
    printed(folder, script);
}

fn printed(folder: &Path, script: &str) -> String {
    let prelude = "commit() { git add -A; git commit -qm .; }";
    let output = Command::new("sh")
        .args(["-ec", &format!("{prelude}; {script}")])
        .current_dir(folder)
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_ALLOW_PROTOCOL", "file"), ("EMAIL", "a@b")])
        .envs([("GIT_AUTHOR_NAME", "test"), ("GIT_COMMITTER_NAME", "test")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", escaped(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

fn made(script: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    sh(folder.path(), script);
    folder
}

fn committed(then: &str) -> TempDir {
    made(&format!("git init -q; {FILES}; commit; {then}"))
}

fn confine_under(root: &File, layout: Layout, policy: &str) -> Confinement {
    let policy = Policy::from_json(policy, "policy").unwrap();
    Confinement::new(Terms::for_container(policy, &layout, root.as_fd()).unwrap(), layout).unwrap()
}

fn confine(workspace: &Path, policy: &str) -> Confinement {
    confine_under(&File::open("/").unwrap(), Layout::here(workspace).unwrap(), policy)
}

#[track_caller]
fn found(reader: Reader, confinement: &Confinement) -> Vec<BString> {
    match reader.check(confinement) {
        Ok(()) => Vec::new(),
        Err(HistoryError::Exposed(exposure)) => exposure.paths,
        Err(error) => panic!("{error:?}"),
    }
}

#[track_caller]
fn exposed(workspace: impl AsRef<Path>, policy: &str) -> Vec<BString> {
    found(Reader::default(), &confine(workspace.as_ref(), policy))
}

#[track_caller]
fn fault(workspace: &TempDir) -> String {
    match Reader::default().check(&confine(workspace.path(), DENY)) {
        Err(HistoryError::Unreadable { source, .. }) => source.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_error_lists_the_files_and_the_ways_out() {
    let folder = committed(
        "for n in $(seq 300); do echo . >\"secrets/$(printf 'a\\033 ')$n\"; done; commit",
    );
    let confinement = confine(folder.path(), DENY);
    let admit = |accept| Reader::default().admit(&confinement, accept, &Context::default());
    let text = admit(false).unwrap_err().to_string();
    for part in
        ["\n  \"secrets/a\\u{1b} 1\"\n", "and over 180 more", "deny .git", "--allow-git-history"]
    {
        assert!(text.contains(part), "{text}");
    }
    let event = admit(true).unwrap().unwrap();
    assert_eq!(event.kind(), kind::GIT_HISTORY_ACCEPTED);
    assert_eq!(
        (&event.data()["paths"][0], &event.data()["more"]),
        (&r"secrets/a\u{1b} 1".into(), &true.into())
    );
}

#[test]
fn only_an_unreadable_file_beside_a_readable_store_counts() {
    let folder = committed(
        "touch secrets/.keep; ln -s a src/link.key; commit; echo . >new.key; git add -N .",
    );
    for (policy, expected) in [
        (DENY, &BOTH[..]),
        (r#"{"deny": ["secrets"]}"#, &BOTH[..1]),
        (r#"{"read": ["src/**", ".git/**"]}"#, &BOTH[..1]),
        (r#"{"deny": ["secrets", ".git/objects/pack"]}"#, &BOTH[..1]),
        (r#"{"deny": ["secrets", ".git/index", ".git/HEAD"]}"#, &BOTH[..1]),
        (r#"{"deny": ["secrets", ".git"]}"#, &[]),
        (r#"{"deny": ["secrets", ".git/objects"]}"#, &[]),
        (r#"{"read": ["src/**", "**/*.md"]}"#, &[]),
        (r#"{"protect": ["secrets"]}"#, &[]),
        (r#"{"deny": ["other"]}"#, &[]),
    ] {
        assert_eq!(exposed(&folder, policy), expected, "{policy}");
    }
}

#[test]
fn the_index_and_head_each_count_alone() {
    assert_eq!(exposed(made(FILES), DENY), NONE);
    assert_eq!(exposed(made(&format!("git init -q; {FILES}")), DENY), NONE);
    assert_eq!(exposed(made(&format!("git init -q; {FILES}; git add .")), DENY), BOTH);
    assert_eq!(exposed(committed("git rm -qr --cached ."), DENY), BOTH);
    assert_eq!(
        exposed(committed("git rm -qr secrets; git commit -q --amend -m ."), DENY),
        BOTH[1..]
    );
}

#[test]
fn every_way_to_store_head_is_read() {
    // Many branches fill several blocks of a reftable, and similar trees make chains of deltas.
    let history = "for n in $(seq 100); do echo $n >secrets/filler-of-some-length-$n; done; commit;
        git branch zzz; for n in $(seq 9); do git rm -q secrets/filler-of-some-length-$n; commit; done;
        git checkout -q zzz
        seq 900 | sed 's|.*|create refs/heads/branch-& HEAD|' | git update-ref --stdin";
    let flags = [
        "",
        "--object-format=sha256",
        "--ref-format=reftable",
        "--ref-format=reftable --object-format=sha256",
    ];
    for flags in flags {
        let folder = made(&format!("git init -q {flags}; {FILES}; {history}; rm .git/index"));
        for step in [
            "",
            "git pack-refs --all",
            "git repack -qadf",
            "git checkout -qf -B zzz master; rm .git/index",
            "git -c repack.useDeltaBaseOffset=false repack -qadf",
            "git checkout -qf --detach; rm .git/index",
        ] {
            sh(
                folder.path(),
                &format!("{step}\ngit ls-tree -r --name-only HEAD | grep -v src/a >.git/expected"),
            );
            let expected = fs::read_to_string(folder.path().join(".git/expected")).unwrap();
            assert_eq!(
                exposed(&folder, DENY),
                expected.lines().collect::<Vec<_>>(),
                "{flags} {step}"
            );
        }
        sh(folder.path(), "git symbolic-ref HEAD refs/heads/zzz; git update-ref -d refs/heads/zzz");
        assert_eq!(exposed(&folder, DENY), NONE, "{flags}");
    }
}

#[test]
fn every_form_of_the_index_is_read() {
    let split = "git -c splitIndex.maxPercentChange=100";
    let resplit = format!(
        "echo . >gone.key; : >secrets/c; git add .; git update-index --split-index; rm gone.key;
         echo . >secrets/c; mv src/deep/b.key b; {split} add -A; mv b src/deep/b.key; {split} add -A"
    );
    for flags in ["", "--object-format=sha256"] {
        for step in [
            "git update-index --skip-worktree src/a",
            "git update-index --index-version 4",
            "git write-tree; git -c index.threads=2 -c index.skipHash=true update-index --untracked-cache",
            &resplit,
            "git commit -qm .; git sparse-checkout set --sparse-index none; git symbolic-ref HEAD refs/heads/new",
        ] {
            let folder = made(&format!("git init -q {flags}; {FILES}; git add .; {step}"));
            assert_eq!(exposed(&folder, DENY), BOTH, "{step}");
            let tracked = tracked_paths(&Layout::here(folder.path()).unwrap()).unwrap();
            assert_eq!(tracked, ["secrets/c", "src/a", "src/deep/b.key"], "{step}");
        }
    }
}

#[test]
fn a_store_outside_the_workspace_counts_if_the_run_can_read_it() {
    let folder = made(&format!(
        "git init -q main; cd main; {FILES}; commit; git worktree add -q ../linked; git clone -qs . ../shared;
         git rm -qr secrets; commit; rm ../shared/.git/index"
    ));
    let top = folder.path().canonicalize().unwrap();
    let closed = format!(
        r#"{{"deny": ["**/*.key", ".git"], "host": {{"deny": ["{}/main/.git"]}}}}"#,
        top.display()
    );
    for (workspace, expected) in
        [("linked", &BOTH[..]), ("shared", &BOTH), ("main/src", &["deep/b.key"])]
    {
        assert_eq!(exposed(top.join(workspace), DENY), expected, "{workspace}");
        assert_eq!(exposed(top.join(workspace), &closed), NONE, "{workspace}");
    }
    assert_eq!(exposed(top.join("shared"), r#"{"deny": ["secrets", ".git"]}"#), BOTH[..1]);
    assert_eq!(
        tracked_paths(&Layout::here(&top.join("main/src")).unwrap()).unwrap(),
        ["a", "deep/b.key"]
    );
    sh(&top, "git init -q main/src");
    assert_eq!(
        exposed(top.join("main/src"), DENY),
        ["deep/b.key"],
        "an inner repository hides nothing"
    );
}

#[test]
fn submodules_are_read_wherever_their_objects_are() {
    let folder = made(&format!(
        "git init -q leaf; (cd leaf; {FILES}; commit)
         git init -q middle; (cd middle; git submodule -q add ../leaf; commit)
         git init -q top; cd top; git submodule -q add --name other ../middle lib/m; git submodule -q update --init --recursive
         git clone -q ../leaf own; commit"
    ));
    let top = folder.path().join("top");
    let both = ["lib/m/leaf/src/deep/b.key", "own/src/deep/b.key"];
    assert_eq!(exposed(&top, DENY), both);
    assert_eq!(exposed(&top, r#"{"deny": ["**/*.key", ".git"]}"#), both[1..]);
    assert_eq!(exposed(&top, r#"{"deny": ["**/*.key", "**/.git"]}"#), NONE);
    sh(&top, "git submodule -q deinit -f lib/m");
    assert_eq!(exposed(&top, DENY), both);
}

#[test]
fn pointers_and_links_stay_inside_the_root() {
    let outside = committed("");
    let git = outside.path().join(".git");
    let git = git.display();
    for pointer in [
        format!("ln -s {git} .git"),
        format!("echo 'gitdir: ../../../../../..{git}' >.git"),
        format!("git init -q; ln -s {git}/index .git/index"),
        format!("git init -q; cp {git}/HEAD .git; echo {git} >.git/commondir"),
    ] {
        let container = made(&format!("mkdir workspace; cd workspace; {pointer}"));
        assert_eq!(exposed(container.path().join("workspace"), DENY), BOTH, "{pointer}");
        let root = File::open(container.path()).unwrap();
        let layout =
            Layout::new("/workspace".into(), b"1 0 8:1 / / rw - ext4 /dev/a rw\n").unwrap();
        let confinement = confine_under(&root, layout, DENY);
        let reader = Reader { root: Some(root.as_fd()), ..Reader::default() };
        assert_eq!(found(reader, &confinement), NONE, "{pointer}");
        sh(container.path(), &format!("mkdir -p .{git}; cp -r {git}/. .{git}"));
        assert_eq!(found(reader, &confinement), BOTH, "{pointer}");
    }
}

#[test]
fn a_user_learns_nothing_from_a_repository_that_is_closed_to_them() {
    let folder = made(&format!(
        "chmod 755 .; git init -q closed; (cd closed; {FILES}; commit); chmod -R a+rX .; chmod 700 closed
         mkdir -m 755 theirs; ln -s ../closed/.git theirs"
    ));
    let user =
        Credentials { uid: Uid::from_raw(4242), gid: Gid::from_raw(4242), groups: Vec::new() };
    let reader = Reader { user: Some(&user), ..Reader::default() };
    let confinement = confine(&folder.path().join("theirs"), DENY);
    if !rustix::process::geteuid().is_root() {
        return assert!(matches!(reader.check(&confinement), Err(HistoryError::Identity(4242, _))));
    }
    // The run's user may be another, so what cannot be checked stops the registration.
    assert!(reader.check(&confinement).is_err_and(|error| error.is_refusal()));
    assert_eq!(found(Reader::default(), &confinement), BOTH, "this thread kept its rights");
    sh(folder.path(), "chmod 755 closed");
    assert_eq!(found(reader, &confinement), BOTH);
}

#[test]
fn a_damaged_repository_stops_the_launch_unless_it_is_denied_or_accepted() {
    let tree = "t=$(git rev-parse HEAD:src | sed 's|..|.git/objects/&/|'); rm -f $t";
    let other = "$(git rev-parse HEAD:secrets | sed 's|..|.git/objects/&/|')";
    for (damage, cause) in [
        ("rm .git/index; mkfifo .git/index", "other than a file"),
        ("ln -sf /dev/zero .git/config", "other than a file"),
        ("truncate -s 1T .git/HEAD", "larger than 128 MiB"),
        ("truncate -s -1 .git/index", "index is damaged"),
        (r"printf 'DIRC\0\0\0\2\377\377\377\377' >.git/index", "10 million entries"),
        ("echo 'ref: HEAD' >.git/HEAD", "loop"),
        (tree, "is missing"),
        (&format!("{tree}; mkfifo $t"), "Illegal seek"),
        (&format!("{tree}; cp {other} $t"), "not what its id says"),
    ] {
        let folder = committed(damage);
        assert!(fault(&folder).contains(cause), "{damage}: {}", fault(&folder));
        assert_eq!(exposed(&folder, r#"{"deny": ["**/*.key", ".git"]}"#), NONE);
        assert_eq!(exposed(&folder, "{}"), NONE);
        let event =
            Reader::default().admit(&confine(folder.path(), DENY), true, &Context::default());
        assert!(event.unwrap().unwrap().text("unchecked").unwrap().contains(cause));
    }
}

#[test]
fn trees_that_stand_for_billions_of_paths_are_refused() {
    let folder = committed(
        "t=$(git rev-parse HEAD:src); long=$(printf %0200d 0); for level in $(seq 40); do
         t=$(printf \"040000 tree $t\\t$long%s\\n\" 1 2 | git mktree); done
         git update-ref HEAD $(git commit-tree -m . $t)",
    );
    assert!(fault(&folder).contains("more than 2 GiB"));
}

#[test]
fn no_damaged_byte_causes_a_panic() {
    let folder = made(&format!(
        "git init -q --ref-format=reftable; {FILES}; for n in $(seq 9); do echo . >file-$n; commit; done
         git gc -q; git update-index --index-version 4 --split-index; git rm -q file-1; chmod -R u+w .git"
    ));
    let (confinement, git) = (confine(folder.path(), DENY), folder.path().join(".git"));
    let folders = ["", "reftable", "objects/pack"].map(|name| git.join(name).read_dir().unwrap());
    let mut faults = 0;
    for path in folders.into_iter().flatten().map(|entry| entry.unwrap().path()) {
        let Ok(bytes) = fs::read(&path) else { continue };
        let file = File::options().write(true).open(&path).unwrap();
        for (at, &byte) in (0..).zip(&bytes) {
            std::os::unix::fs::FileExt::write_at(&file, &[!byte], at).unwrap();
            let result = Reader::default().check(&confinement);
            faults += usize::from(matches!(result, Err(HistoryError::Unreadable { .. })));
            std::os::unix::fs::FileExt::write_at(&file, &[byte], at).unwrap();
        }
    }
    assert!(faults > 100, "{faults}");
    assert_eq!(found(Reader::default(), &confinement), BOTH);
}

#[test]
fn the_cache_answers_only_for_what_is_unchanged() {
    let store = tempfile::tempdir().unwrap();
    for cache in [Cache::in_memory(), Cache::in_folder(store.path().join("history"))] {
        let folder = made("git init -q; for n in $(seq 600) a.kez; do echo . >$n; done; commit");
        let reader = Reader { cache: Some(&cache), ..Reader::default() };
        let check = |policy| found(reader, &confine(folder.path(), policy));
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(check(DENY), NONE);
        assert_eq!(check(r#"{"deny": ["7"]}"#), ["7"]);
        sh(folder.path(), "mv .git/objects/?? .git/info");
        assert_eq!(check(DENY), NONE, "no object is read again");
        // The same inode, size, modification time and checksum, with another name inside.
        sh(
            folder.path(),
            "cp -p .git/index old; sed s/a.kez/a.key/ old >.git/index; touch -r old .git/index",
        );
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(check(DENY), ["a.key"]);
        sh(
            folder.path(),
            "mv .git/info/?? .git/objects; git read-tree HEAD; echo . >b.key; commit; rm .git/index",
        );
        assert_eq!(check(DENY), ["b.key"]);
    }
}
