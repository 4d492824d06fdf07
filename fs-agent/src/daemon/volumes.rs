//! The mounts that a container must have in order to start. The kernel checks them, since Docker
//! mounts whatever has a volume's path by then.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::run::Kind;
use super::view::{self, HOST, View, path};
use crate::backend::bpf::Expected;
use crate::layout::Place;
use crate::protocol::{Bytes, Code, Failure};
use crate::text::quoted;

/// A bind mount or a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// On the host.
    pub source: Bytes,
    /// In the container.
    pub destination: Bytes,
}

/// Tells a file from another that takes its path.
pub type Mark = (u64, u64, Option<SystemTime>);

/// What the host has at each of these paths now.
pub fn marks<'a>(paths: impl Iterator<Item = &'a Bytes>) -> Vec<Option<Mark>> {
    let root = view::open_root(HOST);
    let mark = |path: &Bytes| {
        let file = File::from(view::open_in(root.as_ref().ok()?.as_fd(), &path.0).ok()?);
        file.metadata().ok().map(|file| (file.dev(), file.ino(), file.created().ok()))
    };
    paths.map(mark).collect()
}

impl View {
    /// The same view, with the mounts that a member of this `kind` must start with.
    pub fn expecting(mut self, kind: &Kind) -> Result<Self, Failure> {
        self.is_container = matches!(kind, Kind::Container { .. });
        let workspace = Bytes::from(self.layout.workspace());
        let in_place = |path: Bytes| vec![Volume { source: path.clone(), destination: path }];
        let (volumes, inside) = match kind {
            Kind::Own | Kind::Cgroup => return Ok(self),
            Kind::Container { volumes, inside, .. } if self.is_host => (volumes.clone(), inside),
            Kind::Container { volumes, inside, .. } => {
                (in_place(volumes[0].destination.clone()), inside)
            }
            Kind::Parent { .. } => (in_place(workspace.clone()), &workspace),
        };
        let holder = view::open_in(self.root.as_fd(), &volumes[0].source.0).map_err(|error| {
            Code::Invalid.saying(format!("cannot open {}: {error}", quoted(&volumes[0].source.0)))
        })?;
        // One that cannot be found gets no anchor, and keeps the container from starting.
        let mounts = volumes.iter().flat_map(|volume| self.mounts_of(volume, path(&inside.0)));
        let destination = self.is_container.then(|| volumes[0].destination.0.clone());
        self.expected = Some(Expected { holder, destination, mounts: mounts.flatten().collect() });
        Ok(self)
    }

    /// The roots and names of the mounts that `volume` brings to a container whose workspace is at
    /// `inside`: its own, and those that the source holds.
    fn mounts_of(
        &self,
        volume: &Volume,
        inside: &Path,
    ) -> io::Result<Vec<(OwnedFd, Option<Place>)>> {
        let root = self.root.as_fd();
        let source = view::inside(&self.root, &view::open_in(root, &volume.source.0)?)?;
        let points = self.layout.mounts().iter().map(|mount| &mount.point);
        let mounts = points.chain([&source.0]).filter_map(|point| {
            let rest = path(point).strip_prefix(path(&source.0)).ok()?;
            let there = path(&volume.destination.0).iter().chain(rest).collect::<PathBuf>();
            // A folder of the workspace keeps its own name wherever it is mounted.
            let place = match (self.layout.locate(point), there.strip_prefix(inside)) {
                (Some(Place::Host(_)), Ok(name)) => {
                    Some(Place::Workspace(name.as_os_str().as_bytes().into()))
                }
                (place, _) => place,
            };
            Some((view::open_in(root, point).ok()?, place))
        });
        Ok(mounts.collect())
    }
}
