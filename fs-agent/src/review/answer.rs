//! What a run would meet if it read or wrote a path.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_common::PATH_MAX;
use fs_common::rules::{Operation, Reason};
use serde::Serialize;

use super::{Named, Tone};
use crate::confinement::{Confinement, Decision, TermsError, resolve};
use crate::layout::Place;
use crate::policy::Version;

/// What is asked about a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Question {
    /// Reading, listing or executing it
    Read,
    /// Writing to it, or creating it if it is not there
    Write,
}

/// The verdict on one path.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    /// What was asked.
    pub operation: Question,
    /// The path as it was given.
    #[serde(flatten)]
    pub path: Named,
    /// The name that was judged: the path's end, or the link on the way that is refused.
    pub judged: Option<Named>,
    /// The verdict and the rule behind it.
    #[serde(flatten)]
    pub decision: Decision,
    /// The word for why it is refused.
    pub reason: Option<&'static str>,
    /// The policy's version.
    pub policy_version: Version,
}

impl Answer {
    /// Follows `path` from `folder` as the kernel would, judging each link and then the end.
    ///
    /// # Errors
    /// If the path cannot be looked up.
    pub fn new(
        confinement: &Confinement,
        question: Question,
        folder: &Path,
        path: &Path,
    ) -> Result<Self, TermsError> {
        let route = resolve(&folder.join(path))?;
        let last = match question {
            Question::Read => Operation::Read,
            Question::Write if route.exists => Operation::Write,
            Question::Write => Operation::Create,
        };
        let judge = |operation, path: &[u8]| match confinement.layout().locate(path) {
            None => (None, Decision::bare(false), Reason::Disconnected),
            Some(place) if place.path().len() + usize::from(is_inside(&place)) > PATH_MAX => {
                (None, Decision::bare(false), Reason::TooDeep)
            }
            Some(place) => {
                let judged = Named(place.path().into());
                (Some(judged), confinement.explain(operation, &place), Reason::Policy)
            }
        };
        let mut links = route.links.iter().map(|link| judge(Operation::Follow, link));
        let refused = links.find(|(_, decision, _)| !decision.allowed);
        let (judged, decision, reason) = refused.unwrap_or_else(|| judge(last, &route.end));
        Ok(Self {
            operation: question,
            path: Named(path.as_os_str().as_bytes().into()),
            judged,
            reason: (!decision.allowed).then_some(reason.word()),
            decision,
            policy_version: confinement.version(),
        })
    }
}

fn is_inside(place: &Place) -> bool {
    matches!(place, Place::Workspace(_))
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.decision.allowed { "allowed" } else { "refused" };
        let operation = if self.operation == Question::Read { "read" } else { "write" };
        Tone::of(self.decision.allowed).paint(f, verdict)?;
        write!(f, " {operation} {}", self.path)?;
        match &self.judged {
            None => writeln!(f, ": it cannot be judged ({})", self.reason.unwrap_or_default()),
            Some(judged) if *judged == self.path => writeln!(f, ": {}", self.decision),
            Some(judged) => writeln!(f, " (as {judged}): {}", self.decision),
        }
    }
}
