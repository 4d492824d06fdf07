//! The other sandboxes, each from its own package and with the rules nearest to the small policy.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::contender::Contender;
use super::{Kit, tree};
use crate::host;
use crate::process::{Run, command};

const SANDLOCK: &str = "0.9.0";
const SANDBOX_RUNTIME: &str = "0.0.84";

pub fn apparmor(kit: &Kit, workspace: &Path) -> Result<Contender> {
    let profile = kit.0.join("apparmor-profile");
    let denied = format!("{}/{{,**/}}{{.env,*.key,*.pem}}", workspace.display());
    let text = format!("profile bench {{\n /{{,**}} rwlkmix,\n deny {denied} rwlkm,\n}}\n");
    tree::put(&profile, &text)?;
    command!("apparmor_parser", "--quiet", "--replace", "--skip-cache", profile).read()?;
    let prefix = command!("aa-exec", "--profile=bench", "--");
    Contender::new("AppArmor, 3 globs", &prefix, workspace).proven()
}

/// Landlock cannot deny a name, so it only grants the workspace, and what starts the probe.
pub fn landlock(kit: &Kit, workspace: &Path) -> Contender {
    let prefix = command!(kit.xtask(), "probe", "landlock", workspace, kit.0, "/usr", "/dev", "--");
    Contender::new("Landlock, one rule on the workspace", &prefix, workspace)
}

pub fn bubblewrap(workspace: &Path) -> Result<Contender> {
    host::require(&[("bwrap", "bubblewrap")])?;
    let mut prefix = command!("bwrap", "--ro-bind", "/", "/", "--dev", "/dev");
    prefix.arg("--bind").args([workspace, workspace]).arg("--");
    Ok(Contender::new("bubblewrap, no rules", &prefix, workspace))
}

pub fn sandlock(workspace: &Path) -> Result<Contender> {
    let root = host::cached(&format!("sandlock-{SANDLOCK}"), |root| {
        command!("cargo", "install", "sandlock-cli", "--version", SANDLOCK, "--root", root).run()
    })?;
    let mut prefix = command!(root.join("bin/sandlock"), "run", "--fs-read=/", "--fs-write=/dev");
    prefix.arg("--fs-write").arg(workspace).arg("--fs-write").arg(std::env::temp_dir());
    prefix.arg("--fs-deny").arg(workspace.join(tree::SECRET)).arg("--");
    Contender::new("sandlock, one literal deny", &prefix, workspace).proven()
}

pub fn sandbox_runtime(kit: &Kit, workspace: &Path) -> Result<Contender> {
    host::require(&[("bwrap", "bubblewrap"), ("socat", "socat"), ("rg", "ripgrep"), NPM])?;
    let programs = host::npm_package(&format!("@anthropic-ai/sandbox-runtime@{SANDBOX_RUNTIME}"))?;
    let denied = ["**/.env", "**/*.key", "**/*.pem"];
    let settings = json!({
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": denied, "allowWrite": ["."], "denyWrite": []},
    });
    let file = kit.0.join("sandbox-runtime.json");
    tree::put(&file, &settings.to_string())?;
    let prefix = command!(node_22()?, programs.join("srt"), "--settings", file, "--");
    Contender::new("sandbox-runtime, 3 globs", &prefix, workspace).proven()
}

pub const NPM: host::Need = ("npm", "npm");

fn node_22() -> Result<PathBuf> {
    let check = "process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)";
    if command!("node", "--eval", check).read().is_ok() {
        return Ok("node".into());
    }
    Ok(host::conda_package("nodejs=22")?.join("bin/node"))
}
