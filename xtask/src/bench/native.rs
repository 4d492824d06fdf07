//! Times on this machine: the Landlock backend and the policy compiler.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::contender::{Contender, race};
use super::figures::{Figures, Heading};
use super::policies::Size;
use super::probe::nanoseconds;
use super::{Group, Kit, peers, tree};
use crate::process::{Run, command};
use crate::{cargo, host};

const START: Heading = Heading::new("start", "Milliseconds to run `true`");
const OPEN: Heading = Heading::new("open", "Microseconds per open and close").with_chart();
const PATHS: Heading = Heading::new("paths", "Microseconds per open and close");
const WORK: Heading = Heading::new("work", "Milliseconds, start-up included");
const COMPILE: Heading = Heading::new("compile", "Milliseconds for one `fs-agent check`");
const EVENTS: Heading = Heading::new("events", "Measure");
const GATEWAY: Heading = Heading::new("gateway", "Batches of 100,000 reads");

pub fn measure(kit: &Kit, group: Group, figures: &mut Figures) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let workspace = folder.path();
    tree::start(workspace)?;
    match group {
        Group::Start => start(kit, workspace, figures),
        Group::Open => open(kit, workspace, figures),
        Group::Work => work(kit, workspace, figures),
        Group::Compile => compile(kit, workspace, figures),
        Group::Events => cargo_bench(kit, EVENTS, figures),
        Group::Gateway => cargo_bench(kit, GATEWAY, figures),
        _ => bail!("this group runs in a guest"),
    }
}

fn milliseconds(command: &mut Command) -> Result<f64> {
    Ok(nanoseconds(|| command.read().map(drop))? / 1e6)
}

/// No sandbox, fs-agent, and the peer that also judges each call.
fn rivals(kit: &Kit, workspace: &Path) -> Result<Vec<Contender>> {
    Ok(vec![
        Contender::unconfined(workspace),
        Contender::agent(kit, "landlock", Size::Small, workspace)?,
        peers::sandlock(workspace)?,
    ])
}

fn everyone(kit: &Kit, workspace: &Path) -> Result<Vec<Contender>> {
    let mut all = rivals(kit, workspace)?;
    for size in [Size::Large, Size::Medium] {
        all.insert(2, Contender::agent(kit, "landlock", size, workspace)?);
    }
    all.extend([peers::bubblewrap(workspace)?, peers::sandbox_runtime(kit, workspace)?]);
    Ok(all)
}

fn start(kit: &Kit, workspace: &Path, figures: &mut Figures) -> Result<()> {
    let contenders = everyone(kit, workspace)?;
    for (count, column) in [(10_000, "10,000 files"), (100_000, "100,000 files")] {
        eprintln!("measuring start-up on {column}");
        tree::add_sources(workspace, count)?;
        // The first start after another program's is colder than those in a row.
        let least_of_some = |contender: &Contender| {
            let (mut least, mut spent) = (f64::MAX, 0.0);
            while spent < 100.0 {
                let time = milliseconds(&mut contender.wrap(&command!("true")))?;
                (least, spent) = (least.min(time), spent + time);
            }
            Ok(least)
        };
        for (contender, time) in contenders.iter().zip(race(&contenders, 21, least_of_some)?) {
            figures.put(START, &contender.name, column, time);
        }
    }
    Ok(())
}

fn open(kit: &Kit, workspace: &Path, figures: &mut Figures) -> Result<()> {
    eprintln!("measuring opens");
    let opens = |contenders: &[Contender], file: &Path, threads: u32| {
        let calls = (400 / threads).to_string();
        let probe = command!(kit.xtask(), "probe", "open", file, calls, threads.to_string());
        race(contenders, 5, |contender| Ok(contender.probe::<1>(&probe)?[0] / 1e3))
    };
    let usual = workspace.join(tree::USUAL_FILE);
    let contenders = everyone(kit, workspace)?;
    for (contender, time) in contenders.iter().zip(opens(&contenders, &usual, 1)?) {
        figures.put(OPEN, &contender.name, "six levels deep", time);
    }

    let contenders = rivals(kit, workspace)?;
    let shapes = tree::add_shapes(workspace)?.into_iter().map(|(row, file)| (row, file, 1));
    let crowds = [2, 20].map(|threads| (format!("{threads} threads"), usual.clone(), threads));
    for (row, file, threads) in shapes.chain(crowds) {
        for (contender, time) in contenders.iter().zip(opens(&contenders, &file, threads)?) {
            figures.put(PATHS, &row, &contender.name, time);
        }
    }
    Ok(())
}

fn work(kit: &Kit, workspace: &Path, figures: &mut Figures) -> Result<()> {
    host::require(&[("rg", "ripgrep"), peers::NPM])?;
    let contenders = rivals(kit, workspace)?;
    // Each script starts in the workspace, and leaves nothing but what is in `out`.
    let out = workspace.join("out");
    let mut compare = |row: &str, script: &str| -> Result<()> {
        eprintln!("measuring {row}");
        let times = race(&contenders, 5, |contender| {
            fs::create_dir(&out)?;
            let time = milliseconds(&mut contender.wrap(&command!("sh", "-ec", script)));
            fs::remove_dir_all(&out)?;
            time
        })?;
        for (contender, time) in contenders.iter().zip(times) {
            figures.put(WORK, row, &contender.name, time);
        }
        Ok(())
    };

    tree::add_rust_program(&workspace.join("rust"))?;
    compare("`cargo build`", "cd rust; cargo build --offline --target-dir ../out")?;
    for (count, files) in [(10_000, "10,000 files"), (100_000, "100,000 files")] {
        tree::add_sources(workspace, count)?;
        compare(&format!("`rg`, {files}"), "rg --count 'ITEM.* 777;' crates")?;
        compare(&format!("`tar`, {files}"), "tar --create crates | wc --bytes")?;
    }
    for packages in [20, 200] {
        tree::add_npm_project(&workspace.join("npm"), packages)?;
        let script = "cd out; sed 's,file:,&../npm/,g' ../npm/package.json >package.json
            npm install --offline --no-audit --no-fund --no-update-notifier --cache .cache";
        compare(&format!("`npm install`, {packages} packages"), script)?;
    }
    Ok(())
}

fn compile(kit: &Kit, workspace: &Path, figures: &mut Figures) -> Result<()> {
    eprintln!("measuring compilation");
    let times = race(&Size::ALL, 31, |&size| {
        let mut check = command!(kit.agent(), "check", "--policy", kit.policy(size));
        milliseconds(check.args(["read", "--", tree::USUAL_FILE]).current_dir(workspace))
    })?;
    for (size, time) in Size::ALL.iter().zip(times) {
        figures.put(COMPILE, size.label(), "whole command", time);
    }
    Ok(())
}

/// These need the library's insides, so they are a benchmark of its own.
/// Runs the benchmark of `fs-agent` that has the heading's name.
fn cargo_bench(kit: &Kit, heading: Heading, figures: &mut Figures) -> Result<()> {
    eprintln!("measuring: {}", heading.key);
    let mut bench = cargo::command("bench");
    bench.args(["--locked", "--package=fs-agent", "--bench", heading.key, "--"]);
    for line in bench.arg(kit.policy(Size::Medium)).read()?.lines() {
        let parts = line.rsplit_once(": ").and_then(|(row, it)| Some((row, it.parse().ok()?)));
        let (row, figure) = parts.with_context(|| format!("no figure in {line:?}"))?;
        figures.put(heading, row, "57 patterns", figure);
    }
    Ok(())
}
