//! Keeps registered runs from git's copies of denied files.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::blobs::Blob;
use super::caller::Role;
use super::run::Run;
use super::service::Service;
use super::view::View;
use crate::confinement::Confinement;
use crate::events::Event;
use crate::history::{self, Reader};
use crate::protocol::{Code, Failure};

type Compiled = (Arc<Confinement>, Blob);

/// When a run's rules are compiled.
#[derive(Clone, Copy)]
pub enum Occasion {
    /// A tracked file that is denied, or a copy that cannot be closed, refuses the registration.
    Registration {
        /// Whether the request has `allow_git_history`.
        accepts: bool,
    },
    /// Nobody could be told of a refusal, so whatever git holds is closed.
    Review,
}

impl Service {
    /// Compiles the policy of `run` for `view`, after closing git's copies there. Also returns the
    /// event which records that the run may read them.
    pub fn apply_with_copies(
        &self,
        run: &Run,
        view: &View,
        occasion: Occasion,
    ) -> Result<(Compiled, Option<Event>), Failure> {
        let mut compiled = self.apply(run.policy.parse()?, &run.context, view)?;
        let (root, user) = (Some(view.root.as_fd()), Some(&view.owner));
        let reader = Reader { root, user, cache: Some(&self.history) };
        let is_allowed = self.allows_git_history(run)
            || matches!(occasion, Occasion::Registration { accepts: true });
        if !is_allowed {
            let mut terms = compiled.0.terms().clone();
            history::guard(&mut terms, &view.layout, root);
            compiled = self.compiler.compile(terms, &view.layout)?;
        }
        let closed = match occasion {
            Occasion::Registration { .. } => reader.close(&compiled.0, is_allowed, &run.context),
            Occasion::Review if is_allowed => return Ok((compiled, None)),
            Occasion::Review => reader.close_anyhow(&compiled.0),
        };
        let closed = closed.map_err(|error| Code::Unsafe.because(error))?;
        for notice in &closed.notices {
            tracing::info!(workspace = ?view.layout.workspace(), "{notice}");
        }
        let recompiled = closed.terms.map(|terms| self.compiler.compile(terms, &view.layout));
        Ok((recompiled.unwrap_or(Ok(compiled))?, closed.accepted))
    }

    /// Whether the caller is in a run that may read git's copies.
    pub fn git_history(&self, role: &Role) -> bool {
        let Role::Inside(Some(name)) = role else { return false };
        self.state().registry.runs().get(name).is_some_and(|run| self.allows_git_history(run))
    }

    fn allows_git_history(&self, run: &Run) -> bool {
        let projects = &self.config.allow_git_history;
        run.allows_git_history || run.context.project.iter().any(|it| projects.contains(it))
    }
}
