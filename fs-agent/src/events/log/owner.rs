//! Whose share of the log, the queue and journald an event counts against.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::events::Scope;
use crate::protocol::local_prefix;

/// A run, and the user who named it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::events) struct Owner {
    /// A hash of the project and the run's name.
    pub(super) run: i64,
    /// `None` for a run that a controller registered.
    pub(super) uid: Option<u32>,
}

/// Gets one share. A user can invent any number of run names, so all of them are one account.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::events) enum Account {
    User(u32),
    RegisteredRun(i64),
}

impl Owner {
    pub(in crate::events) fn of(scope: &Scope) -> Self {
        let mut hasher = DefaultHasher::new();
        (&scope.project, &scope.run).hash(&mut hasher);
        Self { run: hasher.finish().cast_signed(), uid: peer_uid(scope) }
    }

    pub(in crate::events) fn account(self) -> Account {
        self.uid.map_or(Account::RegisteredRun(self.run), Account::User)
    }
}

/// The daemon keeps a name that a peer chose only if it starts with `local-UID-`, with the uid from
/// the socket's credentials. Otherwise the event has no run, and that uid is its actor.
fn peer_uid(scope: &Scope) -> Option<u32> {
    let digits = match &scope.run {
        Some(run) => run.as_str().strip_prefix(&local_prefix(None))?.split_once('-')?.0,
        None => scope.actor.as_ref()?.id.as_str().strip_prefix("uid:")?,
    };
    digits.parse().ok()
}
