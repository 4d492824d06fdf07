//! `fs-agent daemon`: the host service.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use tracing::Level;

use crate::daemon::{self, Config};

/// Enforces registered runs with BPF-LSM and keeps their events. It needs root.
///
/// Where BPF-LSM cannot enforce, it says why and serves Landlock launchers. Runs stay enforced
/// after it has stopped.
#[derive(Debug, Args)]
#[command(after_help = "Example:\n  fs-agent daemon --require-bpf")]
pub(super) struct DaemonArgs {
    /// The settings [default: /etc/fs-agent/daemon.toml, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Stop with status 1 where BPF-LSM cannot enforce
    #[arg(long)]
    require_bpf: bool,
    /// How much to say on stderr: error, warn, info or debug
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

impl DaemonArgs {
    pub(super) fn run(self) -> ExitCode {
        let log =
            tracing_subscriber::fmt().with_max_level(self.log_level).with_writer(std::io::stderr);
        // journald adds the time.
        log.without_time().with_target(false).init();
        let served = Config::load(self.config.as_deref()).and_then(|config| {
            daemon::serve(Config { require_bpf: config.require_bpf || self.require_bpf, ..config })
        });
        served.map_or_else(
            |error| {
                eprintln!("fs-agent: {}", crate::launch::describe(&error));
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        )
    }
}
