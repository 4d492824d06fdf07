use fs_agent::confinement::{Confinement, Terms, TermsError, User};
use fs_agent::layout::{Layout, Place};
use fs_common::automaton::Rights;

use crate::World;

#[test]
fn the_system_is_readable_and_its_credentials_are_not() {
    let world = World::with(&[]);
    let confinement = world.confine("deny = ['passwd']");
    #[rustfmt::skip]
    world.expect(&confinement, &[
        "r- /", "r- /usr/bin/env", "r- /etc/passwd", "r- /proc/1/status", "r- /proc/sys/kernel/core_pattern",
        "-- /etc/shadow", "-- /etc/shadow-", "-- /etc/ssh/ssh_host_rsa_key", "r- /etc/ssh/ssh_host_rsa_key.pub",
        "-- /etc/ssl/private/a", "-- /var/log/syslog", "-- /srv", "-- /dev/sda",
        "rw /tmp/a", "rd /dev/null", "-- /dev/pts/7", "rd /proc/7/comm", "-- w/passwd",
    ]);
    assert_eq!(
        confinement.rights(&world.place("/srv/link")).without(Rights::OWNERSHIP),
        Rights::FOLLOW
    );
    let opens_private =
        |path| confinement.rights(&world.place(path)).contains(Rights::READ_PRIVATE);
    assert_eq!(
        ["/etc/a", "/usr/a", "/sys/a", "/tmp/a", "/var/tmp/a"].map(opens_private),
        [false; 5]
    );
    assert_eq!(["/proc/1/fd", "w/a"].map(opens_private), [true; 2]);
    let roots = confinement.executable_roots();
    assert!(roots.contains(&"/usr".into()) && !roots.contains(&"/usr/bin".into()), "{roots:?}");
    assert!(!roots.contains(&"/".into()));
}

#[test]
fn of_the_home_folder_only_toolchains_and_their_settings_are_readable() {
    #[rustfmt::skip]
    let world = World::with(&[
        "home/.cargo/bin/", "home/.cargo/credentials.toml", "home/.rustup/", "home/.npmrc = color=false",
        "home/.gitconfig -> dotfiles/git", "home/dotfiles/git = [include]\n\tpath = ~/.work",
        "home/.work", "home/.config/git/credentials", "home/.local/bin/", "home/.local/share/x",
        "home/bin/", "home/lib/", "home/node/bin/", "home/node/lib/", "home/node/notes",
        "home/sdk/go/bin/", "home/sdk/go/go.env",
    ]);
    let path = "@/home/bin:@/home/.local/bin:@/home/node/bin:@/home/sdk/go/bin:@/home:/:.:";
    let world = world.set("PATH", path).set("VIRTUAL_ENV", "@/home").set("TMPDIR", "@/home");
    #[rustfmt::skip]
    world.expect(&world.confine(""), &[
        "-- home", "-- home/notes", "-- home/.ssh/id_rsa", "-- home/.cargo/credentials.toml",
        "-- home/.config/git/credentials", "-- home/.local/share/x", "-- home/lib/a", "-- home/node/notes",
        "-- home/dotfiles/other", "-- /srv",
        "r- home/.cargo/bin/cargo", "r- home/.rustup/a", "r- home/dotfiles/git", "r- home/.work",
        "r- home/.npmrc", "r- home/bin/a", "r- home/node/lib/a", "r- home/sdk/go/src/a.go",
    ]);
}

#[test]
fn settings_above_the_workspace_are_readable_unless_they_hold_a_token() {
    let world = World::with(&[".cargo/config.toml", ".cargo/config = token = 'abc'", "notes"])
        .set("HOME", "@");
    world.expect(&world.confine(""), &["r- .cargo/config.toml", "-- .cargo/config", "-- notes"]);
    let world = World::with(&[".editorconfig", "notes"]).set("XDG_DATA_HOME", "@");
    world.expect(&world.confine(""), &["r- .editorconfig", "-- notes"]);
}

#[test]
fn grants_add_and_deny_wins() {
    let world = World::with(&["home/out -> real", "home/real/"]);
    let toml =
        "[host]\nread = ['~/data/*.csv']\nwrite = ['~/out']\ndeny = ['~/out/key', '/usr/share']";
    #[rustfmt::skip]
    world.expect(&world.confine(toml), &[
        "r- home/data/a.csv", "-- home/data/a.txt", "rw home/real/a", "-- home/real/key", "-- /usr/share/a",
    ]);
}

