//! Loads, attaches and pins the programs.

use std::fs;
use std::path::{Path, PathBuf};

use aya::maps::Map;
use aya::programs::links::FdLink;
use aya::programs::{Program, ProgramError};
use aya::{Btf, Ebpf, EbpfLoader, Endianness, VerifierLogLevel};
use fs_common::fields::Field;
use fs_common::maps::FORMAT;
use sha2::{Digest, Sha256};

use super::object::{self, OBJECT};
use super::types::{BTF, Types};
use super::{Scopes, StartError};

const PINS: &str = "/sys/fs/bpf/fs-agent";
const MAPS: [&str; 9] = [
    "SHARED",
    "ANCHORS",
    "CGROUPS",
    "PATHS",
    "RECORDS",
    "MADE",
    "CREATING",
    "REMOVING",
    "LATE_MOUNTS",
];
/// The one program that is run by hand, not attached.
pub const IDENTIFY: &str = "identify";
/// Where one of these hooks is missing, so is its system call, or another hook sees it.
const OPTIONAL_HOOKS: [&str; 5] = [
    "inode_set_acl",
    "inode_remove_acl",
    "inode_file_setattr",
    "file_ioctl_compat",
    "key_permission",
];

/// Checks what can be checked without privileges or side effects.
///
/// # Errors
/// If `bpf` is not an active LSM, or the kernel has no BTF.
pub fn check_support() -> Result<(), StartError> {
    let list = fs::read_to_string("/sys/kernel/security/lsm").map_err(StartError::NoList)?;
    if !list.trim().split(',').any(|module| module == "bpf") {
        return Err(StartError::NotActive(list.trim().into()));
    }
    fs::metadata(BTF).map(drop).map_err(|error| StartError::NoBtf(error.into()))
}

/// Whether an earlier daemon has left programs attached.
pub fn is_pinned() -> bool {
    Path::new(PINS).exists()
}

/// The folder that holds the maps and the links.
#[derive(Debug)]
pub struct Pins(PathBuf);

impl Pins {
    /// Detaches the programs and frees the maps, unless a cgroup is governed.
    pub fn remove_if_unused(self, scopes: &Scopes) {
        if scopes.serials().next().is_none() {
            self.remove();
        }
    }

    fn remove(self) {
        // What stays behind only costs memory, and the next daemon adopts it.
        _ = fs::remove_dir_all(&self.0);
        _ = fs::remove_dir(PINS);
    }
}

pub struct Loaded {
    pub programs: Ebpf,
    /// Whether they may remember folders on this host.
    pub remembers: bool,
}

/// Leaves all the programs of this build attached, or changes nothing.
pub fn load() -> Result<(Loaded, Pins), StartError> {
    let pins = Pins(Path::new(PINS).join(format!("v{FORMAT}")));
    let is_first = !pins.0.exists();
    match load_into(&pins.0) {
        Ok(loaded) => Ok((loaded, pins)),
        Err(error) => {
            if is_first {
                pins.remove();
            }
            Err(error)
        }
    }
}

fn load_into(folder: &Path) -> Result<Loaded, StartError> {
    let btf = fs::read(BTF).map_err(|error| StartError::NoBtf(error.into()))?;
    let types = Types::parse(&btf)?;
    fs::create_dir_all(folder).map_err(cannot_pin(folder))?;
    let has_idmap = u32::from(types.arguments("inode_setattr") == Some(3));
    let mut setup = EbpfLoader::new();
    setup.btf(None).override_global("SETATTR_HAS_IDMAP", &has_idmap, true);
    // A refusal comes with its cause, not with a trace of every instruction.
    setup.verifier_log_level(VerifierLogLevel::STATS);
    for name in MAPS {
        setup.map_pin_path(name, folder.join(name));
    }
    let mut loaded =
        setup.load(&object::relocated(|field| types.offset(field))?).map_err(Box::new)?;

    let Some(Program::RawTracePoint(identify)) = loaded.program_mut(IDENTIFY) else {
        return Err(StartError::Object(IDENTIFY));
    };
    identify.load().map_err(refused(IDENTIFY))?;

    // The folder gets its name only when it is complete.
    let build = u64::from_be_bytes(Sha256::digest(OBJECT).as_chunks().0[0]);
    let links = folder.join(format!("links-{build:016x}"));
    if !links.exists() {
        let btf = Btf::parse(&btf, Endianness::default())
            .map_err(|error| StartError::NoBtf(error.into()))?;
        pin(attach(&mut loaded, &types, &btf)?, &links)?;
    }
    // The programs of an earlier build go only now, so there is no moment without any.
    for entry in fs::read_dir(folder).map_err(cannot_pin(folder))?.flatten() {
        if entry.path().is_dir() && entry.path() != links {
            fs::remove_dir_all(entry.path()).map_err(cannot_pin(&entry.path()))?;
        }
    }
    // The entries need loads that keep their order, and a lock that a real-time kernel lacks.
    let remembers = cfg!(target_arch = "x86_64") && types.offset(Field::InodeLock) != 0;
    Ok(Loaded { programs: loaded, remembers })
}

fn attach(
    loaded: &mut Ebpf,
    types: &Types,
    btf: &Btf,
) -> Result<Vec<(String, FdLink)>, StartError> {
    let mut programs = Vec::new();
    for (name, program) in loaded.programs_mut().filter(|(name, _)| *name != IDENTIFY) {
        match program {
            Program::Lsm(hook) if types.arguments(name).is_some() => hook.load(name, btf),
            Program::Lsm(_) if OPTIONAL_HOOKS.contains(&name) => continue,
            Program::RawTracePoint(tracepoint) => tracepoint.load(),
            _ => return Err(StartError::Lacks(format!("hook {name}"))),
        }
        .map_err(refused(name))?;
        programs.push((name, program));
    }
    let links = programs.into_iter().map(|(name, program)| {
        let link = match program {
            Program::Lsm(hook) => hook.attach().and_then(|id| hook.take_link(id)).map(FdLink::from),
            Program::RawTracePoint(point) => {
                point.attach(name).and_then(|id| point.take_link(id)).map(FdLink::from)
            }
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        Ok((name.to_owned(), link.map_err(refused(name))?))
    });
    links.collect()
}

fn pin(links: Vec<(String, FdLink)>, folder: &Path) -> Result<(), StartError> {
    let draft = folder.with_file_name("draft");
    _ = fs::remove_dir_all(&draft);
    fs::create_dir(&draft).map_err(cannot_pin(&draft))?;
    let pinned = links
        .into_iter()
        .try_for_each(|(name, link)| {
            link.pin(draft.join(name)).map(drop).map_err(cannot_pin(&draft))
        })
        .and_then(|()| fs::rename(&draft, folder).map_err(cannot_pin(folder)));
    pinned.inspect_err(|_| _ = fs::remove_dir_all(&draft))
}

pub fn take_map(loaded: &mut Ebpf, name: &'static str) -> Result<Map, StartError> {
    loaded.take_map(name).ok_or(StartError::Object(name))
}

fn refused(name: &str) -> impl FnOnce(ProgramError) -> StartError {
    move |error| StartError::Program(name.into(), error.into())
}

fn cannot_pin<E: std::error::Error + Send + Sync + 'static>(
    path: &Path,
) -> impl FnOnce(E) -> StartError {
    move |error| StartError::Pin(path.into(), error.into())
}
