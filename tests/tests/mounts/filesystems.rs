//! The same answers on every filesystem, and a refusal where names are not exact.

use fs_tests::wire::Arg;
use fs_tests::{Backend, Errno, Op, Project, Refusal, Run, Trial, areas, call, denied, words};
use serde_json::json;

use crate::stage::Stage;

/// Moves the workspace into the folder `place` and fills it.
fn settle(stage: &mut Stage, place: &str) {
    stage.project.move_root(format!("{place}/project").into());
    areas::fill(&stage.project);
}

fn every_operation(project: &Project) -> Trial<Run> {
    let mut trial = project.trial(&areas::policy());
    areas::reading_needs_the_read_right(&mut trial);
    areas::changing_needs_the_write_right(&mut trial, &["kept"]);
    trial
}

fn reflinks_need_an_open_file_at_each_end(trial: &mut Trial<Run>) {
    let kept = trial.subject.open("kept/file", libc::O_RDONLY);
    let secret = trial.subject.open("secret/file", libc::O_PATH);
    let copy = trial.subject.open("open/copy", libc::O_RDWR | libc::O_CREAT);
    trial.fails(call!(SYS_ioctl, copy, libc::FICLONE, secret), Errno::BADF);
    trial.changes(call!(SYS_ioctl, copy, libc::FICLONE, kept));
    trial.fails(call!(SYS_ioctl, kept, libc::FICLONE, copy), Errno::BADF);
}

#[test]
fn ext4() {
    let mut stage = Stage::new();
    // The workspace is the root of its filesystem here.
    let place = stage.format("mkfs.ext4 -q", "ext4");
    stage.project.move_root(place.into());
    areas::fill(&stage.project);
    every_operation(&stage.project).finish();
}

/// Without checksums, ext4 lets an owner set the generation by which an anchor is known.
#[test]
fn the_workspace_cannot_be_disguised_as_another_inode() {
    let mut stage = Stage::new();
    let place = stage.format("mkfs.ext4 -q -O ^metadata_csum", "ext4");
    stage.project.move_root(place.into());
    stage.project.add(&[".env", "file"]);
    let mut trial = stage.project.trial(&json!({"deny": [".env"]}));
    let root = trial.subject.open(".", libc::O_RDONLY);
    for set_version in [0x4008_7602, 0x4008_6604] {
        let refusal = Refusal::pathless("ioctl", "escape");
        trial.refuses(call!(SYS_ioctl, root, set_version, words![1]), refusal);
    }
    trial.refuses(Op::read(".env"), denied("read", ".env"));
    trial.allows(Op::read("file"));
    trial.finish();
}

/// Adding the key renames a folder with no hook.
#[test]
fn an_encrypted_folder_is_judged_by_its_plain_name_once_it_is_unlocked() {
    const SET_POLICY: u32 = 0x800c_6613;
    const ADD_KEY: u32 = 0xc050_6617;
    const REMOVE_KEY: u32 = 0xc040_6618;
    const KEY_NAME: u64 = 7;
    let mut stage = Stage::new();
    let place = stage.format("mkfs.ext4 -q -O encrypt", "ext4");
    stage.project.move_root(place.into());
    stage.project.sh("mkdir vault");
    let mut owner = stage.project.unconfined();
    let [root, vault] = [".", "vault"].map(|path| owner.open(path, libc::O_RDONLY));
    let named = |rest: &[u8]| {
        let name = [1, KEY_NAME, 0, 0, 0].map(u64::to_ne_bytes).concat();
        Arg::Bytes([&name, rest].concat())
    };
    let key = [&[64][..], &[0; 39], &(0..64).collect::<Vec<u8>>()].concat();
    let add_key = call!(SYS_ioctl, root, ADD_KEY, named(&key));
    owner.must(&add_key);
    let aes = [&[0, 1, 4, 0][..], &KEY_NAME.to_ne_bytes()].concat();
    owner.must(&call!(SYS_ioctl, vault, SET_POLICY, Arg::Bytes(aes)));
    owner.must(&call!(SYS_close, vault));
    stage.project.sh("mkdir -p vault/secrets/old; touch vault/secrets/key; sync");
    owner.must(&call!(SYS_ioctl, root, REMOVE_KEY, named(&[0; 24])));

    let mut trial = stage.project.trial(&json!({"deny": ["vault/secrets"]}));
    let (status, output) = trial.subject.sh("test ! -e vault/secrets; ls vault/*/*/ vault/*/*/");
    trial.check(status == 0, output);
    owner.must(&add_key);
    trial.refuses(Op::read("vault/secrets/key"), denied("read", "vault/secrets/key"));
    trial.allows(Op::create("vault/notes"));
    trial.finish();
}

