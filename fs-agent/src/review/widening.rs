//! Whether one policy allows more than another on this machine.

use std::collections::BTreeSet;

use fs_common::automaton::Rights;

use super::diff::Diff;
use crate::confinement::{Confinement, Terms, TermsError, User};
use crate::layout::Layout;
use crate::policy::{CompileError, Policy};
use crate::text::quoted;

/// Why two policies cannot be compared.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CompareError {
    /// They are too complex.
    #[error(transparent)]
    Compile(#[from] CompileError),
    /// One of them cannot be applied here.
    #[error(transparent)]
    Terms(#[from] TermsError),
}

/// Something that `new` allows and `old` refuses, in words, or `None` if there is provably nothing.
///
/// The texts do not settle it. `~/data/x` may be a link that leads out of `~/data`, and `~/.ssh`
/// opens what `~` leaves closed. So both are also compared as they would be enforced.
///
/// # Errors
/// If either cannot be compiled, or the two are too complex together.
pub fn first_widening(
    old: &Policy,
    new: &Policy,
    layout: &Layout,
    user: &User,
) -> Result<Option<String>, CompareError> {
    if old.canonical() == new.canonical() {
        return Ok(None);
    }
    if let Some(widening) = Diff::new(old, new)?.widenings.first() {
        return Ok(Some(widening.to_string()));
    }
    if let Some(change) = super::placeholders::first_change(old, new) {
        return Ok(Some(change));
    }
    let profiles: BTreeSet<_> = old.profiles().keys().chain(new.profiles().keys()).collect();
    for profile in [None].into_iter().chain(profiles.into_iter().map(Some)) {
        let compile = |policy: &Policy| -> Result<_, CompareError> {
            let terms = Terms::for_user(policy.with_profile(profile), layout, user)?;
            Ok(Confinement::new(terms, layout.clone())?)
        };
        let (old, new) = (compile(old)?, compile(new)?);
        let gains = |old: Rights, new: Rights| {
            let rights = [Rights::READ, Rights::WRITE, Rights::WRITE_DATA, Rights::CONNECT];
            rights.iter().any(|&right| new.contains(right) && !old.contains(right))
        };
        for (root, old, new) in
            [("", old.inside(), new.inside()), ("/", old.outside(), new.outside())]
        {
            if let Some(path) = old.witness(new, gains)? {
                return Ok(Some(format!("use {root}{}", quoted(&path))));
            }
        }
    }
    Ok(None)
}
