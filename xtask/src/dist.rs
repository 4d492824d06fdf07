//! `cargo xtask dist`: a static binary under each of its names, and a Debian package.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use object::{Object, ObjectSection};

use crate::process::{Run, command};
use crate::{cargo, host};

/// Started under one of these names, the binary is Temporality's launcher.
const LAUNCHERS: [&str; 2] = ["temporality-landlock", "landlock-launcher"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Dist {
    pub agent: PathBuf,
    pub package: PathBuf,
}

pub fn run() -> Result<()> {
    let Dist { agent, package } = build()?;
    println!("{}, also as {}", agent.display(), LAUNCHERS.join(" and "));
    println!("{}", package.display());
    Ok(())
}

pub fn build() -> Result<Dist> {
    host::require(&[("dpkg-deb", "dpkg")])?;
    let built = build_static()?;
    let folder = host::target().join("dist");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let agent = folder.join("fs-agent");
    fs::copy(built, &agent)?;
    // Not symbolic links, so that one of them alone can be copied or mounted into an image.
    for name in LAUNCHERS {
        fs::hard_link(&agent, folder.join(name))?;
    }
    Ok(Dist { package: package(&agent, &folder)?, agent })
}

/// Links against musl where its target and C compiler are installed, and otherwise glibc.
pub fn build_static() -> Result<PathBuf> {
    let musl = format!("--target={}-unknown-linux-musl", std::env::consts::ARCH);
    let libraries = command!("rustc", "--print=target-libdir", musl).read()?;
    let has_musl = Path::new(&libraries).exists() && host::find("musl-gcc").is_some();
    let agent = cargo::build_static_agent(has_musl.then_some(&musl))?;

    let bytes = fs::read(&agent)?;
    let has_loader = object::File::parse(&*bytes)?.sections().any(|it| it.name() == Ok(".interp"));
    ensure!(!has_loader, "{} is not static", agent.display());
    Ok(agent)
}

/// Has the binary write its man pages and completions where Debian looks for them.
fn add_manual(agent: &Path, share: &Path) -> Result<()> {
    command!(agent, "man", share.join("man/man1")).run()?;
    command!("gzip", "-9n", "--recursive", share.join("man")).run()?;
    for (shell, folder, name) in [
        ("bash", "bash-completion/completions", "fs-agent"),
        ("zsh", "zsh/vendor-completions", "_fs-agent"),
        ("fish", "fish/vendor_completions.d", "fs-agent.fish"),
    ] {
        let script = command!(agent, "completions", shell).read()?;
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(name), script + "\n")?;
    }
    Ok(())
}

/// Packs `packaging/root` with the binary, and the maintainer scripts of `packaging/debian`.
fn package(agent: &Path, folder: &Path) -> Result<PathBuf> {
    let stage = tempfile::tempdir()?;
    let root = stage.path();
    let packaging = host::checkout().join("packaging");
    command!("cp", "--recursive", packaging.join("root/."), root).run()?;
    command!("cp", "--recursive", packaging.join("debian"), root.join("DEBIAN")).run()?;
    // A container that mounts this folder sees an upgrade, as one that mounts the file would not.
    command!("install", "-D", agent, root.join("usr/lib/fs-agent/fs-agent")).run()?;
    fs::create_dir_all(root.join("usr/bin"))?;
    symlink("../lib/fs-agent/fs-agent", root.join("usr/bin/fs-agent"))?;
    for name in LAUNCHERS {
        symlink("fs-agent", root.join("usr/lib/fs-agent").join(name))?;
    }
    add_manual(agent, &root.join("usr/share"))?;
    let documents = root.join("usr/share/doc/fs-agent");
    fs::create_dir_all(&documents)?;
    command!("cp", "--recursive", "LICENSE-MIT", "LICENSE-APACHE", "docs/.", documents)
        .current_dir(host::checkout())
        .run()?;

    let settings =
        command!("find", "etc", "-type", "f", "-printf", "/%p\n").current_dir(root).read()?;
    fs::write(root.join("DEBIAN/conffiles"), settings + "\n")?;
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let control = fs::read_to_string(root.join("DEBIAN/control"))?;
    let control = format!("{control}Version: {VERSION}\nArchitecture: {architecture}\n");
    fs::write(root.join("DEBIAN/control"), control)?;
    // Whatever the builder's umask.
    command!("chmod", "--recursive", "u=rwX,go=rX", root).run()?;

    let package = folder.join(format!("fs-agent_{VERSION}_{architecture}.deb"));
    command!("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", root, package).read()?;
    Ok(package)
}