#[test]
fn xfs() {
    let mut stage = Stage::new();
    let place = stage.format("mkfs.xfs -q", "xfs");
    settle(&mut stage, &place);
    let mut trial = every_operation(&stage.project);
    reflinks_need_an_open_file_at_each_end(&mut trial);
    trial.finish();
}

#[test]
fn btrfs() {
    const SNAP_CREATE: u32 = 0x5000_9401;
    const SUBVOL_CREATE: u32 = 0x5000_940e;
    const SNAP_DESTROY: u32 = 0x5000_940f;
    let mut stage = Stage::new();
    let place = stage.format("mkfs.btrfs -q", "btrfs");
    stage.project.sh(&format!("btrfs subvolume create '{place}/project'"));
    settle(&mut stage, &place);
    // Inode numbers start afresh in each subvolume, so they alone identify nothing.
    stage.project.sh("for area in open secret; do btrfs subvolume create $area/nested; done");
    stage.project.add(&["open/nested/.env", "open/nested/file", "secret/nested/open/file"]);
    let mut trial = every_operation(&stage.project);
    reflinks_need_an_open_file_at_each_end(&mut trial);
    trial.refuses(Op::read("open/nested/.env"), denied("read", "open/nested/.env"));
    trial.refuses(Op::read("secret/nested/open/file"), denied("read", "secret/nested/open/file"));
    trial.allows(Op::write("open/nested/file"));

    let [open, nested] =
        ["open", "open/nested"].map(|path| trial.subject.open(path, libc::O_RDONLY));
    for (request, name) in
        [(SNAP_CREATE, "snapshot"), (SUBVOL_CREATE, ".env2"), (SNAP_DESTROY, "nested")]
    {
        let mut arguments = [&nested.to_ne_bytes(), name.as_bytes()].concat();
        arguments.resize(4096, 0);
        let refused = call!(SYS_ioctl, open, request, Arg::Bytes(arguments));
        trial.refuses(refused, Refusal::pathless("ioctl", "escape"));
    }
    trial.finish();
}

#[test]
fn tmpfs() {
    let mut stage = Stage::new();
    let place = stage.mount("-t tmpfs tmpfs", stage.project.beside("tmpfs"));
    settle(&mut stage, &place);
    every_operation(&stage.project).finish();
}

/// Every file starts in the lower layer, so each allowed change copies one up, and the layers are
/// where the run could reach them.
#[test]
fn overlayfs() {
    let mut stage = Stage::with_areas();
    let lower = stage.project.root().display().to_string();
    let [upper, work] =
        ["upper", "work"].map(|name| stage.project.beside(name).display().to_string());
    stage.project.sh(&format!("mkdir '{upper}' '{work}'"));
    let layers = format!("-t overlay -o lowerdir={lower},upperdir={upper},workdir={work} overlay");
    let merged = stage.mount(&layers, stage.project.beside("merged"));
    stage.project.move_root(merged.into());
    let mut trial = every_operation(&stage.project);
    for beneath in [format!("{lower}/secret/file"), format!("{upper}/open/file")] {
        trial.refuses(Op::read(&beneath), denied("read", &beneath));
    }
    trial.check(!std::path::Path::new(&upper).join("kept").exists(), "a refusal copied up");
    trial.finish();
}

