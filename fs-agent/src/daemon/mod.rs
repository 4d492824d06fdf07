//! The host service: registers runs, has the kernel enforce them, and keeps their events.

#![forbid(unsafe_code)]

mod backups;
mod blobs;
mod caller;
mod compiler;
mod config;
mod confine;
mod control;
mod copies;
mod database;
mod describe;
mod docker;
mod feed;
mod gateway;
mod heartbeat;
mod lost;
mod metrics;
mod outbox;
mod plan;
mod power;
mod privileges;
mod pump;
mod recent;
mod register;
mod registry;
mod request;
mod review;
mod run;
mod server;
mod service;
mod sockets;
mod sweep;
mod target;
mod tighten;
mod view;
mod volumes;
mod workers;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

pub use self::config::Config;
use self::feed::Feed;
use self::registry::Registry;
use self::server::Server;
use self::service::{Door, Service, State};
use self::sockets::Activated;
use self::sweep::Sweep;
use self::workers::blocking;
use crate::backend::bpf::{self, Kernel, StartError};
use crate::cgroup::{CgroupError, Cgroups};
use crate::events::{Pipeline, PipelineError};
use crate::launch::describe;
pub use crate::protocol::CONFIG_PATH;
use crate::protocol::{self, Failure};
use crate::sync::lock;
use crate::{history, sys};

