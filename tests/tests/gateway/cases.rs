//! What the gateway does, whichever door leads to it. The suite names its own as `Way`.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use fs_agent::gateway::{Act, Check, Failed, Flag, Kind};
use fs_tests::{Errno, Op, Project, Snapshot, areas, denied, in_guest};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

use crate::Way;
use crate::door::{Door, errno, trial, trial_at};

cases!(conformance, crate::door::trial::<crate::Way>);

#[test]
fn nothing_leads_out_of_the_workspace() {
    let project = Project::with(&["file", "up -> ..", "gap -> ../outside/new"]);
    project.sh("echo loot >../outside/file; ln -s \"$PWD/file\" home");
    let at = |name| project.outside().join(name).display().to_string();
    let (file, new) = (at("file"), at("new"));
    let mut trial = trial::<Way>(&project, &json!({}));
    for path in ["../outside/file", "up/outside/file", &file] {
        trial.refuses(Op::read(path), denied("read", &file).because("escape"));
        trial.refuses(Op::unlink(path), denied("unlink", &file).because("escape"));
    }
    trial.refuses(Op::create("gap"), denied("create", &new).because("escape"));
    trial.refuses(Op::rename("file", &new), denied("rename", "file").to(&new).because("escape"));
    trial.refuses(Op::link(&file, "new"), denied("link", &file).to("new").because("escape"));
    trial.refuses(
        Op::rmdir(project.root().to_str().unwrap()),
        denied("rmdir", ".").because("anchor"),
    );
    trial.allows(Op::read("home"));
    trial.allows(Op::read("up/project/file"));
    trial.finish();
}

#[test]
fn a_descriptor_has_only_the_access_that_was_judged() {
    let project = Project::with(&["kept", "file"]);
    project.sh("mkfifo fifo");
    let mut door = Way::new(&project, &json!({"protect": ["kept"]}));
    assert!(door.open(b"kept", &[]).unwrap().write(b"x").is_err());
    let stop = door.open(b"kept", &[Flag::Read, Flag::Truncate]).unwrap_err();
    assert_eq!((errno(&stop), stop.reason.as_deref()), (Errno::ACCESS, Some("policy")));
    assert_eq!(fs::read(project.path("kept")).unwrap(), b"kept");

    let mut file = door.open(b"file", &[Flag::Append]).unwrap();
    file.write_all(b"!").unwrap();
    assert!(file.read(&mut [0]).is_err());
    let both = door.open(b"file", &[Flag::Read, Flag::Write]).unwrap();
    assert_eq!(std::io::read_to_string(both).unwrap(), "file!");
    door.open(b"\xff\n", &[Flag::Write, Flag::Exclusive]).unwrap().write_all(b"new").unwrap();
    assert_eq!(fs::read(project.path(b"\xff\n")).unwrap(), b"new");
    for flags in [&[][..], &[Flag::Write, Flag::Create]] {
        assert_eq!(errno(&door.open(b"fifo", flags).unwrap_err()), Errno::NXIO);
    }
    assert_eq!(errno(&door.open(b"file\0", &[]).unwrap_err()), Errno::INVAL);
    let events = door.events();
    let created = events.iter().find(|event| event.text("operation") == Some("create")).unwrap();
    assert!(created.is("changed") && created.bytes("path").unwrap() == b"\xff\n", "{created:?}");
}

#[test]
fn a_listing_has_only_what_the_run_may_read() {
    let project = Project::with(&["a/z", "a/.env", "a/sub/", "a/secret/x", "a/.env.d -> z"]);
    project.add(&["a/good -> z", "a/bad -> .env", "a/out -> ../..", "a/gap -> none", "b -> a"]);
    let mut trial = trial::<Way>(&project, &json!({"deny": ["**/.env*", "a/secret"]}));
    let wanted =
        [("gap", Kind::Symlink), ("good", Kind::Symlink), ("sub", Kind::Folder), ("z", Kind::File)];
    for path in ["a", "b/"] {
        let entries = trial.subject.door.list(path).unwrap();
        let found: Vec<_> = entries.iter().map(|it| (it.name.0.to_string(), it.kind)).collect();
        trial.same(found, wanted.map(|(name, kind)| (name.to_owned(), kind)));
    }
    for (path, wanted) in [("b/secret", Errno::ACCESS), ("a/z", Errno::NOTDIR)] {
        let found = errno(&trial.subject.door.list(path).unwrap_err());
        trial.same(found, wanted);
    }
    trial.expect(denied("list", "a/secret"));
    trial.finish();
}

