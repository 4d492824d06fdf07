//! The developer's machine: its folders and the packages that tasks need on it.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use crate::process::{Run, command};

/// Where administrators' tools are, which an ordinary user's `PATH` may leave out.
pub const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// The top of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    checkout().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// This program, by a name that still works after cargo has replaced its file.
pub fn this_program() -> PathBuf {
    format!("/proc/{}/exe", std::process::id()).into()
}

/// The variables that follow a command into a guest or to another user.
pub fn settings() -> Vec<(OsString, OsString)> {
    let is_setting =
        |name: &str| name == "CI" || name.starts_with("FS_AGENT_") || name.starts_with("RUST_");
    let settings = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting));
    settings.chain([("LANG".into(), "C.UTF-8".into())]).collect()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The folder for downloads, which all checkouts share.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    let folder = base.join("fs-agent-xtask");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// The cache's folder `name`, which `fill` makes on first use. An interrupted attempt is redone.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache()?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let folder = cache.join(name);
    let complete = folder.join(".complete");
    if !complete.exists() {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fill(&folder)?;
        File::create(complete)?;
    }
    Ok(folder)
}

/// Finds a program on `PATH` or in the system's folders, or a file by its absolute path.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH));
    folders.map(|folder| folder.join(program)).find(|file| file.exists())
}

/// A program or file, and the Debian package that has it.
pub type Need = (&'static str, &'static str);

/// Installs what is missing of `needs`, or says how to.
pub fn require(needs: &[Need]) -> Result<()> {
    let (files, mut packages): (Vec<_>, Vec<_>) =
        needs.iter().copied().filter(|(file, _)| find(file).is_none()).unzip();
    if files.is_empty() {
        return Ok(());
    }
    packages.sort_unstable();
    packages.dedup();
    ensure!(
        is_root() && find("apt-get").is_some(),
        "missing {}; on Debian 12, run\n    sudo apt-get install --no-install-recommends {}",
        files.join(", "),
        packages.join(" ")
    );
    refresh_package_lists();
    eprintln!("installing {}", packages.join(" "));
    command!("apt-get", "install", "-qqy", "--no-install-recommends", "-oDPkg::Lock::Timeout=300")
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .read()
        .map(drop)
}

/// Brings apt's lists up to date, once, if this user may.
pub fn refresh_package_lists() {
    static DONE: OnceLock<()> = OnceLock::new();
    DONE.get_or_init(|| {
        // One unreachable third-party source fails the command, yet Debian's lists have arrived.
        if is_root()
            && let Err(error) = command!("apt-get", "update", "-qq").read()
        {
            eprintln!("warning: {error:#}");
        }
    });
}

/// A download that gives up: behind a firewall that drops packets, rustup waits for ever.
pub fn download(program: &str) -> Command {
    let mut download = command!("timeout", "300", program);
    download.stdin(Stdio::null());
    download
}

/// Installs `name=version` from conda-forge into the cache, and returns its prefix.
pub fn conda_package(package: &str) -> Result<PathBuf> {
    cached(&package.replace('=', "-"), |prefix| {
        download("micromamba")
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"])
            .args([package, "--prefix"])
            .arg(prefix)
            .run()
    })
}

/// Installs `name@version` from npm into the cache, and returns the folder of its programs.
pub fn npm_package(package: &str) -> Result<PathBuf> {
    require(&[("npm", "npm")])?;
    let root = cached(&package.trim_start_matches('@').replace(['/', '@'], "-"), |root| {
        let mut npm = download("npm");
        npm.args(["install", "--ignore-scripts", "--no-audit", package, "--prefix"]).arg(root);
        npm.read().map(drop)
    })?;
    Ok(root.join("node_modules/.bin"))
}
