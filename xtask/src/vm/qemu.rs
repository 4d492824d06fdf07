//! Starting QEMU and listening to the guest.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::channel::{Job, Report};
use super::kernel::Kernel;
use super::{Guest, init, initramfs};
use crate::host;
use crate::process::command;

/// An oops or a panic ends QEMU at once. The rest skips work that a test guest has no use for;
/// at a random address, the emulator would translate a program anew each time it starts.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 oops=panic mitigations=off norandmaps \
    cryptomgr.notests no_timer_check tsc=reliable nosoftlockup rcupdate.rcu_expedited=1 \
    initcall_blacklist=trace_eval_init,ftrace_check_for_weak_functions,\
    i8042_init,slab_sysfs_init";

/// Nested KVM may open and yet never run a guest. Where it works, a boot takes a second or two.
const KVM_PATIENCE: Duration = Duration::from_secs(15);

/// The kernel patches its own code by way of a breakpoint. Now and then, one emulated processor keeps
/// its translation of that while the other goes on, and the kernel dies with these words.
const STALE_BREAKPOINT: &str = "int3: 0000";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Engine {
    Kvm,
    Emulation,
    Counting,
}

impl Engine {
    fn arguments(self) -> &'static str {
        match self {
            Self::Kvm => "-accel kvm -cpu host -smp 2",
            // String instructions and five-level paging are slow to emulate.
            Self::Emulation => "-accel tcg,thread=multi -cpu max,-erms,-la57 -smp 2",
            Self::Counting => "-accel tcg -icount shift=0,sleep=off -cpu max -smp 1",
        }
    }
}

enum Ending {
    Exited(u8),
    NeverStarted,
    Died,
    TimedOut,
}

pub fn run(guest: &Guest, kernel: &Kernel, job: &Job, limit: Duration) -> Result<u8> {
    let scratch = tempfile::tempdir()?;
    let (initrd, console) = (scratch.path().join("initrd"), scratch.path().join("console"));
    initramfs::write(&initrd, kernel, job)?;
    let boot = |engine| {
        let mut qemu = machine(engine, guest, job, &console);
        qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(&initrd);
        qemu.stderr(File::options().create(true).append(true).open(&console)?);
        let patience = if engine == Engine::Kvm { KVM_PATIENCE } else { limit };
        watch(qemu, patience, limit)
    };

    let emulate = || match boot(Engine::Emulation)? {
        Ending::Died
            if String::from_utf8_lossy(&fs::read(&console)?).contains(STALE_BREAKPOINT) =>
        {
            eprintln!(
                "the emulator ran a breakpoint that the kernel had removed; booting once more"
            );
            boot(Engine::Emulation)
        }
        ending => Ok(ending),
    };

    let kvm_is_broken = host::cache()?.join("kvm-is-broken");
    let ending = if guest.count {
        boot(Engine::Counting)?
    } else if !has_kvm() || kvm_is_broken.exists() {
        emulate()?
    } else {
        match boot(Engine::Kvm)? {
            Ending::NeverStarted => {
                let ending = emulate()?;
                if !matches!(ending, Ending::NeverStarted) {
                    File::create(&kvm_is_broken)?;
                    eprintln!("KVM does not work; remove {} to retry", kvm_is_broken.display());
                }
                ending
            }
            ending => ending,
        }
    };
    let fate = match ending {
        Ending::Exited(status) => return Ok(status),
        Ending::NeverStarted => "did not start".to_owned(),
        Ending::Died => "panicked or was shut down".to_owned(),
        Ending::TimedOut => format!("did not finish in {} s", limit.as_secs()),
    };
    let console = fs::read(&console)?;
    let last_words = String::from_utf8_lossy(&console[console.len().saturating_sub(8000)..]);
    bail!("the guest {fate}; its console ends:\n{}", last_words.trim_end())
}

fn has_kvm() -> bool {
    let is_virtualisation = |flag| flag == "vmx" || flag == "svm";
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpus.split_whitespace().any(is_virtualisation)
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// A path inside one of QEMU's comma-separated options.
fn option_value(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}

fn machine(engine: Engine, guest: &Guest, job: &Job, console: &Path) -> Command {
    let lsm = guest.lsm.as_ref().map(|list| format!("lsm={list}")).unwrap_or_default();
    let export = |tag, path| {
        let path = option_value(path);
        format!("local,mount_tag={tag},path={path},security_model=none,multidevs=remap")
    };
    // However xtask ends, QEMU ends with it.
    let mut qemu = command!("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64");
    qemu.args(engine.arguments().split(' '))
        .args(["-m", "4G", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"])
        .args(["-append", &format!("{KERNEL_OPTIONS} {lsm} {}=1", init::VARIABLE)])
        .args(["-chardev", &format!("file,id=console,append=on,path={}", option_value(console))])
        .args(["-serial", "chardev:console"])
        .args(["-chardev", "stdio,id=reports,signal=off", "-device", "virtio-serial,max_ports=2"])
        .args(["-device", "virtserialport,chardev=reports"])
        .args(["-virtfs", &format!("{},readonly=on", export(init::HOST_TAG, Path::new("/")))]);
    if let Some(folder) = &job.share {
        qemu.args(["-virtfs", &export(init::SHARE_TAG, folder)]);
    }
    qemu
}

/// Runs QEMU until the command ends, `limit` passes, or `patience` passes with no sign of life.
fn watch(mut qemu: Command, patience: Duration, limit: Duration) -> Result<Ending> {
    // The end of its input would make QEMU hang up the port.
    qemu.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut qemu = qemu.spawn().context("cannot start QEMU")?;
    let mut port = qemu.stdout.take().context("QEMU has no output")?;
    let (sender, reports) = mpsc::sync_channel(16);
    thread::spawn(move || while Report::read(&mut port).is_ok_and(|it| sender.send(it).is_ok()) {});

    let deadline = Instant::now() + limit;
    let relay = || -> io::Result<Ending> {
        if reports.recv_timeout(patience) != Ok(Report::Started) {
            return Ok(Ending::NeverStarted);
        }
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match reports.recv_timeout(left) {
                Ok(Report::Stdout(bytes)) => {
                    io::stdout().write_all(&bytes).and(io::stdout().flush())?;
                }
                Ok(Report::Stderr(bytes)) => io::stderr().write_all(&bytes)?,
                Ok(Report::Exited(status)) => return Ok(Ending::Exited(status)),
                Ok(Report::Started) | Err(RecvTimeoutError::Disconnected) => {
                    return Ok(Ending::Died);
                }
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        Ok(Ending::TimedOut)
    };
    let ending = relay();
    qemu.kill()?;
    qemu.wait()?;
    Ok(ending?)
}