/// A batch is judged folder by folder, and a single check by the resolver that the broker uses.
#[test]
fn a_batch_agrees_with_its_checks_one_by_one_and_changes_nothing() {
    use Act::{Chmod, Create, Exchange, Link, Mkdir, Mknod, Read, Rename, Rmdir, Symlink};
    let project = areas::project();
    project.add(&[
        "open/bad -> ../secret/file",
        "open/dir -> ../kept",
        "open/out -> ../../outside",
    ]);
    project.add(&[
        "secret/dir -> ../open",
        "open/empty/.env",
        "open/empty/file",
        "../outside/file",
    ]);
    let folders = ["", "open/", "kept/", "docs/", "secret/", "unlisted/", "open/dir/", "open/out/"];
    let more = ["secret/dir/", "open//empty/", "open/empty/../", "open/file/", "none/"];
    let names = ["file", "tool", "empty", "link", "bad", "dir", ".env", "new", "open", "..", ""];
    let paths = folders.iter().chain(&more).flat_map(|it| names.map(|name| format!("{it}{name}")));
    let paths: Vec<_> = paths.collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let others = [Mknod, Mkdir, Rmdir, Symlink, Chmod, Act::Unlink, Act::Truncate];
    let mut checks = Vec::new();
    for path in &paths {
        checks.extend([Read, Act::Write, Create].map(|act| Check::new(act, path)));
        checks.push(Check::new(rng.choice(others).unwrap(), path));
        let moving = Check::new(rng.choice([Link, Rename, Exchange]).unwrap(), path);
        checks.push(moving.to(rng.choice(&paths).unwrap()));
    }
    rng.shuffle(&mut checks);
    let mut door = Way::new(&project, &areas::policy());
    let before = Snapshot::of(project.root());
    let alone = checks.iter().map(|check| door.check(vec![check.clone()]).pop().map(|it| it.stop));
    let alone: Vec<_> = alone.collect();
    assert!(alone.iter().filter(|stop| stop.is_none()).count() > 50);

    // Enough for several threads.
    let size = checks.len() * 7;
    let failed = door.check(checks.iter().cycle().take(size).cloned().collect());
    let wanted = alone.into_iter().cycle().take(size).enumerate();
    let wanted: Vec<_> =
        wanted.filter_map(|(index, it)| Some(Failed { index, stop: it? })).collect();
    let difference = failed.iter().zip(&wanted).find(|(a, b)| a != b);
    assert_eq!((difference, failed.len()), (None, wanted.len()));
    assert_eq!(before.differences(&Snapshot::of(project.root())), Vec::<String>::new());
    let refused = failed.iter().filter(|it| it.stop.reason.is_some()).count() as u64;
    assert_eq!(door.events().iter().map(fs_tests::Event::count).sum::<u64>(), refused / 7 * 8);
}

#[test]
fn links_that_are_swapped_during_opens_never_yield_a_denied_file() {
    let project = Project::with(&["secret/file", "file", "folder/file"]);
    project.add(&["file.link -> secret/file", "folder.link -> secret"]);
    let mut door = Way::new(&project, &json!({"deny": ["secret"]}));
    let over = AtomicBool::new(false);
    let swap = || {
        for name in ["file", "folder"].iter().cycle().take_while(|_| !over.load(Ordering::Relaxed))
        {
            let (a, b) = (project.path(name), project.path(format!("{name}.link")));
            renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).unwrap();
        }
    };
    let race = || {
        let (mut opened, mut refused, mut rounds) = (0, 0, 0..1_000_000);
        let flags = [&[Flag::Read][..], &[Flag::Read, Flag::Write, Flag::Create]];
        while opened.min(refused) < if in_guest() { 100 } else { 5000 } {
            assert!(rounds.next().is_some(), "{opened} were opened and {refused} refused");
            for (path, flags) in
                ["file", "folder/file"].into_iter().flat_map(|it| flags.map(|flags| (it, flags)))
            {
                match door.open(path.as_bytes(), flags).map(std::io::read_to_string) {
                    Ok(text) => {
                        assert_eq!(text.unwrap(), path);
                        opened += 1;
                    }
                    Err(stop) => refused += usize::from(stop.reason.is_some()),
                }
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(swap);
        let raced = std::panic::catch_unwind(std::panic::AssertUnwindSafe(race));
        over.store(true, Ordering::Relaxed);
        raced.unwrap();
    });
    let events = door.events();
    let mut refusals = events.iter().filter(|event| event.is("denied"));
    assert!(refusals.all(|event| event.text("path") == Some("secret/file")));
}

