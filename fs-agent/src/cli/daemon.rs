//! `fs-agent daemon`: the host service.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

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
        let to_journald = is_stderr_journald();
        let log = tracing_subscriber::fmt().with_max_level(self.log_level);
        // journald adds the time.
        let log = log.without_time().with_target(false).with_level(!to_journald);
        log.with_writer(Stderr { to_journald }).init();
        let served = Config::load(self.config.as_deref()).and_then(|config| {
            daemon::serve(Config { require_bpf: config.require_bpf || self.require_bpf, ..config })
        });
        served.map_or_else(
            |error| {
                let message = format!("fs-agent: {}\n", crate::launch::describe(&error));
                _ = Stderr { to_journald }.at(Level::ERROR).write_all(message.as_bytes());
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        )
    }
}

/// systemd gives the device and inode of the stream that it has connected to journald.
fn is_stderr_journald() -> bool {
    let own =
        rustix::fs::fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}

#[derive(Clone, Copy)]
struct Stderr {
    to_journald: bool,
}

/// Writes one whole message to stderr, with this before each of its lines.
struct Prefixed(&'static str);

impl Stderr {
    /// journald takes a line's priority from such a prefix; see sd-daemon(3).
    fn at(self, level: Level) -> Prefixed {
        Prefixed(match level {
            _ if !self.to_journald => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        })
    }
}

impl MakeWriter<'_> for Stderr {
    type Writer = Prefixed;

    fn make_writer(&self) -> Prefixed {
        self.at(Level::INFO)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Prefixed {
        self.at(*event.level())
    }
}

impl Write for Prefixed {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let lines = message.split_inclusive(|&byte| byte == b'\n');
        let text = lines.flat_map(|line| [self.0.as_bytes(), line]).collect::<Vec<_>>().concat();
        // A log on a full disk must not stop the daemon, and there is nowhere else to say so.
        _ = io::stderr().write_all(&text);
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
