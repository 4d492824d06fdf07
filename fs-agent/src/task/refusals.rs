//! Holds a plan's claims against the policy.

use bstr::BString;
use fs_common::automaton::{Rights, State};
use fs_common::rules::Operation;
use rustc_hash::FxHashMap;

use super::claims::{self, Access, Claim, Outline};
use super::{Refused, Schedule, TaskError, TaskId};
use crate::confinement::Confinement;
use crate::layout::Place;
use crate::policy::Pattern;
use crate::review::Named;

/// What the policy makes of one pattern.
#[derive(Clone)]
struct Verdict {
    /// A path that it refuses, less the plain folder that the pattern starts with.
    refused: Option<BString>,
    allows_some: bool,
}

/// Two patterns that differ only in folders which the policy treats alike get the same verdict, so
/// most claims of a large plan need no search of their own.
pub(super) struct Judge<'a> {
    confinement: &'a Confinement,
    known: FxHashMap<(Option<State>, BString, Rights), Verdict>,
}

impl<'a> Judge<'a> {
    pub fn new(confinement: &'a Confinement) -> Self {
        Self { confinement, known: FxHashMap::default() }
    }

    /// Adds `claim` to `schedule` if the policy refuses any of it.
    pub fn add(
        &mut self,
        task: &TaskId,
        claim: &Claim,
        schedule: &mut Schedule,
    ) -> Result<(), TaskError> {
        let (operation, right) = match claim.access {
            Access::Read => (Operation::Read, Rights::READ),
            Access::Write => (Operation::Write, Rights::WRITE_DATA),
        };
        let (mut example, mut allows_some) = (None::<BString>, false);
        for pattern in claim.patterns(self.confinement.layout().workspace())? {
            let verdict = self.verdict(&pattern, right)?;
            let (folder, _) = pattern.split_literal();
            allows_some |= verdict.allows_some;
            let path = verdict.refused.as_ref().map(|rest| [&folder[..], rest].concat().into());
            example = example.into_iter().chain(path).min_by_key(|path| path.len());
        }
        let Some(path) = example else { return Ok(()) };
        let why = self.confinement.explain(operation, &Place::Workspace(path.clone())).to_string();
        let list = if allows_some { &mut schedule.restricted } else { &mut schedule.forbidden };
        let Claim { path: claim, access } = claim.clone();
        list.push(Refused { task: task.clone(), claim, access, path: Named(path), why });
        Ok(())
    }

    fn verdict(&mut self, pattern: &Pattern, right: Rights) -> Result<Verdict, TaskError> {
        let (folder, tail) = pattern.split_literal();
        // At the top no slash follows the folder, so a verdict from there fits no other.
        let state = (!folder.is_empty()).then(|| self.confinement.inside().state_of(&folder));
        let key = (state, tail.into(), right);
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        }
        let guessed = if pattern.is_path() { None } else { self.guess(pattern, &folder, right)? };
        let verdict =
            guessed.map_or_else(|| search(self.confinement, pattern, folder.len(), right), Ok)?;
        self.known.insert(key, verdict.clone());
        Ok(verdict)
    }

    /// The verdict, if it follows from that on the whole `folder` and from two likely paths.
    fn guess(
        &mut self,
        pattern: &Pattern,
        folder: &[u8],
        right: Rights,
    ) -> Result<Option<Verdict>, TaskError> {
        let whole = self.verdict(&Pattern::literal(folder).subtree(), right)?;
        let Some(refused) = &whole.refused else { return Ok(Some(whole)) };
        let Outline { sample, ending, .. } = Outline::of(pattern.clone());
        let is = |path: &[u8], allowed| {
            pattern.matches(path)
                && self.confinement.inside().rights_of(path).contains(right) == allowed
        };
        let refused = [&refused[..], b"/", &ending].concat();
        let holds = is(&sample, true) && is(&[folder, &refused].concat(), false);
        Ok(holds.then(|| Verdict { refused: Some(refused.into()), allows_some: true }))
    }
}

fn search(
    confinement: &Confinement,
    pattern: &Pattern,
    plain: usize,
    right: Rights,
) -> Result<Verdict, TaskError> {
    let area = claims::automaton([pattern])?;
    let find = |allowed| {
        area.witness(confinement.inside(), |claimed, rights| {
            claimed.contains(Rights::READ) && rights.contains(right) == allowed
        })
    };
    let refused = find(false)?.map(|path| BString::from(&path[plain..]));
    Ok(Verdict { allows_some: refused.is_none() || find(true)?.is_some(), refused })
}
