//! Runs the guests' tests side by side, since one guest alone often leaves a core idle.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::{iter, panic, thread};

use anyhow::Result;

use super::plan::{self, Plan};
use super::tally::Tally;
use crate::process::command;
use crate::vm::{self, Guest};

const AT_ONCE: usize = 2;

/// The guests that are still to run.
#[derive(Default)]
pub struct Guests(Vec<(Guest, Plan)>);

impl Guests {
    /// Installs at once what `guest` needs: guests share this machine's root, so it must not
    /// change while one runs.
    pub fn add(&mut self, guest: Guest, plan: Plan, extra: &[OsString]) -> Result<()> {
        guest.install()?;
        let timeout = plan::seconds_per_step() * (plan.steps.len() as u64 + 1);
        let visible = extra.iter().map(PathBuf::from).collect();
        self.0.push((Guest { timeout, visible, ..guest }, plan));
        Ok(())
    }

    pub fn run(self, tally: &mut Tally) {
        let waiting = Mutex::new(self.0.into_iter());
        let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            let mut tally = Tally::default();
            for (guest, plan) in iter::from_fn(next) {
                if let Err(error) = run_one(guest, &plan, &mut tally) {
                    tally.step(plan.place.to_string(), || Err(error));
                }
            }
            tally
        };
        thread::scope(|scope| {
            for worker in [(); AT_ONCE].map(|()| scope.spawn(work)) {
                tally.append(worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            }
        });
    }
}

fn run_one(guest: Guest, plan: &Plan, tally: &mut Tally) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let guest = Guest { share: Some(folder.path().into()), ..guest };
    plan.delegate(folder.path(), tally, || {
        guest.run_to_success(&command!(vm::XTASK, "run-plan", folder.path()))
    })
}
