//! Finds the cgroup that a registration names, and how its processes see the workspace.

use std::path::Path;

use bstr::ByteSlice;

use super::docker::{Container, container_of};
use super::run::Kind;
use super::service::Service;
use super::view::{self, HOST, View};
use crate::cgroup::CgroupName;
use crate::events::{Context, Label};
use crate::protocol::{Bytes, Code, Failure, Target};
use crate::text::quoted;

pub struct Found {
    pub cgroup: CgroupName,
    pub kind: Kind,
    /// The process that `view` is of.
    pub viewer: u32,
    pub view: View,
}

impl Service {
    pub fn find(
        &self,
        target: &Target,
        workspace: &Bytes,
        context: &Context,
    ) -> Result<Found, Failure> {
        let cgroup = match target {
            Target::CgroupParent => return self.new_parent(workspace),
            Target::Container(name) => {
                let missing = || Code::NotFound.saying(format!("there is no container {name:?}"));
                return self.container(
                    self.docker().container(name)?.ok_or_else(missing)?,
                    workspace,
                    context,
                );
            }
            Target::Cgroup(name) => self.cgroups.without_mount(name.clone()),
            Target::Pid(pid) => CgroupName::of(*pid)?,
        };
        if self.cgroups.id(&cgroup)?.is_none() {
            return Err(Code::NotFound.saying(format!("there is no cgroup {cgroup}")));
        }
        // However a container is named, it must not come back from a restart unenforced.
        if let Some((id, own)) = container_of(&cgroup)
            && own == cgroup
            && self.config.docker_socket.exists()
            && let Some(container) = self.docker().container(&id)?
        {
            return self.container(container, workspace, context);
        }
        let process = if let Target::Pid(pid) = target {
            Some(*pid)
        } else {
            self.cgroups.any_process(&cgroup)
        };
        let viewer = process.filter(|&pid| view::has_own_mounts(pid)).unwrap_or(HOST);
        Ok(Found { cgroup, kind: Kind::Cgroup, viewer, view: View::of(viewer, workspace, None)? })
    }

    fn container(
        &self,
        mut container: Container,
        workspace: &Bytes,
        context: &Context,
    ) -> Result<Found, Failure> {
        let id = container.id.clone();
        let stopped = || Code::NotFound.saying(format!("the container {id} is not running"));
        let viewer = container.pid().ok_or_else(stopped)?;
        let view = View::of(viewer, workspace, None)?;
        self.vet(&container, viewer, context)?;
        self.docker().follow_volumes(&mut container)?;
        // Asked last, so that the view is known to be of this container's process.
        let (_, cgroup) = container_of(&CgroupName::of(viewer)?)
            .filter(|(own, _)| *own == id)
            .ok_or_else(stopped)?;
        // Any other folder would be a new one after a restart, which no anchor would cover.
        let (outside, volumes) = container.source_of(view.layout.workspace()).ok_or_else(|| {
            Code::Invalid.saying(format!(
                "the workspace {} is not in a bind mount or a volume",
                quoted(workspace.0.as_bytes())
            ))
        })?;
        let (inside, outside) = (view.layout.workspace().into(), outside.as_path().into());
        let kind = Kind::Container { id, inside, outside, volumes };
        Ok(Found { view: view.expecting(&kind)?, cgroup, kind, viewer })
    }

    fn new_parent(&self, workspace: &Bytes) -> Result<Found, Failure> {
        let view = View::of(HOST, workspace, None)?;
        let unique = Label::random();
        let unique = &unique.as_str()[..16];
        let (flag, path) = if self.docker().uses_slices()? {
            // A dash in a slice's name nests it.
            (format!("fsagent-{unique}.slice"), Path::new("/fsagent.slice"))
        } else {
            (format!("/fsagent/{unique}"), Path::new("/"))
        };
        let cgroup = path.join(&flag).to_string_lossy().into_owned().try_into()?;
        let kind = Kind::Parent { flag, workspace: view.layout.workspace().into() };
        Ok(Found { view: view.expecting(&kind)?, cgroup, kind, viewer: HOST })
    }
}
