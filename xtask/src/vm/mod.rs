//! `cargo xtask vm`: runs a command in a QEMU guest on a stock Debian kernel.
//!
//! The guest's root is this machine's, shared read-only over 9p under an overlay in RAM, so there
//! is no image to build. xtask itself is the guest's init.

mod channel;
pub mod init;
mod initramfs;
mod kernel;
mod qemu;
pub mod supervisor;

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::channel::Job;
use self::kernel::Kernel;
pub use self::kernel::Series;
use crate::host::{self, Need};
use crate::process::{self, Run, command};

/// This program, in a guest.
pub const XTASK: &str = "/run/xtask";

const NEEDS: &[Need] = &[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("modprobe", "kmod"),
    ("ip", "iproute2"),
    ("setpriv", "util-linux"),
    ("mkfs.ext4", "e2fsprogs"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];

/// The status when the guest panicked, ran out of time or never started.
const GUEST_FAILED: u8 = 124;
const TIMEOUT: u64 = 3600;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    guest: Guest,
    /// The command and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// How to boot a guest.
#[derive(Clone, clap::Args)]
pub struct Guest {
    /// The kernel series
    #[arg(long, default_value = "6.12")]
    pub kernel: Series,
    /// The `lsm=` list; `landlock,yama` gives a host without BPF-LSM [default: Debian's]
    #[arg(long, value_name = "LIST")]
    pub lsm: Option<String>,
    /// Use one CPU, whose clock advances a nanosecond for each instruction
    #[arg(long)]
    pub count: bool,
    /// Boot systemd as PID 1, with the journal and D-Bus but none of this machine's services
    #[arg(long)]
    pub systemd: bool,
    /// Let the guest write to this folder; all its other changes are lost
    #[arg(long, value_name = "DIR")]
    pub share: Option<PathBuf>,
    /// Give up after this long
    #[arg(long, value_name = "SECONDS", default_value_t = TIMEOUT)]
    pub timeout: u64,
    /// Paths to keep in sight if they are under `/tmp`, as are those that the command names.
    #[arg(skip)]
    pub visible: Vec<PathBuf>,
}

pub fn run(options: Options) -> Result<ExitCode> {
    host::require(NEEDS)?;
    let status = options.guest.run(options.command).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        GUEST_FAILED
    });
    Ok(status.into())
}

impl Guest {
    pub fn new(kernel: Series) -> Self {
        let visible = Vec::new();
        Self {
            kernel,
            lsm: None,
            count: false,
            systemd: false,
            share: None,
            timeout: TIMEOUT,
            visible,
        }
    }

    /// Runs the program and arguments of `command`, which must succeed.
    pub fn run_to_success(&self, command: &Command) -> Result<()> {
        let status = self.run(process::words(command).map(OsString::from).collect())?;
        ensure!(status == 0, "the guest's command ended with status {status}");
        Ok(())
    }

    /// Gets the packages and the kernel that this guest needs.
    pub fn install(&self) -> Result<()> {
        host::require(NEEDS)?;
        if self.systemd {
            host::require(&[(init::SYSTEMD, "systemd"), ("dbus-daemon", "dbus")])?;
        }
        Kernel::get(self.kernel).map(drop)
    }

    /// Runs `command` in the current folder, shows its output as it comes, and returns its status.
    fn run(&self, command: Vec<OsString>) -> Result<u8> {
        self.install()?;
        let kernel = Kernel::get(self.kernel)?;
        let share = self.share.as_ref().map(|folder| {
            fs::canonicalize(folder).with_context(|| format!("cannot share {}", folder.display()))
        });
        let folder = env::current_dir()?;
        let named = command.iter().map(PathBuf::from).chain(self.visible.iter().cloned());
        let needed = [host::checkout().into(), host::target(), host::cache()?, folder.clone()];
        let job = Job {
            kept_in_tmp: entries_of_tmp(needed.into_iter().chain(named)),
            environment: environment(),
            modules: kernel.modules(),
            systemd: self.systemd,
            share: share.transpose()?,
            folder,
            command,
        };
        qemu::run(self, &kernel, &job, Duration::from_secs(self.timeout))
    }
}

/// The entries of `/tmp` that hold any of `paths`.
fn entries_of_tmp(paths: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let entry = |path: PathBuf| {
        let entry = path.ancestors().find(|it| it.parent() == Some(Path::new("/tmp")))?;
        entry.exists().then(|| entry.to_owned())
    };
    let mut entries: Vec<_> = paths.filter_map(entry).collect();
    entries.sort();
    entries.dedup();
    entries
}

fn environment() -> Vec<(OsString, OsString)> {
    // The system's programs come first: version managers' shims take seconds under emulation.
    let path = format!("{}:{}", host::SYSTEM_PATH, env::var("PATH").unwrap_or_default());
    let folders = ["HOME", "CARGO_HOME", "RUSTUP_HOME"].into_iter();
    let folders = folders.filter_map(|name| Some((name.into(), env::var_os(name)?)));
    folders.chain(host::settings()).chain([("PATH".into(), path.into())]).collect()
}

/// In a guest, mounts an empty ext4, which has features that tmpfs lacks, and says where.
pub fn mount_disk() -> Result<&'static Path> {
    let (image, point) = ("/tmp/disk.img", Path::new("/tmp/disk"));
    command!("mkfs.ext4", "-qF", "-O^has_journal", "-i4096", image, "2G").read()?;
    command!("mount", "--mkdir", "-oloop,noinit_itable", image, point).run()?;
    fs::set_permissions(point, fs::Permissions::from_mode(0o1777))?;
    Ok(point)
}
