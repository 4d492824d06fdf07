//! Builds, tests and measures fs-agent.

mod bench;
mod cargo;
mod daemon;
mod demo;
mod dist;
mod ebpf;
mod host;
mod process;
mod test;
mod vm;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests and measures fs-agent.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the eBPF programs into fs-agent/bpf/fs-ebpf.o
    BuildEbpf(ebpf::Options),
    /// Run every check and test, here and in guests
    Test(test::Options),
    /// Run a script in the example project and show what is refused
    Demo(demo::Options),
    /// Build a static binary and a Debian package into target/dist
    Dist,
    /// Measure fs-agent beside its peers
    Bench(bench::Options),
    /// Run a command as root in a throw-away guest that sees this machine's files
    Vm(vm::Options),
    /// The guest's end of `vm`
    #[command(hide = true)]
    Supervise,
    /// The other user's or the guest's end of `test`
    #[command(hide = true)]
    RunPlan { folder: PathBuf },
    /// The guest's end of `bench`
    #[command(hide = true)]
    Count { folder: PathBuf },
    /// The sandbox's end of `bench`
    #[command(hide = true, subcommand)]
    Probe(bench::probe::Probe),
}

fn main() -> ExitCode {
    dispatch().unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}

fn dispatch() -> Result<ExitCode> {
    // The kernel and cargo start this program with arguments of their own choosing.
    if vm::init::is_wanted() {
        match vm::init::boot()? {}
    }
    if ebpf::wrapper::is_wanted() {
        match ebpf::wrapper::exec_rustc()? {}
    }
    match Task::parse() {
        Task::BuildEbpf(options) => ebpf::run(&options)?,
        Task::Test(options) => return test::run(&options),
        Task::RunPlan { folder } => test::plan::run_delegated(&folder)?,
        Task::Bench(options) => bench::run(&options)?,
        Task::Count { folder } => bench::kernel::count(&folder)?,
        Task::Probe(probe) => bench::probe::run(&probe)?,
        Task::Demo(options) => demo::run(&options)?,
        Task::Dist => dist::run()?,
        Task::Vm(options) => return vm::run(options),
        Task::Supervise => vm::supervisor::run()?,
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_that_the_manual_shows_parses() {
        let pages = host::checkout().join("docs").read_dir().unwrap().map(|it| it.unwrap().path());
        let pages = pages.chain([host::checkout().join("README.md")]);
        let text: String = pages.map(|page| std::fs::read_to_string(page).unwrap()).collect();
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with("cargo xtask ")).collect();
        assert!(!lines.is_empty());
        for line in lines {
            let words = line.split_whitespace().skip(1).take_while(|word| *word != "#");
            Task::try_parse_from(words).unwrap_or_else(|error| panic!("{line}\n{error}"));
        }
    }
}
