//! `fs-agent doctor`: what works on this machine, why, and how to mend the rest.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result};
use bstr::ByteSlice;
use rustix::fs::Access;
use serde::Serialize;

use super::policy::{Format, Progress, conclude};
use crate::backend::bpf;
use crate::cgroup::Cgroups;
use crate::client::{Client, ClientError};
use crate::confinement::User;
use crate::launch::describe;
use crate::protocol::{self, Request, Status};
use crate::review::Tone;
use crate::review::scan::scan;
use crate::text::escaped;

const PATIENCE: Duration = Duration::from_secs(30);
/// A Journal that is further behind than this, in seconds, is not just between two deliveries.
const LAG_MAX: u64 = 60;

/// Say which backends work here and why, and check the daemon, cgroups and the Journal
///
/// Each backend is tried with a real run. The status is 0 if one of them works, and 1 if none does.
/// It also says where runs keep their package caches, and how large those are.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  fs-agent doctor --json | jq 'select(.works | not)'")]
pub(super) struct DoctorArgs {
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    works: bool,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

impl Finding {
    fn good(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, works: true, detail: detail.into(), fix: None }
    }

    fn bad(check: &'static str, detail: impl Into<String>, fix: Option<String>) -> Self {
        Self { check, works: false, detail: detail.into(), fix }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.works { "yes" } else { "no" };
        write!(f, "{:9}", self.check)?;
        Tone::of(self.works).paint(f, format_args!("{verdict:4}"))?;
        writeln!(f, "{}", escaped(&self.detail))?;
        self.fix.iter().try_for_each(|fix| writeln!(f, "{:13}fix: {}", "", escaped(fix)))
    }
}

impl DoctorArgs {
    pub(super) fn run(&self) -> ExitCode {
        conclude(|output| {
            let modules = std::fs::read_to_string("/sys/kernel/security/lsm").ok();
            let boot = |module| boot_fix(modules.as_deref()?, module);
            let status = status();
            let backends = [
                trial("landlock", boot("landlock"))?,
                match (&status, bpf::check_support()) {
                    (Ok(Status { reason: Some(why), .. }), _) => {
                        Finding::bad("bpf", why, boot("bpf"))
                    }
                    (Ok(_), _) => trial("bpf", None)?,
                    (Err(_), Err(why)) => Finding::bad("bpf", describe(&why), boot("bpf")),
                    (Err(_), Ok(())) => {
                        Finding::bad("bpf", "the kernel lists it, but it needs the daemon", None)
                    }
                },
            ];
            let rest = [daemon(&status), cgroups(), journal(status.as_ref().ok()), caches()];
            backends.iter().chain(&rest).try_for_each(|it| self.format.write(output, it))?;
            Ok(backends.iter().any(|backend| backend.works))
        })
    }
}

/// How to add `module` to the kernel's list of security modules, if it is missing from `active`.
fn boot_fix(active: &str, module: &str) -> Option<String> {
    let active = active.trim();
    active.split(',').all(|name| name != module).then(|| {
        format!(
            "add lsm={active},{module} to the kernel's command line (with GRUB, to \
             GRUB_CMDLINE_LINUX in /etc/default/grub; then run update-grub) and reboot"
        )
    })
}

/// Starts a command that does nothing, in a folder that has no policy.
fn trial(backend: &'static str, fix: Option<String>) -> Result<Finding> {
    let done = Command::new(std::env::current_exe()?)
        .args(["run", "--backend", backend, "--workspace", "/usr/bin", "--", "/bin/sh", "-c", ":"])
        .stdin(Stdio::null())
        .output()
        .context("cannot start a trial run")?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    Ok(if done.status.success() {
        Finding::good(backend, "a trial run started and ended")
    } else {
        Finding::bad(backend, complaint.trim().trim_start_matches("fs-agent: "), fix)
    })
}

fn status() -> Result<Status, ClientError> {
    let mut client = Client::connect(&protocol::socket())?;
    client.set_patience(Some(PATIENCE))?;
    client.ask(&Request::Status)
}

