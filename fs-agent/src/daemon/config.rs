//! The daemon's settings.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use super::DaemonError;
use crate::events::{self, Label};
use crate::protocol::CONFIG_PATH;

/// What an operator can set.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Stop where BPF-LSM cannot enforce, instead of serving Landlock launchers.
    pub require_bpf: bool,
    /// The members of this group may register runs and read the event log.
    pub controller_group: Option<String>,
    /// These users may register runs too.
    pub controller_uids: Vec<u32>,
    /// The runs that one ordinary user may have at a time.
    pub runs_per_user: usize,
    /// The connections that one user, or one run, may have at a time.
    pub connections_per_user: usize,
    /// The projects whose runs may start although git holds copies of denied files.
    pub allow_git_history: Vec<Label>,
    /// The projects whose containers may be privileged or hold Docker's socket.
    pub allow_docker_socket: Vec<Label>,
    /// Where Docker listens.
    pub docker_socket: PathBuf,
    /// The run registry's file.
    pub registry: PathBuf,
    /// Where to serve Prometheus metrics.
    pub metrics_listen: Option<SocketAddr>,
    /// The event log and its delivery.
    pub events: events::Config,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            require_bpf: false,
            controller_group: None,
            controller_uids: Vec::new(),
            runs_per_user: 256,
            connections_per_user: 512,
            allow_git_history: Vec::new(),
            allow_docker_socket: Vec::new(),
            docker_socket: "/run/docker.sock".into(),
            registry: "/var/lib/fs-agent/runs.db".into(),
            metrics_listen: None,
            events: events::Config::default(),
        }
    }
}

impl Config {
    /// Reads `path`, or the usual file if there is one.
    ///
    /// # Errors
    /// If the file cannot be read, or holds an unknown key or a bad value.
    pub fn load(path: Option<&Path>) -> Result<Self, DaemonError> {
        let file = path.unwrap_or(Path::new(CONFIG_PATH));
        match fs::read_to_string(file) {
            Ok(text) => toml::from_str(&text)
                .map_err(|error| DaemonError::Config(file.into(), error.into())),
            Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_none() => {
                Ok(Self::default())
            }
            Err(error) => Err(DaemonError::Config(file.into(), error.into())),
        }
    }
}
