//! Building the workspace, and finding what was built.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::host;
use crate::process::command;

/// Selects the suites with `test = false` too, which `--tests` and `--all-targets` leave out.
pub const EVERY_SUITE: &str = "--test=*";

pub struct Executable {
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package.
    pub package: PathBuf,
    pub is_test: bool,
    /// Whether it is a test target of its own, rather than a crate's unit tests.
    pub is_suite: bool,
}

/// A cargo command at the top of the checkout.
pub fn command(subcommand: &str) -> Command {
    let mut cargo = command!("cargo", subcommand);
    cargo.current_dir(host::checkout());
    hide_own_package(&mut cargo);
    cargo
}

/// `cargo run` describes xtask in variables, and build scripts that watch them would run again.
pub fn hide_own_package(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        let is_ours = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].into_iter().any(is_ours) {
            command.env_remove(name);
        }
    }
}

/// Runs a cargo command that builds, and lists the executables.
fn executables(subcommand: &str, flags: &[&str]) -> Result<Vec<Executable>> {
    let mut cargo = command(subcommand);
    cargo.args(["--locked", "--message-format=json-render-diagnostics"]).args(flags);
    cargo.stderr(Stdio::inherit());
    let output = cargo.output().context("cannot start cargo")?;
    ensure!(output.status.success(), "the build failed");
    let executable = |message: Value| {
        Some(Executable {
            name: message["target"]["name"].as_str()?.into(),
            path: message["executable"].as_str()?.into(),
            package: PathBuf::from(message["manifest_path"].as_str()?).parent()?.into(),
            is_test: message["profile"]["test"] == true,
            is_suite: message["target"]["kind"][0] == "test",
        })
    };
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    Ok(messages.collect::<Result<Vec<Value>, _>>()?.into_iter().filter_map(executable).collect())
}

/// The path of the program `name`.
pub fn program(executables: &[Executable], name: &str) -> Result<PathBuf> {
    let found = executables.iter().find(|it| it.name == name && !it.is_test);
    Ok(found.with_context(|| format!("cargo did not build {name}"))?.path.clone())
}

/// Builds every program and test of the workspace.
pub fn build_tests() -> Result<Vec<Executable>> {
    let mut all = executables("build", &["--workspace", "--bins", "--tests"])?;
    all.extend(executables("build", &["--workspace", "--quiet", EVERY_SUITE])?);
    all.sort_by(|a, b| (a.is_suite, &a.path).cmp(&(b.is_suite, &b.path)));
    all.dedup_by(|a, b| a.path == b.path);
    Ok(all)
}

/// Builds only the fs-agent binary. `flags` choose the profile and, by package, the features.
pub fn build_agent(flags: &[&str]) -> Result<PathBuf> {
    program(&executables("build", &[&["--bin=fs-agent"], flags].concat())?, "fs-agent")
}

/// Builds the binary that is shipped, which needs no libraries.
pub fn build_static_agent(target_flag: Option<&str>) -> Result<PathBuf> {
    let flags = [
        "--profile=shipped",
        "--package=fs-agent",
        "--bin=fs-agent",
        "--",
        "-Ctarget-feature=+crt-static",
    ];
    program(&executables("rustc", &[target_flag.as_slice(), &flags].concat())?, "fs-agent")
}
