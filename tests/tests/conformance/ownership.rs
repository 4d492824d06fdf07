//! The rules that go by the file and not its path: hard links, private files and git's objects.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fs_tests::{Op, Project, Refusal, call, denied, sh};
use libc::{AT_FDCWD, O_CREAT, O_PATH, O_RDONLY, O_TMPFILE, O_TRUNC, O_WRONLY};
use serde_json::json;

/// Builds an operation on the given path.
type Maker = fn(String) -> Op;

/// Each way to change a file under all of its names.
const IN_PLACE: [(&str, Maker); 7] = [
    ("write", Op::write),
    ("write", |path| Op::open(path, O_RDONLY | O_TRUNC)),
    ("truncate", Op::truncate),
    ("chmod", Op::chmod),
    ("chown", Op::chown),
    ("utimes", Op::utimes),
    ("xattr", Op::remove_xattr),
];

fn shared(word: &str, path: &str) -> Refusal {
    denied(word, path).because("hard_link")
}

#[test]
fn a_file_with_names_that_the_run_did_not_make_is_replaced_but_never_changed() {
    let project = Project::with(&["patch", "plain"]);
    let store = project.outside().display().to_string();
    project.sh(&format!(
        "for f in a b c; do echo good >{store}/$f; ln {store}/$f $f; done; chmod 644 a"
    ));
    let mut trial = project.trial(&json!({}));
    for (word, op) in IN_PLACE {
        trial.refuses(op("a".into()), shared(word, "a"));
    }
    let outside = format!("{store}/a");
    trial.refuses(Op::write(&outside), shared("write", &outside));
    trial.allows(Op::read("a"));
    trial.allows(Op::Chmod("a".into(), 0o644));
    trial.changes(Op::truncate("plain"));

    // Neither one more name nor one fewer makes it the run's.
    trial.changes(Op::link("a", "twin"));
    trial.refuses(Op::write("twin"), shared("write", "twin"));
    let (removed, replaced) = (trial.subject.hold("b", O_PATH), trial.subject.hold("c", O_RDONLY));
    trial.changes(Op::unlink("b"));
    trial.changes(Op::rename("patch", "c"));
    trial.refuses(Op::write(&removed), shared("write", "b"));
    trial.refuses(Op::chmod(&replaced), shared("chmod", "c"));
    trial.changes(call!(SYS_linkat, AT_FDCWD, &removed, AT_FDCWD, "back", libc::AT_SYMLINK_FOLLOW));
    trial.refuses(Op::write("back"), shared("write", "back"));
    trial.changes(Op::truncate("c"));
    trial.finish();
    assert_eq!(project.sh(&format!("cat {store}/*")), "good\ngood\ngood\n");
}

#[test]
fn a_run_may_change_a_file_whose_other_names_it_made() {
    let project = Project::with(&["old"]);
    let mut trial = project.trial(&json!({}));
    trial.changes(Op::create("new"));
    for name in ["old", "new"] {
        let twin = format!("{name}-twin");
        trial.changes(Op::link(name, &twin));
        trial.changes(Op::truncate(&twin));
        trial.changes(Op::chmod(name));
    }
    trial.finish();

    let mut next = project.trial(&json!({}));
    next.refuses(Op::write("old"), shared("write", "old"));
    next.changes(Op::unlink("old-twin"));
    next.changes(Op::utimes("old"));
    next.finish();
}

/// Fills the project's outside folder as other programs would, and returns the way to a path in it.
fn with_private_files(project: &Project) -> impl Fn(&str) -> String + use<> {
    let outside = project.outside();
    sh(
        &outside,
        "mkdir -p session/inner listed; for f in ticket grouped public session/inner/key; do echo x >$f; done
         chmod 644 public session/inner/key; chmod 755 session/inner
         chmod 600 ticket; chmod 640 grouped; chmod 700 session; chmod 744 listed",
    );
    move |name| outside.join(name).display().to_string()
}

