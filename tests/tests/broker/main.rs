//! What is particular to the Landlock backend: its broker, its launcher and its variants.

mod behaviour;
mod death;
mod drop_in;
mod execs;
mod launcher;
mod limits;
mod nested;
mod only;
mod races;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use bstr::ByteSlice;
use fs_tests::{Project, agent, install};
use serde_json::{Value, json};

fn deny_env() -> Value {
    json!({"deny": ["**/.env"]})
}

/// Writes a file where a run may read and execute it.
fn put(project: &Project, name: &str, text: &str) -> PathBuf {
    let path = project.beside(name);
    fs::write(&path, text).unwrap();
    path
}

/// Builds a static C program.
fn compile(project: &Project, name: &str, source: &str) -> String {
    let (source, program) = (put(project, &format!("{name}.c"), source), project.beside(name));
    project.sh(&format!("cc -static -pthread -o {} {}", program.display(), source.display()));
    program.to_str().unwrap().into()
}

/// A copy of the binary that a run may execute.
fn reachable_agent(project: &Project) -> String {
    let copy = project.beside("fs-agent");
    install(&agent(), &copy);
    copy.to_str().unwrap().into()
}

/// `fs-agent run` with exactly these further words.
fn run(project: &Project, words: &[&str]) -> Command {
    let mut command = Command::new(agent());
    command.arg("run").args(words).current_dir(project.root()).env("HOME", project.beside("home"));
    command
}

/// `command`, with its folder and environment, as the arguments of `wrapper`.
fn under(wrapper: &str, command: &Command) -> Command {
    let mut outer = Command::new(wrapper);
    outer.arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer.current_dir(command.get_current_dir().unwrap());
    outer
}

/// The status, standard output and standard error.
fn results(command: &mut Command) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), stdout.to_str_lossy().into(), stderr.to_str_lossy().into())
}

/// The output of a command that has to succeed.
#[track_caller]
fn output(mut command: Command) -> String {
    let (status, stdout, stderr) = results(&mut command);
    assert_eq!(status, Some(0), "{stdout}{stderr}");
    stdout
}

/// The parent of a process.
fn parent_of(process: i64) -> i64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap().parse().unwrap()
}
