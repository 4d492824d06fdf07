//! What a run on a host may use outside its workspace, unless its policy says more.
//!
//! An entry is a pattern that covers all beneath it, and may start with `~` or a variable.

use super::Access;

/// The grants. Those whose files do not exist are left out.
pub(super) const GRANTS: &[(Access, &[&str])] = &[
    (Access::Write, TEMPORARY),
    (Access::List, &["/", "/dev", "/dev/pts"]),
    (Access::Read, SYSTEM),
    (Access::Read, TOOLCHAINS),
    (Access::Read, CONFIGURATION),
    (Access::Data, DEVICES),
    (Access::Connect, RESOLVERS),
];

pub(super) const TEMPORARY: &[&str] = &["/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue", "$TMPDIR"];

/// Whether an entry of [`GRANTS`] holds other programs' files, of which the private ones stay
/// closed. In `/proc` a process's own entries are private, and a message queue is made with no path.
pub(super) fn is_shared(entry: &str) -> bool {
    (TEMPORARY.contains(&entry) || SYSTEM.contains(&entry))
        && !matches!(entry, "/proc" | "/dev/mqueue")
}

#[rustfmt::skip]
const SYSTEM: &[&str] = &[
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/proc", "/sys",
    "/nix/store", "/gnu/store", "/snap", "/home/linuxbrew/.linuxbrew",
    "/var/lib/dpkg", "/var/lib/ca-certificates", "/var/lib/sss/mc", "/var/cache/fontconfig",
    "/var/cache/man", "/run/systemd/userdb", "/run/systemd/resolve",
    // These are often links or mounts, with their contents somewhere else.
    "/etc/resolv.conf", "/etc/hosts", "/etc/hostname", "/usr/local",
];

#[rustfmt::skip]
const TOOLCHAINS: &[&str] = &[
    "$RUSTUP_HOME", "$CARGO_HOME/bin", "$CARGO_HOME/env", "$CARGO_HOME/registry", "$CARGO_HOME/git",
    "$FS_AGENT_CARGO_HOME/registry",
    "$PYENV_ROOT", "$VIRTUAL_ENV", "$CONDA_PREFIX", "$UV_PYTHON_INSTALL_DIR", "$UV_TOOL_DIR",
    "$XDG_DATA_HOME/uv/python", "$XDG_DATA_HOME/uv/tools", "$XDG_DATA_HOME/pipx/venvs",
    "$XDG_DATA_HOME/pipx/shared", "~/.local/pipx", "$XDG_DATA_HOME/pypoetry/venv",
    "$NVM_DIR", "$VOLTA_HOME", "$XDG_DATA_HOME/fnm", "$PNPM_HOME", "~/.bun/install/global",
    "$GOROOT", "$GOPATH/bin",
    "$JAVA_HOME", "~/.sdkman/candidates", "~/.rbenv", "~/.asdf", "$XDG_DATA_HOME/mise",
    "~/.local/bin", "~/.local/lib", "~/.local/include", "~/.local/libexec",
];

#[rustfmt::skip]
const CONFIGURATION: &[&str] = &[
    "~/.gitconfig", "$GIT_CONFIG_GLOBAL", "$XDG_CONFIG_HOME/git",
    "$XDG_CONFIG_HOME/git/config", "$XDG_CONFIG_HOME/git/ignore", "$XDG_CONFIG_HOME/git/attributes",
    "$CARGO_HOME/config.toml", "$CARGO_HOME/config", "~/.rustfmt.toml", "$XDG_CONFIG_HOME/rustfmt",
    "$XDG_CONFIG_HOME/pip", "~/.pip", "$PIP_CONFIG_FILE", "$XDG_CONFIG_HOME/uv/uv.toml",
    "~/.python-version", "~/.condarc", "$NPM_CONFIG_USERCONFIG", "$XDG_CONFIG_HOME/go/env",
    "~/.tool-versions", "$XDG_CONFIG_HOME/mise/config.toml", "~/.editorconfig", "~/.inputrc",
    "~/.terminfo", "$SSL_CERT_FILE", "$SSL_CERT_DIR", "$CURL_CA_BUNDLE", "$REQUESTS_CA_BUNDLE",
    "$NODE_EXTRA_CA_CERTS", "$PIP_CERT", "$CARGO_HTTP_CAINFO",
];

#[rustfmt::skip]
const DEVICES: &[&str] = &[
    "/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx",
    "/dev/pts/ptmx",
    "/proc/*/comm", "/proc/*/task/*/comm", "/proc/*/oom_score_adj", "/proc/*/coredump_filter",
    "/proc/*/uid_map", "/proc/*/gid_map", "/proc/*/setgroups",
];

