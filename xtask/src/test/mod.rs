//! `cargo xtask test`: every check and test, on this machine and in guests.

mod git;
mod guests;
mod lint;
pub mod plan;
mod table;
mod tally;

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::guests::Guests;
use self::plan::{Plan, Step};
use self::table::{Place, Suite};
use self::tally::{Counts, Tally};
use crate::cargo::{self, Executable};
use crate::dist::{self, Dist};
use crate::process::{Run, command};
use crate::{demo, host};

/// The ordinary user, and its group.
const NOBODY: u32 = 65534;

#[derive(clap::Args)]
pub struct Options {
    /// Run only in these places
    #[arg(long = "in", value_name = "PLACE", value_delimiter = ',')]
    places: Vec<Place>,
    /// Run only these: a suite, a lint, `unit`, `doc`, `demo` or `extra`
    #[arg(long = "suite", value_name = "NAME", value_delimiter = ',')]
    suites: Vec<String>,
    /// Run only the tests whose names hold this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// A further test program, to run on every backend; it must print `N passed, N failed`
    #[arg(last = true)]
    extra: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let is_wanted = |place: &Place| {
        (options.places.is_empty() || options.places.contains(place))
            && (*place != Place::User || host::is_root())
    };
    let mut tally = Tally::default();
    let (mut executables, mut guests) = (None, Guests::default());
    for place in Place::value_variants().iter().copied().filter(is_wanted) {
        if place == Place::Lint {
            if options.filter.is_none() {
                lint::run(|name| options.selects(name), &mut tally);
            }
            continue;
        }
        let executables = match &executables {
            Some(built) => built,
            None => executables.insert(cargo::build_tests()?),
        };
        if let Err(error) = run_in(place, options, executables, &mut guests, &mut tally) {
            tally.step(place.to_string(), || Err(error));
        }
    }
    guests.run(&mut tally);
    println!("\n{tally}");
    let total = tally.total();
    ensure!(total.passed + total.failed > 0, "no test matches");
    Ok(if total.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        self.suites.is_empty() || self.suites.iter().any(|suite| suite == name)
    }

    fn step(&self, name: String, test: &Executable, wants_daemon: bool) -> Step {
        let words = [test.path.clone().into(), "--quiet".into(), "--color=never".into()];
        let command = words.into_iter().chain(self.filter.iter().map(OsString::from)).collect();
        Step { name, command, folder: test.package.clone(), wants_daemon }
    }
}

/// Lists the steps that belong in `place`, and installs what they need.
fn steps(place: Place, options: &Options, executables: &[Executable]) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    let mut needs = [table::TOOLS, place.needs()].concat();
    let shares_daemon = place.has_bpf() && !place.is_service();
    let here = |name: &str, command| Step {
        name: name.into(),
        command,
        folder: "/".into(),
        wants_daemon: shares_daemon,
    };
    for test in executables.iter().filter(|it| it.is_test) {
        let suite = Suite::named(&test.name);
        if test.package != host::checkout().join("tests") || !test.is_suite {
            if place == Place::Native && options.selects("unit") {
                let mut step = options.step(format!("unit {}", test.name), test, false);
                if let Some(folder) = git::recent()? {
                    let path = env::var_os("PATH").unwrap_or_default();
                    step.set("PATH", &[folder.into(), path].join(OsStr::new(":")));
                }
                steps.push(step);
            }
        } else if suite.places.contains(&place) && options.selects(&test.name) {
            needs.extend(suite.needs);
            let wants_daemon = shares_daemon && !suite.starts_own_daemon;
            let mut step = options.step(test.name.clone(), test, wants_daemon);
            if let Some(package) = suite.npm {
                step.set("FS_AGENT_TEST_NPM_BIN", host::npm_package(package)?.as_ref());
            }
            steps.push(step);
        }
    }
    if options.filter.is_none() {
        if place == Place::Native && options.selects("doc") {
            let words = ["cargo", "test", "--workspace", "--locked", "--quiet", "--doc"];
            let step = here("doc", words.map(OsString::from).into());
            steps.push(Step { folder: host::checkout().into(), ..step });
        }
        let has_extra = !options.extra.is_empty() && options.selects("extra");
        if has_extra && table::DEFAULT.places.contains(&place) {
            steps.push(here("extra", options.extra.clone()));
        }
    }
    // One daemon serves the first steps, and is gone before the rest.
    steps.sort_by_key(|step| !step.wants_daemon);
    if !steps.is_empty() {
        host::require(&needs)?;
    }
    Ok(steps)
}

/// Runs the steps of `place`, or leaves them to `guests`.
fn run_in(
    place: Place,
    options: &Options,
    executables: &[Executable],
    guests: &mut Guests,
    tally: &mut Tally,
) -> Result<()> {
    if place == Place::Native && options.filter.is_none() && options.selects("demo") {
        let agent = cargo::program(executables, "fs-agent")?;
        tally.step(format!("{place}: demo"), || demo::show(&agent).map(|()| Counts::ONE_PASSED));
    }
    let steps = steps(place, options, executables)?;
    if steps.is_empty() {
        return Ok(());
    }
    let (agent, package) = if place.is_service() {
        let Dist { agent, package } = dist::build()?;
        (agent, Some(package))
    } else {
        (cargo::program(executables, "fs-agent")?, None)
    };
    let plan = Plan { place, agent, package, steps };
    match place.guest() {
        Some(guest) => guests.add(guest, plan, &options.extra),
        None if place == Place::User => run_as_nobody(plan, executables, tally),
        None => plan.run(tally, |_| Ok(())),
    }
}

/// The checkout may be closed to other users, as `/root` is, so this one runs copies.
fn run_as_nobody(mut plan: Plan, executables: &[Executable], tally: &mut Tally) -> Result<()> {
    let stage =
        tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir()?;
    let stage = stage.path();
    let built = plan.agent.parent().context("the agent has no folder")?.to_owned();
    let copy = |path: &Path| -> Result<PathBuf> {
        let Ok(relative) = path.strip_prefix(&built) else { return Ok(path.into()) };
        fs::copy(path, stage.join(relative))?;
        Ok(stage.join(relative))
    };
    let home = stage.join("home");
    fs::create_dir(stage.join("deps"))?;
    fs::create_dir(&home)?;
    chown(&home, Some(NOBODY), Some(NOBODY))?;
    for program in executables.iter().filter(|it| !it.is_test) {
        copy(&program.path)?;
    }
    plan.agent = copy(&plan.agent)?;
    for step in &mut plan.steps {
        step.command[0] = copy(step.command[0].as_ref())?.into();
        step.folder.clone_from(&home);
    }

    let (user, group) = (format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"));
    let mut nobody = command!("setpriv", user, group, "--clear-groups", stage.join("xtask"));
    nobody.arg("run-plan").arg(&home).current_dir(&home).env_clear().envs(host::settings());
    nobody.env("HOME", &home).env("PATH", format!("{}:/usr/local/bin", host::SYSTEM_PATH));
    plan.delegate(&home, tally, || nobody.run())
}
