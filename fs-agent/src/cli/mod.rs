//! The command line: one module per command.

#![forbid(unsafe_code)]

mod check;
mod daemon;
mod doctor;
mod drop_in;
mod events;
mod image;
mod init;
mod manual;
mod policy;
pub mod policy_args;
mod run;
mod runs;
mod task;
mod unprotect;
mod why;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Holds a command to a policy of read, write and deny globs.
#[derive(Debug, Parser)]
#[command(name = "fs-agent", version)]
#[command(after_help = "Examples:
  fs-agent run --deny .env --protect .git -- cargo test
  fs-agent init && fs-agent run -- npm test
  fs-agent doctor")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Init(init::InitArgs),
    Run(run::RunArgs),
    Why(why::WhyArgs),
    Doctor(doctor::DoctorArgs),
    Check(check::Check),
    Policy(policy::PolicyCommand),
    Daemon(daemon::DaemonArgs),
    #[command(flatten)]
    Runs(runs::RunsCommand),
    Events(events::EventsArgs),
    Task(task::TaskCommand),
    #[command(flatten)]
    Manual(manual::ManualCommand),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if let Some(code) = drop_in::main().or_else(run::main) {
        return code;
    }
    match Arguments::parse().command {
        Command::Check(check) => check.run(),
        Command::Policy(policy) => policy.run(),
        Command::Events(events) => events.run(),
        Command::Daemon(daemon) => daemon.run(),
        Command::Runs(runs) => runs.run(),
        Command::Task(task) => task.run(),
        Command::Run(run) => run.run(),
        Command::Init(init) => init.run(),
        Command::Why(why) => why.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Manual(manual) => manual.run(),
    }
}
