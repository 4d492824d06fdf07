use std::fs;
use std::path::PathBuf;

use crate::World;

const REGISTRY: &[&str] = &[
    "home/.cargo/registry/cache/r/used-1.crate = crate",
    "home/.cargo/registry/index/r/config.json",
    "home/.cargo/registry/index/r/.cache/us/ed/used = index",
    "home/.cargo/registry/index/r/.cache/ot/he/other",
    "home/.cargo/git/db/tool-123/HEAD = head",
    "home/.cargo/git/db/unused-456/HEAD",
    "w/Cargo.toml",
    "w/Cargo.lock = name = \"used\"\nsource = \"git+https://example.org/tool#1\"",
];

fn prepared(world: &World, variable: &str) -> PathBuf {
    let variables = world.terms("").unwrap().environment();
    variables.into_iter().find(|(name, _)| name == variable).unwrap().1.into()
}

#[test]
fn each_workspace_has_its_own_and_the_users_stay_unwritable() {
    let world = World::with(REGISTRY);
    let other = World::with(&[]).set("HOME", &world.spell("@/home"));
    let (ours, theirs) = (prepared(&world, "PIP_CACHE_DIR"), prepared(&other, "PIP_CACHE_DIR"));
    let (ours, theirs) = (format!("rw {}", ours.display()), format!("-- {}", theirs.display()));
    let expected =
        [&ours, &theirs, "-- home/.cache/pip/a", "r- home/.cargo/registry/cache/r/used-1.crate"];
    world.expect(&world.confine(""), &expected);
}

#[test]
fn cargo_finds_the_users_downloads() {
    let world = World::with(REGISTRY);
    let home = prepared(&world, "CARGO_HOME");
    let read = |path| (fs::read_to_string(home.join(path)).unwrap(), home.join(path).is_symlink());
    assert_eq!(read("registry/cache/r/used-1.crate"), ("crate".into(), true));
    assert_eq!(read("registry/index/r/.cache/us/ed/used"), ("index".into(), false));
    assert_eq!(read("registry/index/r/.cache/ot/he/other"), (String::new(), true));
    assert_eq!(read("git/db/tool-123/HEAD"), ("head".into(), false));
    assert!(!home.join("git/db/unused-456").exists());

    fs::remove_dir_all(world.root.join("home/.cargo/registry/cache/r")).unwrap();
    world.add(&["home/.cargo/registry/cache/r/used-2.crate", "home/.cargo/registry/cache/s/"]);
    prepared(&world, "CARGO_HOME");
    assert!(home.join("registry/cache/r/used-2.crate").exists());
    assert!(!home.join("registry/cache/r/used-1.crate").is_symlink());
}

#[test]
fn settings_are_copied_without_their_tokens() {
    let world = World::with(&[
        "home/.npmrc = registry=https://r.example\n//r.example/:_authToken=abc\n_auth=${A}\n",
        "home/.cargo/config.toml = [registry]\ntoken = \"abc\"\n",
    ]);
    let npmrc = fs::read_to_string(prepared(&world, "npm_config_userconfig")).unwrap();
    assert_eq!(npmrc, "registry=https://r.example\n_auth=${A}\n");
    let cargo = fs::read_to_string(prepared(&world, "CARGO_HOME").join("config.toml")).unwrap();
    assert_eq!(cargo, "[registry]\n");
    world.expect(&world.confine(""), &["-- home/.npmrc", "-- home/.cargo/config.toml"]);
}

#[test]
fn links_that_a_run_leaves_in_its_caches_lead_the_next_launch_nowhere() {
    let world =
        World::with(&["home/mail/", "home/diary = private", "home/.npmrc = _auth=abc\na=b"]);
    let folder = prepared(&world, "FS_AGENT_CACHE");
    let link = |target, name| std::os::unix::fs::symlink(world.root.join(target), name).unwrap();
    fs::remove_file(folder.join("npm_config_userconfig")).unwrap();
    link("home/diary", folder.join("npm_config_userconfig"));
    link("home/mail", folder.join("cargo"));
    world.add(REGISTRY);
    prepared(&world, "FS_AGENT_CACHE");
    assert_eq!(fs::read_to_string(world.root.join("home/diary")).unwrap(), "private");

    fs::remove_dir_all(&folder).unwrap();
    link("home/mail", folder);
    let variables = world.terms("").unwrap().environment();
    assert!(variables.iter().map(|(name, _)| name).eq(["TMPDIR", "FS_AGENT_TMPDIR"]));
    world.expect(&world.confine(""), &["-- home/mail/a"]);
    assert_eq!(fs::read_dir(world.root.join("home/mail")).unwrap().count(), 0);
}

#[test]
fn a_child_run_shares_its_parents() {
    let mut world = World::with(REGISTRY).set("XDG_CACHE_HOME", "@/cache");
    let folder = prepared(&world, "XDG_CACHE_HOME");
    for (name, value) in world.terms("").unwrap().environment() {
        world = world.set(name.to_str().unwrap(), value.to_str().unwrap());
    }
    assert_eq!(world.terms("").unwrap().environment(), []);
    let own = format!("rw {}/a", folder.display());
    world.expect(&world.confine(""), &[&own, "r- home/.cargo/registry/cache/r/used-1.crate"]);
}

#[test]
fn nothing_is_copied_that_is_denied_or_that_a_run_could_redirect() {
    let copies = |world: &World, toml| {
        let variables = world.terms(toml).unwrap().environment();
        let folder = &variables.iter().find(|(name, _)| name == "FS_AGENT_CACHE").unwrap().1;
        fs::read_dir(folder).unwrap().count()
    };
    let world = World::with(REGISTRY);
    world.add(&["home/.npmrc = _auth=abc"]);
    assert_eq!(copies(&world, "host.deny = ['~/.npmrc', '~/.cargo/git/db/tool-123']"), 0);
    assert_eq!(copies(&world, "host.write = ['~/.npmrc', '~/.cargo/git']"), 0);
    assert_eq!(copies(&world, ""), 2);

    let world = World::with(&["w/.cargo/config.toml -> @/home/diary", "home/diary = private"]);
    let world = world.set("CARGO_HOME", "@/w/.cargo");
    assert_eq!(copies(&world, ""), 0);
    assert!(world.terms("").unwrap().environment().iter().all(|(name, _)| name != "CARGO_HOME"));
}

#[test]
fn a_temporary_folder_that_is_the_home_folder_is_replaced() {
    let world = World::with(&[]).set("TMPDIR", "@/home");
    let base = |world: &World| prepared(world, "TMPDIR").ancestors().nth(2).map(PathBuf::from);
    assert_eq!(base(&world), Some("/tmp".into()));
    let world = world.set("TMPDIR", "@");
    assert_eq!(base(&world), Some(world.root.clone()));
}

#[test]
fn a_password_in_an_address_is_a_secret_too() {
    let world = World::with(&[]);
    let pip = world.root.join("home/.pip/pip.conf");
    world.add(&["home/.pip/"]);
    fs::write(pip, "index-url = https://u:p@r.example/a@b https://t@s.example\n").unwrap();
    let copy = fs::read_to_string(prepared(&world, "PIP_CONFIG_FILE")).unwrap();
    assert_eq!(copy, "index-url = https://r.example/a@b https://s.example\n");
    world.expect(&world.confine(""), &["-- home/.pip/pip.conf", "r- home/.pip"]);
}
