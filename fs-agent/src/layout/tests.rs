use proptest::test_runner::{Config, RngSeed};

use super::*;

const BASE: &str = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:5 / /proc rw - proc proc rw\n";

fn layout(more: &str) -> Layout {
    Layout::new("/home/u/app".into(), format!("{BASE}{more}").as_bytes()).unwrap()
}

#[expect(clippy::unnecessary_wraps, reason = "compared with what `locate` returns")]
fn place(path: &str) -> Option<Place> {
    Some(if path.starts_with('/') { Place::Host } else { Place::Workspace }(path.into()))
}

#[test]
fn paths_split_at_the_workspace_root() {
    let layout = layout("");
    assert_eq!(layout.locate(b"/home/u/app"), place(""));
    assert_eq!(layout.locate(b"/home/u/app/src/a.c"), place("src/a.c"));
    assert_eq!(layout.locate(b"/home/u/apple"), place("/home/u/apple"));
    assert_eq!(layout.locate(b"/proc/1"), place("/proc/1"));
    assert_eq!(layout.locate(b"/"), place("/"));
}

#[test]
fn a_bind_mount_gives_no_second_name() {
    let layout = layout(
        "3 1 8:1 /home/u/app/secrets /my\\040copy rw - ext4 /dev/sda1 rw\n\
         4 1 8:1 /home/u/app/secrets /home/u/app/public rw - ext4 /dev/sda1 rw\n\
         5 1 8:1 / /mnt/all rw - ext4 /dev/sda1 rw\n",
    );
    for path in ["/my copy/key", "/home/u/app/public/key", "/mnt/all/home/u/app/secrets/key"] {
        assert_eq!(layout.locate(path.as_bytes()), place("secrets/key"), "{path}");
    }
    assert_eq!(layout.locate(b"/mnt/all/etc"), place("/etc"));
}

#[test]
fn a_volume_below_the_workspace_is_named_from_it_and_stays_put() {
    let layout = layout(
        "3 1 8:2 / /data rw - xfs /dev/sdb rw\n4 1 8:2 /v /home/u/app/a/b rw - xfs /dev/sdb rw\n",
    );
    assert_eq!(layout.locate(b"/home/u/app/a/b/c"), place("a/b/c"));
    assert_eq!(layout.locate(b"/data/v/c"), place("a/b/c"));
    assert_eq!(layout.locate(b"/data/w"), place("/data/w"));
    for (path, fixed) in [("", true), ("a", true), ("a/b", true), ("/home", true), ("c", false)] {
        assert_eq!(layout.is_fixed(&place(path).unwrap()), fixed, "{path}");
    }
}

#[test]
fn of_two_host_names_the_shorter_counts() {
    let layout = layout(
        "3 1 8:1 /deploy/9/usr /usr rw - ext4 /dev/sda1 rw\n\
         4 1 8:1 /etc /var/lib/x/etc rw - ext4 /dev/sda1 rw\n",
    );
    assert_eq!(layout.locate(b"/deploy/9/usr/bin"), place("/usr/bin"));
    assert_eq!(layout.locate(b"/var/lib/x/etc/hosts"), place("/etc/hosts"));
}

#[test]
fn a_covered_mount_does_not_count() {
    let layout = layout(
        "3 1 8:1 /home/u/app /mnt/a/b rw - ext4 /dev/sda1 rw\n\
         4 1 0:7 / /mnt/a rw - tmpfs none rw\n5 4 0:8 / /mnt/a rw - tmpfs none rw\n",
    );
    assert_eq!(layout.locate(b"/mnt/a/b/x"), place("/mnt/a/b/x"));
    assert_eq!(layout.mounts().len(), 3);
}

#[test]
fn an_overlay_of_workspace_folders_has_no_name() {
    let layout = layout(
        "3 1 0:7 / /tmp/o rw - overlay o rw,lowerdir=/x:/home/u/app/secrets,upperdir=/u\n\
         4 1 0:8 / /tmp/p rw - overlay o rw,lowerdir=/x,upperdir=/u\n",
    );
    assert_eq!(layout.locate(b"/tmp/o/key"), None);
    assert_eq!(layout.locate(b"/tmp/p/key"), place("/tmp/p/key"));
}

#[test]
fn a_filesystem_that_ignores_case_is_refused_inside_the_workspace_only() {
    let table = |point| format!("{BASE}3 1 8:3 / {point} rw - vfat /dev/sdc rw\n");
    let error = Layout::new("/app".into(), table("/app/usb").as_bytes()).unwrap_err();
    assert!(matches!(error, LayoutError::CaseInsensitive { point, .. } if point == "/app/usb"));
    assert!(Layout::new("/app".into(), table("/boot").as_bytes()).is_ok());
}

proptest::proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn any_mount_table_is_an_error_or_leaves_the_workspace_its_name(
        table in r"([0-4] [0-4] 8:[12] /[a/\\04]{0,5} /(home|u|app|/|\\0){0,4} rw (- )?(overlay|ext4) x [a-z=:/,]{0,12}\n){0,6}",
    ) {
        if let Ok(layout) = Layout::new("/home/u/app".into(), format!("{BASE}{table}").as_bytes()) {
            assert_eq!(layout.locate(b"/home/u/app"), place(""));
        }
    }
}
