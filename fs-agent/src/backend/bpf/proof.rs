//! Shows that the programs are really called: a kernel can attach them and never do so.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use fs_common::maps::Scope;
use fs_common::rules::EACCES;

use super::{Binding, Quota, Scopes, Site, StartError};
use crate::cgroup::{CgroupName, Cgroups};
use crate::confinement::{Confinement, Terms};
use crate::layout::Layout;
use crate::policy::Policy;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const CGROUP: &str = "fs-agent-proof";

/// Puts this process under a policy for a moment, and opens a denied file and its neighbour.
pub fn prove(scopes: &mut Scopes, cgroups: &Cgroups, scratch: &Path) -> Result<(), StartError> {
    let workspace = scratch.join("proof");
    let outcome = attempt(scopes, cgroups, &workspace);
    _ = fs::remove_dir_all(workspace);
    match outcome.map_err(StartError::Proof)? {
        [Ok(()), Err(error)] if error.raw_os_error() == Some(EACCES) => Ok(()),
        [Err(error), _] => Err(StartError::Disproved(format!("an allowed open failed: {error}"))),
        _ => Err(StartError::Disproved("a denied file was not refused".into())),
    }
}

fn attempt(
    scopes: &mut Scopes,
    cgroups: &Cgroups,
    workspace: &Path,
) -> Result<[std::io::Result<()>; 2], Failure> {
    fs::create_dir_all(workspace)?;
    let files = ["allowed", "denied"].map(|name| workspace.join(name));
    files.iter().try_for_each(|file| fs::write(file, ""))?;
    let (root, layout) = (File::open("/")?, Layout::here(workspace)?);
    let policy = Policy::from_json(r#"{"deny": ["denied"]}"#, "the proof")?;
    let confinement =
        Confinement::new(Terms::for_container(policy, &layout, root.as_fd())?, layout)?;

    let pid = std::process::id();
    let home = CgroupName::of(pid)?;
    let name = home.child(CGROUP);
    // One that a crash left behind may still have its scope.
    cgroups.remove_if_empty(&name);
    cgroups.create(&name)?;
    let binding = Binding { cgroups, name: &name, by_name: false };
    let site = Site {
        confinement: &confinement,
        layout: confinement.layout(),
        root: root.as_fd(),
        sparse: true,
        expected: None,
        is_container: false,
    };
    let serial = scopes.add(binding, site, &[], Quota::Full, &mut Vec::new())?;
    scopes.set_flags(serial, Scope::SILENT);
    let opened = cgroups.enter(&name, pid).map(|()| files.map(|file| File::open(file).map(drop)));
    scopes.remove(serial);
    cgroups.enter(&home, pid)?;
    cgroups.remove_if_empty(&name);
    Ok(opened?)
}