fn daemon(status: &Result<Status, ClientError>) -> Finding {
    match status {
        Ok(status) => Finding::good("daemon", format!("version {} answers", status.version)),
        Err(error) => {
            let fix = "for BPF-LSM and the event log, run `fs-agent daemon` as root, or with the \
                       package, `systemctl enable --now fs-agent`";
            Finding::bad("daemon", describe(error), Some(fix.into()))
        }
    }
}

fn cgroups() -> Finding {
    match Cgroups::find() {
        Ok(_) => Finding::good("cgroups", "the whole cgroup v2 tree is mounted"),
        Err(error) => {
            let fix = "only the daemon needs it: run that on the host, booted with \
                       systemd.unified_cgroup_hierarchy=1";
            Finding::bad("cgroups", describe(&error), Some(fix.into()))
        }
    }
}

fn journal(status: Option<&Status>) -> Finding {
    let Some(Status { metrics, .. }) = status else {
        return Finding::bad("journal", "only the daemon delivers events", None);
    };
    let [delivered, failures, lag] =
        ["delivered_total", "failures_total", "lag_seconds"].map(|name| {
            let lead = format!("fs_agent_journal_{name} ");
            metrics.lines().find_map(|line| line.strip_prefix(&lead)?.parse().ok()).unwrap_or(0_u64)
        });
    let detail =
        format!("{delivered} events delivered, {failures} failed requests, {lag} s behind");
    if lag > LAG_MAX || (delivered == 0 && failures > 0) {
        let fix = "the daemon's log has the cause; check the Journal's url and token_file in \
                   /etc/fs-agent/daemon.toml";
        Finding::bad("journal", detail, Some(fix.into()))
    } else if delivered == 0 {
        Finding::bad("journal", "none is configured, or there has been nothing to send", None)
    } else {
        Finding::good("journal", detail)
    }
}

fn caches() -> Finding {
    let (folder, mut progress) = (User::current().caches(), Progress::new());
    let name = folder.display();
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    if !nearest.is_dir() || rustix::fs::access(nearest, Access::WRITE_OK).is_err() {
        let fix = "set XDG_CACHE_HOME to a folder of your own";
        return Finding::bad("caches", format!("{name} cannot be written"), Some(fix.into()));
    }
    let entries = scan(&folder, |_| true, &mut |names| progress.show(names));
    let workspaces = entries.iter().filter(|entry| !entry.path.contains(&b'/')).count();
    let blocks = entries.iter().enumerate().filter_map(|(names, entry)| {
        progress.show(names);
        Some(folder.join(entry.path.to_path().ok()?).symlink_metadata().ok()?.blocks())
    });
    let megabytes = blocks.sum::<u64>() / 2048;
    let plural = if workspaces == 1 { "" } else { "s" };
    let detail = format!(
        "{name} holds {megabytes} MiB of packages for {workspaces} workspace{plural}; it is safe \
         to delete between runs"
    );
    Finding::good("caches", detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_boot_line_keeps_every_active_module() {
        let fix = boot_fix("capability,landlock,yama\n", "bpf").unwrap();
        assert!(fix.starts_with("add lsm=capability,landlock,yama,bpf to"), "{fix}");
        assert_eq!(boot_fix("capability,bpf\n", "bpf"), None);
    }

    #[test]
    fn a_journal_works_once_it_has_taken_events_and_is_not_behind() {
        for (delivered, failures, lag, works, has_fix) in [
            (0, 0, 0, false, false),
            (0, 2, 1, false, true),
            (9, 2, 1, true, false),
            (9, 2, LAG_MAX + 1, false, true),
        ] {
            let metrics = format!(
                "fs_agent_journal_delivered_total {delivered}\n\
                 fs_agent_journal_failures_total {failures}\nfs_agent_journal_lag_seconds {lag}\n"
            );
            let status = serde_json::json!({"backend": "bpf", "version": "1", "metrics": metrics});
            let finding = journal(Some(&serde_json::from_value(status).unwrap()));
            assert_eq!((finding.works, finding.fix.is_some()), (works, has_fix), "{metrics}");
        }
    }
}