/// Overlayfs has no generations, and ext4 beneath it gives an inode number out again at once.
#[test]
fn a_private_folder_on_overlayfs_does_not_pass_for_the_runs_earlier_one() {
    let mut stage = Stage::new();
    let disk = stage.format("mkfs.ext4 -q", "disk");
    stage.project.sh(&format!("cd {disk}; mkdir lower upper work"));
    let layers = format!(
        "-t overlay -o lowerdir={disk}/lower,upperdir={disk}/upper,workdir={disk}/work overlay"
    );
    let folder = stage.mount(&layers, stage.project.beside("shared")) + "/session";
    let mut trial = stage.project.trial(&json!({}));
    trial.allows(call!(SYS_mkdirat, libc::AT_FDCWD, folder.as_str(), 0o700));
    trial.allows(Op::list(&folder));
    let number = format!("stat -c %i {folder}");
    let first = stage.project.sh(&number);
    trial.allows(Op::rmdir(&folder));
    trial.same(stage.project.sh(&format!("mkdir -m 700 {folder}; {number}")), first);
    trial.refuses(Op::list(&folder), denied("list", &folder).because("private"));
    trial.finish();
}

#[test]
fn a_folder_that_ignores_case_is_refused() {
    let mut stage = Stage::new();
    let place = stage.format("mkfs.ext4 -q -O casefold", "casefold");
    stage.project.move_root(format!("{place}/project").into());
    stage.project.sh("mkdir folded later; chattr +F folded; touch folded/.env folded/file file");
    let mut trial = stage.project.trial(&json!({"deny": ["**/.env"]}));
    let refusal = |word, path| denied(word, path).because("case_insensitive");
    // The kernel sees the spelling that it has cached, and the broker the caller's.
    let seen = if Backend::current() == Backend::Bpf { "folded/.env" } else { "folded/.ENV" };
    trial.refuses(Op::read("folded/.ENV"), refusal("read", seen));
    trial.refuses(Op::unlink("folded/.ENV"), refusal("unlink", seen));
    trial.allows(Op::write("file"));

    // Nor can a folder be used to plant another spelling once the flag is set during the run.
    stage.project.sh("chattr +F later");
    trial.refuses(Op::create("later/.ENV"), refusal("create", "later/.ENV"));
    trial.finish();
}

#[track_caller]
fn stops(project: &Project) {
    let launch = project.launch(&json!({"deny": ["**/.env"]}));
    let done = launch.command(&["touch", "started"]).output().unwrap();
    let said = String::from_utf8_lossy(&done.stderr);
    assert_eq!(done.status.code(), Some(125), "{said}");
    assert!(said.contains("that ignores case"), "{said}");
    assert!(!project.path("started").exists());
}

/// The mount table shows both shares as plain FUSE.
#[test]
fn a_share_is_tried_and_stops_the_launch_only_if_it_ignores_case() {
    let mut stage = Stage::new();
    let (folding, exact) = (stage.format("mkfs.vfat", "vfat"), stage.project.beside("exact"));
    std::fs::create_dir(&exact).unwrap();
    let share = |stage: &mut Stage, source: &str, name: &str| {
        let point = stage.project.beside(name);
        stage.project.sh(&format!("mkdir {0}; bindfs {source} {0}", point.display()));
        stage.unmount_at_end(point.clone());
        point
    };
    let folding = share(&mut stage, &folding, "folding-share");
    let exact = share(&mut stage, exact.to_str().unwrap(), "exact-share");

    stage.project.move_root(exact);
    stage.project.add(&[".env", ".git/objects/ab/cdef"]);
    let mut trial = stage.project.trial(&json!({"deny": ["**/.env"]}));
    trial.refuses(Op::read(".env"), denied("read", ".env"));
    trial.fails(Op::read(".ENV"), Errno::NOENT);
    // FUSE makes a file in the course of a look-up, and it is still the run's own.
    trial.changes(Op::create(".git/objects/ab/draft"));
    trial.changes(Op::unlink(".git/objects/ab/draft"));
    trial.finish();

    stage.project.move_root(folding);
    stops(&stage.project);
    assert_eq!(stage.project.sh("ls -A"), "");
    stage.project.add(&["1", ".env"]);
    stops(&stage.project);
}

#[test]
fn a_filesystem_that_ignores_case_stops_the_launch() {
    let mut stage = Stage::new();
    let place = stage.format("mkfs.vfat", "vfat");
    assert!(stage.project.launch(&json!({})).command(&["true"]).status().unwrap().success());
    stage.mount(&format!("--bind '{place}'"), "stick");
    stops(&stage.project);
    stage.project.move_root(place.into());
    stops(&stage.project);
}
