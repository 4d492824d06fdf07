//! Works out the run that a registration adds a cgroup to, and what it inherits.

use super::blobs::Blob;
use super::registry::Registry;
use super::run::{Run, RunId};
use crate::events::{Context, Label};
use crate::policy::Policy;
use crate::protocol::{Code, Failure, Register, Standing};

/// The run that `request` adds a cgroup to: the one that exists, or a new one.
pub fn plan(
    registry: &Registry,
    name: &Label,
    request: &Register,
) -> Result<(RunId, Run), Failure> {
    let project = request.context.project.as_ref();
    let parent = request.parent.as_ref().map(|parent| registry.resolve(parent, project));
    let parent = parent.transpose()?.and_then(|id| registry.runs().get_key_value(&id));
    let id = match parent {
        Some((parent, _)) => RunId { name: name.clone(), project: parent.project.clone() },
        None => registry.resolve(name, project)?,
    };
    let Some(known) = registry.runs().get(&id) else {
        return Ok((id, first_registration(request, parent)?));
    };
    let conflict = |why: &str| Err(Code::Conflict.saying(format!("the run {name} {why}")));
    if known.standing == Standing::Revoked {
        return conflict("was revoked");
    }
    known.require_policy(&id)?;
    if let Some(what) = contradiction(&known.context, &request.context) {
        conflict(&format!("has another {what}"))
    } else if known.snapshot.is_empty() {
        // It was tightened while only its children were registered.
        let mut run = first_registration(request, parent)?;
        run.narrow(known.policy.parse()?)?;
        run.context.project.clone_from(&id.project);
        Ok((id, run))
    } else if known.snapshot != request.policy.version().to_string() {
        conflict(&format!("has the snapshot {}, which cannot be replaced", known.snapshot))
    } else if known.ancestors.last() != request.parent.as_ref() {
        conflict("has another parent")
    } else {
        Ok((id, known.clone()))
    }
}

fn first_registration(request: &Register, parent: Option<(&RunId, &Run)>) -> Result<Run, Failure> {
    let mut run = new_run(request.context.clone(), &request.policy, parent)?;
    run.allows_git_history = request.allow_git_history;
    // A parent that only delegates, or has been idle, has no container and so is not registered.
    if let Some(name) = request.parent.as_ref().filter(|_| parent.is_none()) {
        let states_policy = !request.policy.is_empty() || request.policy_version.is_some();
        if request.context.project.is_none() || !states_policy {
            return Err(Code::NotFound.saying(format!(
                "there is no parent run {name} to inherit from; give the child its project and its \
                 whole policy"
            )));
        }
        run.ancestors.push(name.clone());
    }
    Ok(run)
}

impl Run {
    /// Adds `layers` to the policy in its record.
    pub fn narrow(&mut self, layers: Policy) -> Result<(), Failure> {
        let mut policy: Policy = self.policy.parse()?;
        policy.narrow(layers);
        (self.policy, self.version) =
            (Blob::json(&policy.sourced())?, policy.version().to_string());
        if self.standing == Standing::Active {
            self.standing = Standing::Tightened;
        }
        Ok(())
    }
}

/// A run with no cgroup yet. A child has its parent's identity, and adds `own` to its policy.
pub fn new_run(
    mut context: Context,
    own: &Policy,
    parent: Option<(&RunId, &Run)>,
) -> Result<Run, Failure> {
    let (mut policy, mut ancestors) = (own.clone(), Vec::new());
    if let Some((id, parent)) = parent {
        if parent.standing == Standing::Revoked {
            return Err(Code::Conflict.saying("the parent run was revoked"));
        }
        parent.require_policy(id)?;
        if let Some(what) = contradiction(&parent.context, &context) {
            return Err(Code::Conflict.saying(format!("a child run has its parent's {what}")));
        }
        let Context { actor, execution_identity, project, run, task, parent_event } =
            parent.context.clone();
        let (task, parent_event) = (context.task.or(task), context.parent_event.or(parent_event));
        context =
            Context { actor, execution_identity, project, run: context.run, task, parent_event };
        ancestors.extend(parent.ancestors.iter().cloned().chain(run));
        // Temporality gives a child its parent's snapshot again, which adds nothing.
        policy = parent.policy.parse()?;
        if own.version().to_string() != parent.snapshot {
            policy.narrow(own.clone());
        }
    }
    Ok(Run {
        ancestors,
        snapshot: own.version().to_string(),
        policy: Blob::json(&policy.sourced())?,
        version: policy.version().to_string(),
        ..Run::new(context)
    })
}

/// The part of the identity that `given` states and `known` does not have.
fn contradiction(known: &Context, given: &Context) -> Option<&'static str> {
    let differences = [
        ("actor", given.actor.is_some() && given.actor != known.actor),
        (
            "execution identity",
            given.execution_identity.is_some()
                && given.execution_identity != known.execution_identity,
        ),
        ("project", given.project.is_some() && given.project != known.project),
    ];
    differences.into_iter().find_map(|(what, differs)| differs.then_some(what))
}