fn private(word: &str, path: &str) -> Refusal {
    denied(word, path).because("private")
}

#[test]
fn other_programs_private_files_in_a_temporary_folder_are_closed() {
    let project = Project::with(&[]);
    let at = with_private_files(&project);
    let mut trial = project.trial(&json!({}));
    let others: [(&str, Maker); 3] =
        [("read", Op::read), ("watch", Op::watch), ("unlink", Op::unlink)];
    let (public, new) = (at("public"), at("new"));
    for path in ["ticket", "grouped", "session/inner/key"].map(&at) {
        for (word, op) in IN_PLACE.into_iter().chain(others) {
            trial.refuses(op(path.clone()), private(word, &path));
        }
        trial.refuses(Op::rename(&path, &new), private("rename", &path).to(&new));
        trial.refuses(Op::link(&path, &new), private("link", &path).to(&new));
        trial.refuses(Op::rename(&public, &path), private("rename", &public).to(&path));
        let held = trial.subject.hold(path.as_str(), O_PATH);
        trial.refuses(Op::read(held), private("read", &path));
        trial.allows(Op::stat(&path));
    }
    for folder in ["session", "session/inner", "listed"].map(&at) {
        let inside = format!("{folder}/new");
        trial.refuses(Op::list(&folder), private("list", &folder));
        trial.refuses(Op::chmod(&folder), private("chmod", &folder));
        trial.refuses(Op::rename(&folder, &new), private("rename", &folder).to(&new));
        trial.refuses(Op::create(&inside), private("create", &inside));
    }
    trial.allows(Op::read(&public));
    trial.changes(Op::truncate(&public));
    trial.finish();
}

#[test]
fn a_run_keeps_its_own_private_files_and_the_next_run_does_not_get_them() {
    let project = Project::with(&["moved"]);
    let at = with_private_files(&project);
    project.sh("chmod 600 moved");
    let mut trial = project.trial(&json!({}));
    trial.changes(call!(SYS_mkdirat, AT_FDCWD, at("own").as_str(), 0o700));
    for name in ["file", "own/file"].map(&at) {
        trial.changes(call!(SYS_openat, AT_FDCWD, name.as_str(), O_CREAT | O_RDONLY, 0o600));
    }
    trial.changes(call!(SYS_mknodat, AT_FDCWD, at("node").as_str(), libc::S_IFREG | 0o600, 0));
    trial.changes(Op::create(at("later")));
    trial.changes(Op::Chmod(at("later").into(), 0o600));
    trial.changes(Op::rename("moved", at("moved")));
    let unnamed =
        trial.allows(call!(SYS_openat, AT_FDCWD, at("").as_str(), O_TMPFILE | O_WRONLY, 0o600));
    let (unnamed, follow) = (format!("/proc/self/fd/{unnamed}"), libc::AT_SYMLINK_FOLLOW);
    trial.changes(call!(SYS_linkat, AT_FDCWD, &unnamed, AT_FDCWD, at("named").as_str(), follow));
    let names = ["file", "own/file", "node", "later", "moved", "named"].map(&at);
    for name in &names {
        trial.allows(Op::read(name));
        trial.changes(Op::truncate(name));
    }
    trial.allows(Op::list(at("own")));

    // Another program's file may get the name, and even the inode number, of one that has gone.
    fs::remove_file(at("file")).unwrap();
    fs::write(at("file"), "x").unwrap();
    fs::set_permissions(at("file"), fs::Permissions::from_mode(0o600)).unwrap();
    trial.refuses(Op::read(at("file")), private("read", &at("file")));
    trial.finish();

    let mut next = project.trial(&json!({}));
    for name in &names {
        next.refuses(Op::read(name), private("read", name));
    }
    next.finish();
}

