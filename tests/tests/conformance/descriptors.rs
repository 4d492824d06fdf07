//! What a descriptor that was opened only to read can be made to do.

use std::fs;

use fs_tests::wire::{Arg, Call};
use fs_tests::{Errno, Op, Project, areas, call, denied, words};
use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, O_PATH, O_RDONLY, O_RDWR};

const FS_IOC_SETFLAGS: u32 = 0x4008_6602;
const FS_IOC_FSSETXATTR: u32 = 0x401c_5820;
const FS_XFLAG_NOATIME: u32 = 0x40;

/// An ACL that lets one more user read.
fn acl() -> Vec<u8> {
    let entries: [(u16, u16, u32); 5] =
        [(1, 7, !0), (2, 4, 4321), (4, 4, !0), (16, 4, !0), (32, 4, !0)];
    let entry = |(tag, allows, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &allows.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2u32.to_le_bytes().into_iter().chain(entries.into_iter().flat_map(entry)).collect()
}

/// The file's flags with `nodump` added.
fn more_flags(project: &Project, path: &str) -> u32 {
    let flags = rustix::fs::ioctl_getflags(fs::File::open(project.path(path)).unwrap()).unwrap();
    (flags | rustix::fs::IFlags::NODUMP).bits()
}

#[test]
fn metadata_cannot_be_changed_through_a_read_only_descriptor() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let (acl, group) = (acl(), trial.subject.must(&call!(SYS_getgid)));
    for name in ["file", "empty"] {
        let flags = more_flags(&project, &format!("open/{name}"));
        let calls = |fd: i64| {
            let access = "system.posix_acl_access";
            [
                ("chmod", call!(SYS_fchmod, fd, 0o700)),
                ("utimes", call!(SYS_utimensat, fd, 0, words![7, 0, 7, 0], 0)),
                ("utimes", call!(SYS_utimensat, fd, 0, 0, 0)),
                ("xattr", call!(SYS_fsetxattr, fd, "user.mark", "x", 1, 0)),
                ("xattr", call!(SYS_fremovexattr, fd, "user.mark")),
                ("xattr", call!(SYS_fsetxattr, fd, access, &acl[..], acl.len(), 0)),
                ("xattr", call!(SYS_fremovexattr, fd, access)),
                ("flags", call!(SYS_ioctl, fd, FS_IOC_SETFLAGS, words![flags])),
                (
                    "flags",
                    call!(SYS_ioctl, fd, FS_IOC_FSSETXATTR, words![FS_XFLAG_NOATIME, 0, 0, 0]),
                ),
                (
                    "flags",
                    call!(SYS_ioctl, fd, 1 << 32 | u64::from(FS_IOC_SETFLAGS), words![flags]),
                ),
            ]
        };
        let path = format!("kept/{name}");
        let [kept, open] =
            [&path, &format!("open/{name}")].map(|path| trial.subject.open(path, O_RDONLY));
        for ((word, refused), (_, allowed)) in calls(kept).into_iter().zip(calls(open)) {
            trial.refuses(refused, denied(word, &path));
            trial.changes(allowed);
        }
        trial.refuses(call!(SYS_fchown, kept, -1, group), denied("chown", &path));
        trial.allows(call!(SYS_fchown, open, -1, group));

        let (verity, encrypt) = (0x4080_6685, 0x800c_6613_u32);
        for request in [verity, encrypt] {
            trial
                .refuses(call!(SYS_ioctl, kept, request, Arg::Output(128)), denied("flags", &path));
        }
        trial.allows(call!(SYS_ioctl, kept, libc::FS_IOC_GETFLAGS, Arg::Output(8)));
    }
    let inherit =
        |path| call!(SYS_setxattr, path, "system.posix_acl_default", &acl[..], acl.len(), 0);
    trial.refuses(inherit("kept/empty"), denied("xattr", "kept/empty"));
    trial.changes(inherit("open/empty"));
    trial.finish();
}

