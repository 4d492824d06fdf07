//! A git that can write reftables and incremental multi-pack indexes, for the tests that read them.
//! Debian 12's is too old, so the next release's is built from its source.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host;
use crate::process::{Run, command};

const OLDEST: [u32; 2] = [2, 47];
const RELEASE: &str = "trixie";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// The tests need only local repositories.
#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "CFLAGS=-O0", "NO_CURL=1", "NO_EXPAT=1", "NO_GETTEXT=1", "NO_OPENSSL=1", "NO_PERL=1", "NO_TCLTK=1",
];

/// The folder to put first on `PATH`, unless the git that is there will do.
pub fn recent() -> Result<Option<PathBuf>> {
    host::require(&[("git", "git")])?;
    let version = command!("git", "version").read()?;
    let numbers = version.split([' ', '.']).filter_map(|word| word.parse::<u32>().ok());
    if numbers.ge(OLDEST) {
        return Ok(None);
    }
    let needs = [("make", "make"), ("xz", "xz-utils"), ("/usr/include/zlib.h", "zlib1g-dev")];
    let prefix = host::cached(&format!("git-{RELEASE}"), |prefix| {
        host::require(&needs)?;
        eprintln!("building git from Debian {RELEASE}'s source");
        let scratch = tempfile::tempdir()?;
        let archive = download(scratch.path()).context("cannot fetch git's source with apt")?;
        command!("tar", "--extract", "--strip-components=1", "--file", archive)
            .current_dir(&scratch)
            .run()?;
        let jobs = format!("--jobs={}", std::thread::available_parallelism()?);
        let prefix = format!("prefix={}", prefix.display());
        command!("make", jobs, prefix, "install")
            .args(OPTIONS)
            .current_dir(&scratch)
            .read()
            .map(drop)
    })?;
    Ok(Some(prefix.join("bin")))
}

/// Fetches the source from this machine's own mirror, with package lists that live in `folder`.
fn download(folder: &Path) -> Result<PathBuf> {
    host::refresh_package_lists();
    let mirrors =
        command!("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").read()?;
    let mirror = mirrors.lines().next().context("apt has no mirror of Debian")?;
    let list = folder.join("sources.list");
    fs::write(&list, format!("deb-src [signed-by={KEYRING}] {mirror} {RELEASE} main\n"))?;
    fs::create_dir_all(folder.join("lists/partial"))?;
    for words in [&["update"][..], &["source", "--download-only", "git"]] {
        command!("apt-get", "-qq", "-oDir::Etc::SourceParts=-", "-oDir::Cache=.")
            .arg(format!("-oDir::Etc::SourceList={}", list.display()))
            .arg(format!("-oDir::State::Lists={}", folder.join("lists").display()))
            .args(words)
            .current_dir(folder)
            .read()?;
    }
    let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files.find(|file| file.to_string_lossy().ends_with(".orig.tar.xz")).context("no archive came")
}
