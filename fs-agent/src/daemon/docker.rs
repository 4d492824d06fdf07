//! The questions that the daemon asks Docker.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bstr::ByteSlice;
use rustix::fs::{Stat, fstat, stat};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::view;
use super::volumes::Volume;
use crate::cgroup::CgroupName;
use crate::protocol::{Code, Failure};

const PATIENCE: Duration = Duration::from_secs(30);
const CONTAINERD: &str = "/run/containerd/containerd.sock";

#[derive(Clone, Copy)]
pub struct Docker<'a>(pub &'a Path);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    pub id: String,
    state: State,
    host_config: HostConfig,
    mounts: Vec<Mount>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    running: bool,
    pid: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig {
    privileged: bool,
    cap_add: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Mount {
    source: PathBuf,
    destination: PathBuf,
    /// Only a volume has these.
    name: Option<String>,
    driver: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NamedVolume {
    options: Option<HashMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    cgroup_driver: String,
}

impl<'a> Docker<'a> {
    /// The sockets through which any container can be started.
    pub fn sockets(self) -> [&'a Path; 2] {
        [self.0, CONTAINERD.as_ref()]
    }

    /// The container with this name or id, if there is one.
    pub fn container(self, name: &str) -> Result<Option<Container>, Failure> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !name.bytes().all(is_plain)
        {
            return Err(Code::Invalid.saying(format!("{name:?} is not a container's name or id")));
        }
        self.get(&format!("/containers/{name}/json"))
    }

    /// Gives each volume that is a bind of a folder that folder as its source. Docker names its
    /// own mount point, which is empty while no container uses the volume.
    pub fn follow_volumes(self, container: &mut Container) -> Result<(), Failure> {
        for mount in &mut container.mounts {
            let (Some(name), Some("local")) = (&mount.name, mount.driver.as_deref()) else {
                continue;
            };
            let volume = self.get::<NamedVolume>(&format!("/volumes/{name}"))?;
            let mut options = volume.and_then(|volume| volume.options).unwrap_or_default();
            let flags = options.remove("o").unwrap_or_default();
            if let Some(folder) = options.remove("device")
                && flags.split(',').any(|flag| matches!(flag, "bind" | "rbind"))
            {
                mount.source = folder.into();
            }
        }
        Ok(())
    }

    /// Whether `--cgroup-parent` takes a slice's name, not a path.
    pub fn uses_slices(self) -> Result<bool, Failure> {
        Ok(self.get::<Info>("/info")?.is_some_and(|info| info.cgroup_driver == "systemd"))
    }

    fn get<T: DeserializeOwned>(self, path: &str) -> Result<Option<T>, Failure> {
        let exchange = || -> io::Result<_> {
            let mut stream = UnixStream::connect(self.0)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            // With HTTP/1.0 the body is not chunked, and ends when the connection does.
            stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: docker\r\n\r\n").as_bytes())?;
            let mut response = Vec::new();
            stream.read_to_end(&mut response)?;
            let (head, body) =
                response.split_once_str("\r\n\r\n").ok_or(io::ErrorKind::InvalidData)?;
            match head.fields().nth(1) {
                Some(b"200") => Ok(Some(serde_json::from_slice(body)?)),
                Some(b"404") => Ok(None),
                _ => Err(io::Error::other(crate::text::escaped(body.trim()).to_string())),
            }
        };
        exchange().map_err(|error| {
            Code::Internal.saying(format!("cannot ask Docker at {}: {error}", self.0.display()))
        })
    }
}

impl Container {
    /// Its first process, once its mounts are complete.
    pub fn pid(&self) -> Option<u32> {
        Some(self.state.pid).filter(|&pid| self.state.running && pid != 0)
    }

    /// If `path` in the container is in a bind mount or a volume: the host's name for it, and that
    /// volume followed by those inside it.
    pub fn source_of(&self, path: &Path) -> Option<(PathBuf, Vec<Volume>)> {
        let holding = self.mounts.iter().filter(|mount| path.starts_with(&mount.destination));
        let holder = holding.max_by_key(|mount| mount.destination.as_os_str().len())?;
        let rest = path.strip_prefix(&holder.destination).ok()?;
        let is_inside = |mount: &&Mount| {
            mount.destination.starts_with(&holder.destination) && mount.source.is_absolute()
        };
        let mut mounts: Vec<_> = self.mounts.iter().filter(is_inside).collect();
        mounts.sort_by_key(|mount| &mount.destination);
        let volumes = mounts.into_iter().map(|Mount { source, destination, .. }| Volume {
            source: source.as_path().into(),
            destination: destination.as_path().into(),
        });
        holder.source.is_absolute().then(|| (holder.source.join(rest), volumes.collect()))
    }

    /// What makes it as strong as the host's root, if anything does. `root` is its `/`.
    pub fn root_power(&self, docker: Docker<'_>, root: BorrowedFd<'_>) -> Option<&'static str> {
        let mut added = self.host_config.cap_add.iter().flatten().map(|name| name.to_uppercase());
        let strong = |name: String| {
            matches!(
                name.trim_start_matches("CAP_"),
                "ALL" | "SYS_ADMIN" | "SYS_MODULE" | "SYS_RAWIO"
            )
        };
        // By what is mounted, not by its name: that may be a link which the daemon cannot see.
        let identity = |file: Stat| (file.st_dev, file.st_ino);
        let sockets = docker.sockets().map(Path::canonicalize);
        let ways = sockets.iter().flatten().flat_map(|socket| socket.ancestors());
        let ways: Vec<_> = ways.flat_map(stat).map(identity).collect();
        let mounted = self.mounts.iter().filter_map(|mount| {
            fstat(view::open_in(root, mount.destination.as_os_str().as_encoded_bytes()).ok()?).ok()
        });
        if self.host_config.privileged || added.any(strong) {
            Some("is privileged")
        } else {
            mounted
                .map(identity)
                .any(|file| ways.contains(&file))
                .then_some("holds Docker's socket")
        }
    }
}

/// The id and the own cgroup of the Docker container that `cgroup` is in, under either driver.
pub fn container_of(cgroup: &CgroupName) -> Option<(String, CgroupName)> {
    let containers = cgroup.lineage().filter_map(|above| {
        let name = above.as_str().rsplit('/').next()?;
        let id = name
            .strip_prefix("docker-")
            .and_then(|rest| rest.strip_suffix(".scope"))
            .unwrap_or(name);
        (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| (id.to_owned(), above.clone()))
    });
    containers.last()
}