/// The services that the C library asks for the names of hosts and users.
#[rustfmt::skip]
const RESOLVERS: &[&str] = &[
    "/run/systemd/resolve/io.systemd.Resolve", "/run/systemd/userdb/*", "/var/run/nscd/socket",
    "/run/avahi-daemon/socket", "/run/nslcd/socket", "/var/lib/sss/pipes/nss",
];

/// Settings that tools look for in each folder above a project. Cargo stops if it cannot read one.
#[rustfmt::skip]
pub(super) const ABOVE_WORKSPACE: &[&str] = &[
    ".cargo/config.toml", ".cargo/config", "rust-toolchain.toml", ".python-version", ".editorconfig",
];

/// Git stops if it cannot read a file that one of these names under one of [`GIT_KEYS`].
pub(super) const GIT_SETTINGS: &[&str] =
    &["~/.gitconfig", "$XDG_CONFIG_HOME/git/config", "$GIT_CONFIG_GLOBAL"];
pub(super) const GIT_KEYS: &[&str] = &["path", "excludesFile", "attributesFile", "template"];

/// What belongs to an installation, beside the `bin` folder of it that is on `PATH`.
pub(super) const BESIDE_BIN: &[&str] = &["lib", "lib64", "libexec", "include", "share"];

/// Files that show that a whole folder is an installation: of Go, conda, a venv or a JDK.
pub(super) const INSTALLATION_MARKS: &[&str] =
    &["go.env", "conda-meta", "pyvenv.cfg", "lib/jrt-fs.jar"];

/// Closed, unless the policy grants one by its own name. File modes do not guard them from uid 0.
#[rustfmt::skip]
pub(super) const CREDENTIALS: &[&str] = &[
    "/etc/shadow*", "/etc/gshadow*", "/etc/security/opasswd", "/etc/ssh/*_key", "/etc/ssl/private",
    "/etc/pki/tls/private", "/etc/krb5.keytab", "/etc/credstore*", "/etc/apt/auth.conf*",
    "/etc/letsencrypt", "/etc/wireguard", "/etc/openvpn", "/etc/ipsec.secrets", "/etc/netplan",
    "/etc/NetworkManager/system-connections", "/etc/wpa_supplicant", "/etc/kubernetes",
    "/etc/rancher", "/etc/docker", "/etc/mysql/debian.cnf", "/etc/sssd", "/etc/fs-agent",
    "/var/lib/fs-agent", "/sys/kernel/debug", "/sys/kernel/tracing",
    "~/.ssh", "~/.gnupg", "~/.netrc", "~/.git-credentials", "$XDG_CONFIG_HOME/git/credentials",
    "$CARGO_HOME/credentials", "$CARGO_HOME/credentials.toml", "~/.pypirc", "~/.pgpass",
    "~/.aws", "~/.azure", "~/.kube", "~/.docker", "~/.vault-token", "~/.password-store",
    "$XDG_CONFIG_HOME/gcloud", "$XDG_CONFIG_HOME/gh", "$XDG_DATA_HOME/keyrings",
];

/// Configuration that is closed like a credential file if it holds a token, and the variables that
/// then lead its tool to a copy without the token.
pub(super) const MIXED: &[(&str, &[&str])] = &[
    ("$NPM_CONFIG_USERCONFIG", &["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"]),
    ("~/.pip/pip.conf", &["PIP_CONFIG_FILE"]),
    ("$XDG_CONFIG_HOME/pip/pip.conf", &["PIP_CONFIG_FILE"]),
    ("$PIP_CONFIG_FILE", &["PIP_CONFIG_FILE"]),
    ("$XDG_CONFIG_HOME/uv/uv.toml", &["UV_CONFIG_FILE"]),
    ("~/.condarc", &["CONDARC"]),
    ("$CARGO_HOME/config.toml", &[]),
    ("$CARGO_HOME/config", &[]),
];

/// Never writable, whatever the policy grants: through these a run could shed its policy.
#[rustfmt::skip]
pub(super) const SEALED: &[&str] = &[
    "/sys/fs/cgroup", "/sys/fs/bpf", "/proc/sys", "/proc/sysrq-trigger", "/run/fs-agent",
    "/etc/fs-agent", "/var/lib/fs-agent", "$XDG_STATE_HOME/fs-agent", "~/.local/state/fs-agent",
];

/// Holds a folder of package caches for each workspace. The last name is the layout's version.
pub(super) const CACHES: &str = "$XDG_CACHE_HOME/fs-agent/v1";

/// The user's own folders. One that lies in a temporary folder is not opened by that.
#[rustfmt::skip]
pub(super) const PERSONAL: &[&str] = &[
    "~", "$CARGO_HOME", "$RUSTUP_HOME", "$GOPATH", "$XDG_CONFIG_HOME", "$XDG_DATA_HOME",
    "$XDG_CACHE_HOME",
];
