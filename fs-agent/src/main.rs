//! The `fs-agent` command.

fn main() -> std::process::ExitCode {
    fs_agent::git::front::main().unwrap_or_else(fs_agent::cli::main)
}
