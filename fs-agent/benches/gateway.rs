//! Times batch checks: by the library, and with the protocol's JSON over a socket pair.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use fs_agent::confinement::{Confinement, Terms};
use fs_agent::events::Context;
use fs_agent::gateway::{Act, Check, Gateway};
use fs_agent::layout::Layout;
use fs_agent::policy::Policy;
use fs_agent::protocol::{Batch, CHECKS_MAX, Request};
use rustix::time::{ClockId, clock_gettime};

fn main() -> Result<()> {
    let policy = std::env::args().nth(1).context("name a JSON policy that denies `**/*.pem`")?;
    let policy = Policy::from_json(&fs::read_to_string(policy)?, "policy")?;
    let workspace = tempfile::tempdir()?;
    let mut checks = Vec::new();
    for index in 0..CHECKS_MAX {
        let folder = format!("crates/part{}/src/mod{}", index / 500, index / 20 % 25);
        let path = format!("{folder}/item{index}.{}", if index % 1000 == 0 { "pem" } else { "rs" });
        fs::create_dir_all(workspace.path().join(folder))?;
        File::create(workspace.path().join(&path))?;
        checks.push(Check::new(Act::Read, path));
    }
    let (layout, root) = (Layout::here(workspace.path())?, File::open("/")?);
    let terms = Terms::for_container(policy, &layout, root.as_fd())?;
    let confinement = Arc::new(Confinement::new(terms, layout)?);
    // As in the daemon, nothing is remembered from one batch to the next.
    let check = |checks: &[Check]| {
        let failed =
            Gateway::new(Arc::clone(&confinement), Context::default(), drop)?.check(checks);
        ensure!(failed.len() == CHECKS_MAX / 1000, "{} checks failed", failed.len());
        Ok(())
    };
    report("Library", || check(&checks))?;
    let line =
        serde_json::to_string(&Request::Check(Batch { run: None, project: None, checks }))? + "\n";
    report("With JSON over a socket pair", || {
        let (mut near, far) = UnixStream::pair()?;
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| near.write_all(line.as_bytes()));
            BufReader::with_capacity(1 << 18, far).read_until(b'\n', &mut received)
        })?;
        // The daemon goes through a request once for its version.
        serde_json::from_slice::<serde::de::IgnoredAny>(&received)?;
        let Request::Check(batch) = serde_json::from_slice(&received)? else {
            bail!("not a batch")
        };
        check(&batch.checks)
    })
}

/// Prints the best of several batches, by the clock and by the time of all threads together. The
/// second depends on neither the number of cores nor their other work.
fn report(what: &str, batch: impl Fn() -> Result<()>) -> Result<()> {
    let spent = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (mut clock, mut processor) = (Duration::MAX, Duration::MAX);
    for _ in 0..15 {
        let (start, before) = (Instant::now(), spent()?);
        batch()?;
        clock = clock.min(start.elapsed());
        processor = processor.min(spent()?.saturating_sub(before));
    }
    let paths = f64::from(u32::try_from(CHECKS_MAX)?);
    for (unit, best) in [("second", clock), ("second of processor time", processor)] {
        println!("{what}, paths a {unit}: {:.0}", paths / best.as_secs_f64());
    }
    Ok(())
}
