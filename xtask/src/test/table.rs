//! Which suite runs where.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use self::Place::{Bpf6_1, Bpf6_12, Landlock6_1, Native, ServiceBpf, ServiceLandlock, User};
use crate::host::Need;
use crate::vm::{Guest, Series};

/// The test targets of `fs-tests` that differ from [`DEFAULT`].
#[rustfmt::skip]
const SUITES: &[Suite] = &[
    suite("broker", &[Native, User, Landlock6_1]).needs(&[GO]),
    suite("broker-docker", &[ServiceLandlock]),
    suite("codex", &[Native, Bpf6_12]).with_npm("@openai/codex@0.177.4"),
    suite("daemon", &[Bpf6_1, Landlock6_1]).own_daemon().needs(&[JSON_SCHEMA]),
    suite("daemon-faults", &[Landlock6_1]).own_daemon(),
    suite("daemon-load", &[Bpf6_12]).own_daemon().needs(&[GO]),
    suite("events", &[Native, User]),
    suite("events-system", &[ServiceLandlock]),
    suite("gateway", &[Native, User]),
    suite("gateway-socket", &[Bpf6_12, Landlock6_1]),
    suite("history", &[Native, User, Bpf6_12]),
    suite("mounts", &[Bpf6_1, Bpf6_12, Landlock6_1]).needs(FILE_SYSTEMS),
    suite("newcomer", &[Native]).needs(&[("npm", "npm"), GO]),
    suite("service", &[ServiceBpf, ServiceLandlock]).needs(&[("docker-compose", "docker-compose")]),
    suite("tasks", &[Native, Bpf6_12]),
    suite("tasks-steps", &[Native]),
    suite("work", &[Native, Bpf6_12]).needs(&[("npm", "npm"), ("vim", "vim")]),
];

/// A suite with no row holds every backend to the same behaviour.
pub const DEFAULT: Suite = suite("", &[Native, User, Bpf6_1, Bpf6_12, Landlock6_1]);

/// What any suite may use.
pub const TOOLS: &[Need] = &[
    ("git", "git"),
    ("cc", "gcc"),
    ("make", "make"),
    ("/usr/bin/python3", "python3"),
    ("/usr/share/doc/python3-venv", "python3-venv"),
    ("setpriv", "util-linux"),
    ("script", "bsdutils"),
    ("/usr/share/doc/busybox-static", "busybox-static"),
    ("rsync", "rsync"),
    ("strace", "strace"),
    ("setfacl", "acl"),
    ("setfattr", "attr"),
    ("mkfs.ext4", "e2fsprogs"),
];
const GO: Need = ("go", "golang-go");
const JSON_SCHEMA: Need = ("/usr/share/doc/python3-jsonschema", "python3-jsonschema");
const FILE_SYSTEMS: &[Need] = &[
    ("mkfs.xfs", "xfsprogs"),
    ("mkfs.btrfs", "btrfs-progs"),
    ("mkfs.vfat", "dosfstools"),
    ("bindfs", "bindfs"),
];
const DOCKER: &[Need] = &[
    ("dockerd", "docker.io"),
    ("containerd", "containerd"),
    ("runc", "runc"),
    // The guest's kernel has AppArmor, so Docker loads a profile.
    ("apparmor_parser", "apparmor"),
];

#[derive(Clone, Copy)]
pub struct Suite {
    name: &'static str,
    pub places: &'static [Place],
    pub needs: &'static [Need],
    /// A package and its version. The suite finds its programs in `FS_AGENT_TEST_NPM_BIN`.
    pub npm: Option<&'static str>,
    /// Otherwise, where the backend is BPF-LSM, a daemon is running when the suite starts.
    pub starts_own_daemon: bool,
}

const fn suite(name: &'static str, places: &'static [Place]) -> Suite {
    Suite { name, places, needs: &[], npm: None, starts_own_daemon: false }
}

impl Suite {
    pub fn named(name: &str) -> Self {
        SUITES.iter().copied().find(|suite| suite.name == name).unwrap_or(DEFAULT)
    }

    const fn needs(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    const fn with_npm(self, package: &'static str) -> Self {
        Self { npm: Some(package), ..self }
    }

    const fn own_daemon(self) -> Self {
        Self { starts_own_daemon: true, ..self }
    }
}

/// Somewhere to run tests. Each guest boots once.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Place {
    /// Formatting, lints and the committed eBPF object
    Lint,
    /// This machine, as the calling user, with Landlock; unit tests too
    Native,
    /// The same as an ordinary user, when the caller is root
    User,
    /// A guest with BPF-LSM on Linux 6.1
    #[value(name = "bpf-6.1")]
    Bpf6_1,
    /// A guest with BPF-LSM on Linux 6.12
    #[value(name = "bpf-6.12")]
    Bpf6_12,
    /// A guest on Linux 6.1, booted without BPF-LSM
    #[value(name = "landlock-6.1")]
    Landlock6_1,
    /// A guest with systemd, Docker and BPF-LSM on Linux 6.12
    ServiceBpf,
    /// A guest with systemd and Docker on Linux 6.12, booted without BPF-LSM
    ServiceLandlock,
}

impl Place {
    pub fn has_bpf(self) -> bool {
        matches!(self, Bpf6_1 | Bpf6_12 | ServiceBpf)
    }

    pub fn is_service(self) -> bool {
        matches!(self, ServiceBpf | ServiceLandlock)
    }

    pub fn needs(self) -> &'static [Need] {
        if self.is_service() { DOCKER } else { &[] }
    }

    pub fn guest(self) -> Option<Guest> {
        let kernel = match self {
            Self::Lint | Native | User => return None,
            Bpf6_1 | Landlock6_1 => Series::V6_1,
            Bpf6_12 | ServiceBpf | ServiceLandlock => Series::V6_12,
        };
        let lsm = (!self.has_bpf()).then(|| "landlock,yama".into());
        Some(Guest { lsm, systemd: self.is_service(), ..Guest::new(kernel) })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