#[test]
fn a_wide_grant_opens_neither_credentials_nor_the_means_of_escape() {
    let world = World::with(&["home/.npmrc = //r.example/:_authToken=abc"]);
    let toml = "[host]\nwrite = ['/', '/sys/fs/cgroup', '~/.local/state/fs-agent']\nread = ['~/.aws/config']";
    #[rustfmt::skip]
    world.expect(&world.confine(toml), &[
        "rw home/notes", "-- home/.ssh/id_rsa", "-- home/.npmrc", "-- home/.aws/credentials", "-- /etc/shadow",
        "r- home/.aws/config", "r- home/.local/state/fs-agent/a", "r- /sys/fs/cgroup/cgroup.procs",
        "r- /sys/fs/bpf/a", "r- /proc/sys/kernel/core_pattern", "-- home/.cache/fs-agent/v1/other/a",
    ]);
}

#[test]
fn credentials_and_state_are_guarded_inside_the_workspace_too() {
    let world = World::with(&["home/.ssh -> ../w/ssh"]).set("XDG_STATE_HOME", "@/w/state");
    let confinement = world.confine("[host]\ndeny = ['@/w/key']");
    world.expect(
        &confinement,
        &["-- w/ssh/id", "r- w/state/fs-agent/a", "rw w/state/b", "-- w/key"],
    );
}

#[test]
fn no_grant_follows_a_link_that_a_run_could_have_made() {
    let world = World::with(&["w/bin -> @/home/mail", "planted -> home/mail", "home/mail/"]);
    let world = world.set("PATH", "@/w/bin:@/planted").set("TMPDIR", "@/planted");
    world.expect(&world.confine(""), &["-- home/mail/a"]);
    let error = world.terms("[host]\nread = ['@/planted']").unwrap_err();
    assert!(matches!(error, TermsError::UntrustedLink { .. }), "{error}");

    let confinement = world.confine("[host]\nwrite = ['~/out']");
    let may_link = |path| confinement.rights(&world.place(path)).contains(Rights::SYMLINK);
    assert!(!may_link("home/out") && may_link("home/out/a"));
    assert!(!may_link("/var/tmp") && may_link("/var/tmp/a"));
}

#[test]
fn git_settings_that_a_run_could_write_grant_nothing() {
    let world =
        World::with(&["home/.gitconfig -> ../w/git", "w/git = path = ~/diary", "home/diary"]);
    world.expect(&world.confine(""), &["-- home/diary"]);
}

#[test]
fn only_named_sockets_may_be_connected_to() {
    let world = World::with(&[]);
    let mut terms =
        world.terms("deny = ['no.sock']\n[host]\nconnect = ['@/a.sock', '@/w/*.sock']").unwrap();
    terms.allow_connect(&world.place("d.sock"));
    let confinement = world.compile(&terms);
    let connects = |path: &&str| confinement.rights(&world.place(path)).contains(Rights::CONNECT);
    let paths = ["a.sock", "b.sock", "d.sock", "w/c.sock", "w/no.sock", "w/x/c.sock"];
    assert_eq!(
        paths.into_iter().filter(connects).collect::<Vec<_>>(),
        ["a.sock", "d.sock", "w/c.sock"]
    );
}

#[test]
fn a_child_narrows_and_cannot_add() {
    let world = World::with(&[]);
    let parent = world.terms("write = ['a', 'b']\n[host]\nread = ['~/both']").unwrap();
    let child = world.terms("write = ['b', 'c']\n[host]\nwrite = ['~/both', '~/new']").unwrap();
    let confinement = world.compile(&parent.narrowed(child));
    world.expect(&confinement, &["r- w/a", "rw w/b", "r- w/c", "r- home/both", "-- home/new"]);
}

#[test]
fn a_deny_follows_a_bind_mount_to_its_other_name() {
    let mounts = b"1 1 8:1 / / rw - ext4 a rw\n2 1 8:1 /data /tmp/no-such/x rw - ext4 a rw\n";
    let layout = Layout::new("/no-such".into(), mounts).unwrap();
    let policy = World::with(&[]).policy("[host]\nread = ['/data']\ndeny = ['/tmp/no-such/*/key']");
    let terms = Terms::for_user(policy, &layout, &User::from_iter([("", "")])).unwrap();
    let confinement = Confinement::new(terms, layout).unwrap();
    let readable =
        |path: &str| confinement.rights(&Place::Host(path.into())).contains(Rights::READ);
    assert!(!readable("/data/key") && readable("/data/other"));
}

#[test]
fn a_home_rule_without_a_home_stops_the_launch() {
    let error = World::with(&[]).set("HOME", "").terms("[host]\ndeny = ['~/a']").unwrap_err();
    assert_eq!(error.to_string(), "p.toml:2: ~/a needs a home folder; set HOME");
}

#[test]
fn a_grant_to_connect_opens_no_credential_file() {
    let world = World::with(&[]);
    let confinement = world.confine("[host]\nread = ['~']\nconnect = ['~/.ssh/*']");
    let rights = confinement.rights(&world.place("home/.ssh/id_rsa"));
    assert_eq!(rights.without(Rights::OWNERSHIP), Rights::FOLLOW.with(Rights::CONNECT));
}