#[test]
fn a_grant_opens_private_files_only_if_it_names_their_folder() {
    let project = Project::with(&[]);
    let at = with_private_files(&project);
    let host = json!({"read": ["/**", at("session/**")], "write": [at("ticket")]});
    let mut trial = project.trial(&json!({"host": host}));
    let key = at("session/inner/key");
    trial.allows(Op::read(&key));
    trial.refuses(Op::unlink(&key), private("unlink", &key));
    trial.changes(Op::truncate(at("ticket")));
    trial.refuses(Op::read(at("grouped")), private("read", &at("grouped")));
    trial.finish();
}

#[test]
fn a_private_folder_above_the_workspace_opens_nothing_else() {
    let mut project = Project::with(&[]);
    let at = with_private_files(&project);
    project.move_root(at("session/inner/project").into());
    let mut trial = project.trial(&json!({}));
    let key = at("session/inner/key");
    trial.refuses(Op::read(&key), denied("read", &key));
    trial.changes(Op::create("file"));
    trial.finish();
}

#[test]
fn each_workspace_has_a_temporary_folder_of_its_own() {
    let (project, neighbour) = (Project::with(&[]), Project::with(&[]));
    let mut first = project.trial(&json!({}));
    let (status, file) = first.subject.sh("f=$(mktemp) && echo kept >$f && printf %s $f");
    assert_eq!(status, 0);
    first.finish();

    let mut second = project.trial(&json!({}));
    second.allows(Op::read(&file));
    second.finish();

    let mut other = neighbour.trial(&json!({}));
    let planted = format!("{}0", Path::new(&file).parent().unwrap().display());
    other.refuses(Op::read(&file), denied("read", &file));
    other.refuses(Op::mkdir(&planted), denied("mkdir", &planted));
    other.finish();
    fs::remove_dir_all(Path::new(&file).parent().unwrap()).unwrap();
}

#[test]
fn a_run_adds_to_gits_objects_and_never_changes_those_of_others() {
    let stores = [".git/objects", ".git/modules/lib/objects", ".git/lfs/objects"];
    let project = Project::with(&["mine", ".git/HEAD", ".git/modules/src/objects/index"]);
    project.add(&stores.map(|store| format!("{store}/ab/cdef")));
    let mut trial = project.trial(&json!({}));
    let kept = |word: &str, path: &str| denied(word, path).because("git_object");
    for store in stores {
        let [folder, object, draft, added, moved] =
            ["ab", "ab/cdef", "ab/tmp_obj", "ab/1234", "ac"].map(|name| format!("{store}/{name}"));
        for (word, op) in IN_PLACE.into_iter().filter(|(word, _)| *word != "utimes") {
            trial.refuses(op(object.clone()), kept(word, &object));
        }
        trial.refuses(Op::unlink(&object), kept("unlink", &object));
        trial.refuses(Op::rename(&object, "taken"), kept("rename", &object).to("taken"));
        trial.refuses(Op::rename("mine", &object), kept("rename", "mine").to(&object));
        trial.refuses(Op::exchange("mine", &object), kept("rename", &object).to("mine"));
        let link = denied("link", &object).to("taken").because("read_only_source");
        trial.refuses(Op::link(&object, "taken"), link);
        trial.refuses(Op::rename(&folder, &moved), kept("rename", &folder).to(&moved));
        trial.refuses(Op::chmod(&folder), kept("chmod", &folder));

        trial.allows(Op::read(&object));
        trial.changes(Op::utimes(&object));
        trial.changes(Op::create(&draft));
        trial.changes(Op::link(&draft, &added));
        trial.changes(Op::unlink(&draft));
        trial.changes(Op::chmod(&added));
        trial.changes(Op::mkdir(&moved));
        trial.changes(Op::chmod(&moved));
        let free = format!("{store}/ad");
        trial.refuses(Op::rename(&moved, &free), kept("rename", &moved).to(&free));
        trial.changes(Op::unlink(&added));
    }
    trial.refuses(
        Op::rename(".git", "gone"),
        denied("rename", ".git").to("gone").because("rights_change"),
    );
    trial.changes(Op::truncate(".git/HEAD"));
    trial.changes(Op::truncate(".git/modules/src/objects/index"));
    trial.finish();
}