/// The pins are the host's, so there is one daemon whatever its socket is.
const RUNTIME: &str = "/run/fs-agent";
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// However many runs there are, looking at them takes at most a tenth of a processor.
const SWEEP_REST: u32 = 9;
/// A launcher's connection closes a moment before its process has left the cgroup.
const EXIT_TIME: Duration = Duration::from_millis(20);

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why the daemon cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DaemonError {
    /// The configuration is unreadable or wrong.
    #[error("cannot use the configuration in {0:?}")]
    Config(PathBuf, #[source] Cause),
    /// `controller_group` names no group.
    #[error("there is no group {0:?}")]
    NoGroup(String),
    /// Another daemon holds the lock.
    #[error("another daemon is running")]
    Running,
    /// There is no cgroup tree.
    #[error(transparent)]
    Cgroups(#[from] CgroupError),
    /// BPF-LSM is required, or is enforcing for an earlier daemon, and cannot be used.
    #[error("BPF-LSM cannot enforce")]
    Bpf(#[from] StartError),
    /// The run registry is of a later version.
    #[error("cannot use the run registry {0:?}")]
    Registry(PathBuf, #[source] Cause),
    /// The settings for events are wrong, or their threads cannot start.
    #[error(transparent)]
    Events(#[from] PipelineError),
    /// A stored run could not be governed again.
    #[error("cannot take up the stored runs")]
    Recover(#[source] Failure),
    /// A step that needs root, or a free address, failed.
    #[error("cannot {0}")]
    Setup(String, #[source] io::Error),
}

fn at(step: impl Into<String>) -> impl FnOnce(io::Error) -> DaemonError {
    move |error| DaemonError::Setup(step.into(), error)
}

/// Serves until `SIGTERM` or `SIGINT`. Runs stay enforced after that.
///
/// # Errors
/// If it cannot start.
pub fn serve(config: Config) -> Result<(), DaemonError> {
    let mut activated = Activated::take().map_err(at("take over systemd's sockets"))?;
    sockets::make_folder(RUNTIME.as_ref()).map_err(at(format!("make {RUNTIME}")))?;
    let _lock = lock_file(&Path::new(RUNTIME).join("lock"))?;
    // Every connection takes two descriptors, and some runs one.
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    // Starting leaves a large, nearly empty heap, which the kernel would fill up to huge pages.
    _ = rustix::thread::disable_transparent_huge_pages(true);
    sys::memory::share_heap();
    let service = Arc::new(start(config)?);
    sys::memory::trim();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(at("start threads"))?;
    runtime.block_on(listen(&service, &mut activated))?;
    _ = sd_notify::notify(&[NotifyState::Stopping]);
    drop(runtime);
    workers::wait(Duration::from_secs(5));
    service.settle();
    let mut state = service.state();
    state.registry.save();
    if let Some(kernel) = state.kernel.take() {
        kernel.pins.remove_if_unused(&kernel.scopes);
    }
    Ok(())
}

fn lock_file(path: &Path) -> Result<File, DaemonError> {
    let options = File::options().append(true).create(true).clone();
    // Anyone who could open it could lock it.
    let file = std::os::unix::fs::OpenOptionsExt::mode(&mut { options }, 0o600).open(path);
    let file = file.map_err(at(format!("open {}; the daemon needs root", path.display())))?;
    file.try_lock().map_err(|_| DaemonError::Running)?;
    Ok(file)
}

fn start(mut config: Config) -> Result<Service, DaemonError> {
    let group = |name: &String| {
        sys::peer::group_named(name).ok_or_else(|| DaemonError::NoGroup(name.clone()))
    };
    let controller_group = config.controller_group.as_ref().map(group).transpose()?;
    config.events.group = controller_group.map(rustix::fs::Gid::as_raw);
    let cgroups = Cgroups::find()?;
    let (mut kernel, no_bpf) = match Kernel::start(&cgroups, RUNTIME.as_ref()) {
        Ok(kernel) => (Some(kernel), None),
        Err(error) if config.require_bpf || bpf::is_pinned() => return Err(error.into()),
        Err(error) => (None, Some(describe(&error))),
    };
    let boot =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(at("read the boot's id"))?;
    let instance = kernel.as_ref().map_or(0, |kernel| kernel.scopes.instance());
    let registry = Registry::open(&config.registry, format!("{}/{instance}", boot.trim()).into())?;
    let (pipeline, checkpoint) = Pipeline::start(config.events.clone())?;
    let feed = kernel.as_mut().map(|kernel| Feed::resume(kernel, checkpoint)).unwrap_or_default();
    let state = Mutex::new(State { registry, kernel, feed });
    let (compiler, history) = (compiler::Compiler::default(), history::Cache::in_memory());
    let service =
        Service { config, controller_group, cgroups, compiler, history, no_bpf, state, pipeline };
    service.recover(RUNTIME.as_ref()).map_err(DaemonError::Recover)?;
    Ok(service)
}

async fn listen(service: &Arc<Service>, activated: &mut Activated) -> Result<(), DaemonError> {
    let [mut term, mut interrupt] = [
        signal(SignalKind::terminate()).map_err(at("catch signals"))?,
        signal(SignalKind::interrupt()).map_err(at("catch signals"))?,
    ];
    if let Some(address) = service.config.metrics_listen {
        match tokio::net::TcpListener::bind(address).await {
            Ok(listener) => drop(tokio::spawn(metrics::serve(listener, Arc::clone(service)))),
            Err(error) => tracing::error!("no metrics are served on {address}: {error}"),
        }
    }
    pump::start(service).map_err(at("start threads"))?;
    let (server, socket) = (Server::new(Arc::clone(service)), protocol::socket());
    mark_bpf_required(&socket, service.config.require_bpf);
    for (path, door) in [(protocol::events_socket(&socket), Door::Events), (socket, Door::Main)] {
        let listener =
            activated.listen(&path).map_err(at(format!("listen on {}", path.display())))?;
        tokio::spawn(Arc::clone(&server).listen(listener, door));
    }
    tokio::spawn(sweep(Arc::clone(service), server));
    if let Some(period) = sd_notify::watchdog_enabled() {
        tokio::spawn(watchdog(Arc::clone(service), period / 4));
    }

    let status = match &service.no_bpf {
        None => "ready: BPF-LSM enforces, as a refusal has shown".into(),
        Some(reason) => {
            format!("ready for Landlock launchers only, since BPF-LSM cannot enforce: {reason}")
        }
    };
    tracing::info!("{status}");
    _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&status)]);
    tokio::select! {
        _ = term.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

/// Tells launchers, also while the daemon is down, whether they may fall back on Landlock.
fn mark_bpf_required(socket: &Path, is_required: bool) {
    let marker = protocol::bpf_marker(socket);
    let mark = || socket.parent().map_or(Ok(()), sockets::make_folder).and(fs::write(&marker, ""));
    if !is_required {
        _ = fs::remove_file(&marker);
    } else if let Err(error) = mark() {
        tracing::error!(
            "cannot make {}, which tells launchers of require_bpf: {error}",
            marker.display()
        );
    }
}

async fn sweep(service: Arc<Service>, server: Arc<Server>) {
    let sweep = Arc::new(Mutex::new(Sweep::default()));
    loop {
        if timeout(SWEEP_PERIOD, server.launcher_left.notified()).await.is_ok() {
            sleep(EXIT_TIME).await;
        }
        let (sweep, service) = (Arc::clone(&sweep), Arc::clone(&service));
        let spent = blocking(move || lock(&sweep).run(&service)).await;
        sleep(spent.unwrap_or_default() * SWEEP_REST).await;
    }
}

/// Tells systemd that all is well for as long as the shared state can be had.
async fn watchdog(service: Arc<Service>, period: Duration) {
    loop {
        let service = Arc::clone(&service);
        if blocking(move || !service.state.is_poisoned() && service.state.lock().is_ok()).await
            == Ok(true)
        {
            _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        sleep(period).await;
    }
}