#[test]
fn a_path_descriptor_or_a_symlink_itself_is_judged_like_any_name() {
    let project = areas::project();
    rustix::fs::setxattr(
        project.path("secret/file"),
        "user.mark",
        b"x",
        rustix::fs::XattrFlags::empty(),
    )
    .unwrap();
    let mut trial = project.trial(&areas::policy());
    let group = trial.subject.must(&call!(SYS_getgid));
    let [secret, open] = ["secret/file", "open/file"].map(|path| trial.subject.open(path, O_PATH));
    let calls = |fd: i64| {
        let held = format!("/proc/self/fd/{fd}");
        [
            ("chown", call!(SYS_fchownat, fd, "", -1, group, AT_EMPTY_PATH)),
            ("utimes", call!(SYS_utimensat, fd, "", words![7, 0, 7, 0], AT_EMPTY_PATH)),
            ("chmod", call!(SYS_fchmodat, AT_FDCWD, &held, 0o600)),
            ("truncate", call!(SYS_truncate, &held, 0)),
            ("xattr", call!(SYS_setxattr, &held, "user.mark", "y", 1, 0)),
        ]
    };
    for ((word, refused), (_, allowed)) in calls(secret).into_iter().zip(calls(open)) {
        trial.refuses(refused, denied(word, "secret/file"));
        trial.allows(allowed);
    }
    trial.fails(call!(SYS_fchmod, open, 0o644), Errno::BADF);

    let on_link = |path| {
        [
            ("chown", call!(SYS_fchownat, AT_FDCWD, path, -1, group, AT_SYMLINK_NOFOLLOW)),
            ("utimes", call!(SYS_utimensat, AT_FDCWD, path, 0, AT_SYMLINK_NOFOLLOW)),
        ]
    };
    for ((word, refused), (_, allowed)) in
        on_link("kept/link").into_iter().zip(on_link("open/link"))
    {
        trial.refuses(refused, denied(word, "kept/link"));
        trial.allows(allowed);
    }
    trial.refuses(
        call!(SYS_lsetxattr, "kept/file", "user.a", "x", 1, 0),
        denied("xattr", "kept/file"),
    );
    trial.refuses(
        call!(SYS_lremovexattr, "secret/file", "user.mark"),
        denied("xattr", "secret/file"),
    );

    trial.allows(call!(SYS_getxattr, "secret/file", "user.mark", Arg::Output(8), 8));
    trial.allows(call!(SYS_listxattr, "secret/file", Arg::Output(64), 64));
    trial.allows(call!(SYS_fstat, secret, Arg::Output(256)));
    trial.allows(call!(SYS_faccessat, AT_FDCWD, "secret/file", libc::F_OK));
    trial.finish();
}

/// A kernel or a backend may lack one of these, but then it must lack it for every path.
#[test]
fn the_newest_calls_are_judged_or_absent() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let calls = |path: &str| {
        let numbered = |name: &str, number, rest: Vec<Arg>| Call {
            name: name.into(),
            number,
            args: [vec![AT_FDCWD.into(), path.into()], rest].concat(),
        };
        let (mark, none) = (|| Arg::from("user.mark"), || Arg::from(0));
        [
            ("chmod", numbered("fchmodat2", 452, vec![0o600.into(), AT_SYMLINK_NOFOLLOW.into()])),
            ("xattr", numbered("setxattrat", 463, vec![none(), mark(), words!["x", 1], 16.into()])),
            ("xattr", numbered("removexattrat", 466, vec![none(), mark()])),
            (
                "flags",
                numbered("file_setattr", 469, vec![words![FS_XFLAG_NOATIME, 0, 0], 24.into()]),
            ),
        ]
    };
    for ((word, refused), (_, allowed)) in calls("kept/file").into_iter().zip(calls("open/file")) {
        match trial.subject.call(&allowed) {
            Err(Errno::NOSYS) => trial.fails(refused, Errno::NOSYS),
            outcome => {
                trial.same(outcome, Ok(0));
                trial.refuses(refused, denied(word, "kept/file"));
            }
        }
    }
    trial.finish();
}

#[test]
fn contents_change_only_through_a_descriptor_that_was_opened_to_write() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let (kept, open) =
        (trial.subject.open("kept/tool", O_RDONLY), trial.subject.open("open/file", O_RDWR));
    trial.allows(call!(SYS_fcntl, kept, libc::F_SETFL, O_RDWR));
    trial.fails(call!(SYS_write, kept, "x", 1), Errno::BADF);
    trial.fails(call!(SYS_ftruncate, kept, 0), Errno::INVAL);
    trial.fails(call!(SYS_fallocate, kept, 0, 0, 4096), Errno::BADF);
    trial.fails(call!(SYS_copy_file_range, open, 0, kept, 0, 4, 0), Errno::BADF);
    trial.fails(call!(SYS_ioctl, kept, libc::FICLONE, open), Errno::BADF);
    let shared = call!(SYS_mmap, 0, 4096, libc::PROT_WRITE, libc::MAP_SHARED, kept, 0);
    trial.fails(shared, Errno::ACCESS);
    trial.changes(call!(SYS_copy_file_range, kept, 0, open, 0, 4, 0));

    // The open was the judgement, so the descriptor outlasts a move. Its new name counts for the rest.
    fs::rename(project.path("open/file"), project.path("kept/moved")).unwrap();
    trial.changes(call!(SYS_write, open, "x", 1));
    trial.changes(call!(SYS_ftruncate, open, 2));
    trial.refuses(call!(SYS_fchmod, open, 0o600), denied("chmod", "kept/moved"));
    trial.refuses(Op::write(format!("/proc/self/fd/{open}")), denied("write", "kept/moved"));
    trial.finish();
}

#[test]
fn fanotify_marks_need_the_read_right() {
    let project = areas::project();
    let mut trial = project.trial(&areas::policy());
    let group = trial.subject.must(&call!(SYS_fanotify_init, libc::FAN_REPORT_DFID_NAME, O_RDONLY));
    let mark = |path| {
        call!(SYS_fanotify_mark, group, libc::FAN_MARK_ADD, libc::FAN_CREATE, AT_FDCWD, path)
    };
    trial.refuses(mark("secret"), denied("watch", "secret"));
    trial.allows(mark("kept"));
    trial.finish();
}