fn with_worktrees() -> (Project, serde_json::Value) {
    let project = Project::with(&["file", ".git/config", ".git/refs/heads/agent/", "secrets/key"]);
    for task in ["a", "b"] {
        let names = ["file", "ci/job", "secrets/key", "key -> secrets/key", "top -> ../../file"];
        project.add(&names.map(|name| format!(".worktrees/{task}/{name}")));
    }
    (project, json!({"deny": ["secrets/**"], "protect": ["ci/**"]}))
}

fn names(door: &mut Way, path: &str) -> String {
    let names: Vec<_> = door.list(path).unwrap().iter().map(|it| it.name.0.to_string()).collect();
    names.join(" ")
}

#[test]
fn the_policy_holds_at_the_root_of_each_worktree() {
    let (project, policy) = with_worktrees();
    let mut trial = trial::<Way>(&project, &policy);
    for path in [".worktrees/a/secrets/key", ".worktrees/a/key"] {
        trial.refuses(Op::read(path), denied("read", ".worktrees/a/secrets/key"));
    }
    trial.refuses(Op::write(".worktrees/b/ci/job"), denied("write", ".worktrees/b/ci/job"));
    trial.allows(Op::read(".worktrees/b/ci/job"));
    trial.allows(Op::read(".worktrees/a/top"));
    let found = names(&mut trial.subject.door, ".worktrees/a");
    trial.same(found, "ci file top");
    trial.finish();
}

#[test]
fn a_task_is_kept_to_its_worktree() {
    let (project, policy) = with_worktrees();
    let mut trial = trial_at(Way::for_task(&project, &policy, Some("a")), &project);
    trial.allows(Op::read(".worktrees/a/file"));
    trial.changes(Op::create(".worktrees/a/new"));
    trial.changes(Op::create(".git/refs/heads/agent/a"));
    for path in ["file", ".worktrees/b/file", ".worktrees/a/secrets/key"] {
        trial.refuses(Op::read(path), denied("read", path));
    }
    trial.refuses(Op::read(".worktrees/a/top"), denied("read", "file"));
    for path in [".git/refs/heads/agent/b", ".git/hooks", ".worktrees/b/new"] {
        trial.refuses(Op::create(path), denied("create", path));
    }
    trial.refuses(Op::unlink(".git/config"), denied("unlink", ".git/config"));
    let found = names(&mut trial.subject.door, ".worktrees/a");
    trial.same(found, "ci file new");
    trial.finish();
}

/// A folder `maze` of links that each take some 60,000 steps, and a batch through them that would
/// take hours, with a quick check at either end.
pub fn maze() -> (Project, Vec<Check>) {
    let project = Project::with(&["d/", "39/file"]);
    let detour = "d/../".repeat(800);
    let chain = (0..39).map(|link| format!("{link} -> {detour}{}", link + 1));
    let doors = (0..2000).map(|link| format!("maze/{link} -> ../0"));
    project.add(&chain.chain(doors).collect::<Vec<_>>());
    let slow = (0..90_000).map(|check| format!("maze/{}/file", check / 3 % 2000));
    let paths = ["39/file".into()].into_iter().chain(slow).chain(["39/none".into()]);
    (project, paths.map(|path| Check::new(Act::Read, path)).collect())
}
