//! A sandbox, as Temporality starts and uses one.

use fs_tests::Project;
use fs_tests::daemon::eventually;
use serde_json::Value;

use crate::host::{AS_KERNEL, Host, Outcome, attempt, has_bpf, sh};

pub const POLICY: &str = r#"{"write": [["src/**"]], "deny": ["**/.env"]}"#;
/// Prints the allowed file, and how reading the denied one went.
pub const READ_BOTH: &str = "cat src/a.c .env 2>&1 || true";
pub const ONLY_ONE_READ: &str = "src/a.ccat: can't open '.env': Permission denied\n";

const FLAGS: &str = "--detach --init --pull=never --network=none --read-only --cap-drop=ALL \
    --security-opt=no-new-privileges --pids-limit 512 --memory 1g --memory-swap 1g --cpus 2 \
    --ulimit nofile=1024:1024 --user 10001:10001 --workdir /workspace \
    --tmpfs /tmp:rw,noexec,nosuid,size=256m --env HOME=/scratch --env TMPDIR=/scratch \
    --label temporality.sandbox=1 \
    --volume /usr/lib/fs-agent/temporality-landlock:/usr/local/bin/temporality-landlock:ro \
    --volume /run/fs-agent/events:/run/fs-agent/events:ro";

/// Removed on drop. Its name is also its run's.
pub struct Container(pub &'static str);

impl Container {
    /// Starts one that runs `first` and then stays.
    #[track_caller]
    pub fn start(
        host: &Host,
        name: &'static str,
        project: &Project,
        flags: &str,
        first: &str,
    ) -> Self {
        let container = Self(name);
        container.try_start(host, project, flags, first).succeeded();
        container
    }

    pub fn try_start(&self, host: &Host, project: &Project, flags: &str, first: &str) -> Outcome {
        let volumes = ["project:/workspace", "scratch:/scratch", "cache:/cache"];
        let volumes =
            volumes.map(|volume| format!("--volume {}", project.beside(volume).display()));
        attempt(&format!(
            "docker run --name {} {FLAGS} {} {flags} {} sh -c '{first}\nexec sleep 9999'",
            self.0,
            volumes.join(" "),
            host.image
        ))
    }

    pub fn register(&self, flags: &str) -> Outcome {
        register(AS_KERNEL, self.0, &format!("--container {} {flags}", self.0))
    }

    /// Runs a script in it, through the launcher unless BPF-LSM enforces.
    pub fn exec(&self, script: &str) -> Outcome {
        self.exec_with(POLICY, script)
    }

    pub fn exec_with(&self, policy: &str, script: &str) -> Outcome {
        let launcher = if has_bpf() { "" } else { "/usr/local/bin/temporality-landlock --" };
        attempt(&format!(
            "docker exec --env 'TEMPORALITY_FS_POLICY={policy}' --workdir /workspace \
             --user 10001:10001 {} {launcher} sh -ec '{script}'",
            self.0
        ))
    }

    /// What its first command has printed, once that is `count` lines.
    pub fn printed(&self, count: usize) -> String {
        let mut text = String::new();
        eventually("it has printed that much", || {
            text = sh(&format!("docker logs {}", self.0));
            text.lines().count() >= count
        });
        text
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        attempt(&format!("docker rm --force {}", self.0));
    }
}

/// Registers `run` with [`POLICY`]. `prefix` says as whom, or where.
pub fn register(prefix: &str, run: &str, flags: &str) -> Outcome {
    register_with(POLICY, prefix, run, flags)
}

pub fn register_with(policy: &str, prefix: &str, run: &str, flags: &str) -> Outcome {
    attempt(&format!(
        "file=$(mktemp --suffix=.json); chmod 644 $file; echo '{policy}' >$file
         {prefix} fs-agent register --json --policy $file --run {run} {flags}"
    ))
}

#[track_caller]
pub fn answer(outcome: Outcome) -> Value {
    serde_json::from_str(&outcome.succeeded()).unwrap()
}
