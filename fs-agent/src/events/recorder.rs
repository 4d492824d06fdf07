//! Turns one run's observations into events.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::SystemTime;

use fs_common::rules::{EXDEV, Reason, Side};

use super::{Context, Event, Tally, kind};
use crate::confinement::Confinement;
use crate::layout::Place;
use crate::observation::{Attempt, Backend, Observation};

/// Held by refusals, and as much again by changes, so that a busy build cannot crowd refusals out.
const HELD_MAX: usize = 2 << 20;
/// What an attempt takes beside its names.
const OVERHEAD: usize = 256;

/// Folds repeats until it is flushed. What it was told is always recorded or counted as lost.
#[derive(Debug)]
pub struct Recorder {
    context: Context,
    confinement: Arc<Confinement>,
    backend: Backend,
    /// Runs choose the keys, so this keeps the standard hasher, which they cannot flood.
    folds: HashMap<Attempt, Fold>,
    /// The bytes held by changes and by refusals.
    held: [usize; 2],
    lost: Tally,
}

/// The first of some equal attempts, and how many there were.
#[derive(Debug)]
struct Fold {
    order: usize,
    pid: u32,
    at: SystemTime,
    count: u64,
}

impl Recorder {
    /// A recorder for a run under `confinement`. It allocates nothing until it observes.
    pub fn new(context: Context, confinement: Arc<Confinement>, backend: Backend) -> Self {
        let (folds, held, lost) = Default::default();
        Self { context, confinement, backend, folds, held, lost }
    }

    /// Takes a refusal or an allowed change.
    pub fn observe(&mut self, observation: Observation) {
        let Observation { attempt, pid, at } = observation;
        let is_refusal = attempt.refusal.is_some();
        let places = attempt.path.iter().chain(&attempt.target);
        let size = OVERHEAD + places.map(|place| place.path().len()).sum::<usize>();
        let (order, held) = (self.folds.len(), &mut self.held[usize::from(is_refusal)]);
        match self.folds.entry(attempt) {
            Entry::Occupied(fold) => fold.into_mut().count += 1,
            Entry::Vacant(vacancy) if *held < HELD_MAX => {
                *held += size;
                vacancy.insert(Fold { order, pid, at, count: 1 });
            }
            Entry::Vacant(_) => self.lost(is_refusal.into(), (!is_refusal).into()),
        }
    }

    /// Counts what the backend itself could not pass on.
    pub fn lost(&mut self, refusals: u64, changes: u64) {
        self.lost += Tally { refusals, changes, others: 0 };
    }

    /// Whether it asks to be flushed now. It takes as much again before it loses any detail.
    pub fn is_full(&self) -> bool {
        self.held.iter().any(|&held| held >= HELD_MAX / 2)
    }

    /// Whether a flush would give nothing.
    pub fn is_empty(&self) -> bool {
        self.folds.is_empty() && self.lost == Tally::default()
    }

    /// The events since the last flush, in the order of their first occurrence, and then the count
    /// of any that were lost. The recorder gives its memory back.
    pub fn flush(&mut self) -> Vec<Event> {
        self.held = [0; 2];
        let mut folds: Vec<_> = std::mem::take(&mut self.folds).into_iter().collect();
        folds.sort_unstable_by_key(|(_, fold)| fold.order);
        let lost = Some(std::mem::take(&mut self.lost)).filter(|lost| lost.total() > 0);
        let version = LazyCell::new(|| self.confinement.version().to_string());
        let events = folds.iter().map(|(attempt, fold)| self.event(attempt, fold));
        events
            .chain(lost.map(|lost| Event::lost(&self.context, lost, "overflow")))
            .map(|event| event.with("policy_version", version.as_str()))
            .collect()
    }

    fn event(&self, attempt: &Attempt, fold: &Fold) -> Event {
        let (kind, result) = match attempt.refusal {
            Some(_) => (kind::DENIED, "denied"),
            None => (kind::CHANGED, "allowed"),
        };
        let mut event = Event::new(kind, &self.context)
            .at(fold.at)
            .with("operation", attempt.operation.word())
            .with("result", result)
            .with_name("program", &attempt.program)
            .with("pid", fold.pid)
            .with("backend", serde_json::to_value(self.backend).ok())
            .with("count", fold.count);
        for (key, place) in [("path", &attempt.path), ("target", &attempt.target)] {
            if let Some(place) = place {
                event = event.with_name(key, place.path());
            }
        }
        match attempt.refusal {
            Some((reason, side)) => self.explain(event, attempt, reason, side),
            None => event,
        }
    }

    fn explain(&self, event: Event, attempt: &Attempt, reason: Reason, side: Side) -> Event {
        let event = event
            .with("reason", reason.word())
            .with("errno", if reason.errno() == EXDEV { "EXDEV" } else { "EACCES" });
        let place: Option<&Place> = match side {
            Side::Source => attempt.path.as_ref(),
            Side::Target => attempt.target.as_ref().or(attempt.path.as_ref()),
        };
        let operation = match reason {
            Reason::Policy | Reason::ReadOnlySource => Some(attempt.operation),
            // A link or a rename meets this rule when what it moves is a symlink.
            Reason::GuardedParent => Some(fs_common::rules::Operation::Symlink),
            _ => None,
        };
        let decision = operation.zip(place).map(|(op, place)| self.confinement.explain(op, place));
        // A run that was tightened since can have a refusal that this policy does not explain.
        let Some(decision) = decision.filter(|decision| !decision.allowed) else {
            return event.with("explanation", in_words(reason));
        };
        let explanation = match reason {
            Reason::Policy => decision.to_string(),
            _ => format!("{decision}; {}", in_words(reason)),
        };
        event
            .with("explanation", explanation)
            .with("list", decision.list.map(crate::confinement::List::word))
            .with("rule", decision.rule)
            .with("layer", decision.layer)
    }
}

fn in_words(reason: Reason) -> &'static str {
    match reason {
        Reason::Policy => "the policy does not allow it",
        Reason::GuardedParent => "a symlink here would redirect the paths that it guards",
        Reason::RightsChange => {
            "the folder's files would change their rights (EXDEV: tools such as mv copy instead)"
        }
        Reason::ReadOnlySource => {
            "a hard link would make the file writable (EXDEV: installers copy instead)"
        }
        Reason::Anchor => "the workspace root, mounts and the folders above them stay in place",
        Reason::ForeignSocket => {
            "the socket belongs to something outside the run (see host.connect)"
        }
        Reason::Escape => "it could get round the policy",
        Reason::Revoked => "the run was revoked",
        Reason::TooDeep => "the path is too long to judge",
        Reason::Disconnected => "the file has no known path",
        Reason::UnknownMount => "its filesystem was mounted after the run began",
        Reason::CaseInsensitive => "a folder on the path ignores case, so globs cannot be exact",
        Reason::Unstable => "the path kept changing while it was judged",
        Reason::OtherWorkspace => {
            "the container would not have the folders that were registered as its workspace"
        }
        Reason::Private => {
            "it, or a folder above it, is private to its owner, and the run did not make it"
        }
        Reason::HardLink => {
            "it has other hard links, which would change too; replace the file instead"
        }
        Reason::GitObject => {
            "a run can add to git's objects, but cannot change or remove those of others"
        }
        Reason::Privileged => {
            "the container is privileged, so no policy can hold it (see allow_docker_socket)"
        }
        Reason::Unreadable => "the path or the caller's arguments could not be read",
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use fs_common::rules::Operation;
    use serde_json::{Value, json};

    use super::*;
    use crate::confinement::Terms;
    use crate::layout::Layout;
    use crate::policy::Policy;

    fn recorder() -> Recorder {
        let rules = r#"{"write": ["src/**", ".git*"], "deny": ["**/*.pem", ".github/ci"]}"#;
        let workspace = tempfile::tempdir().unwrap();
        let layout = Layout::here(workspace.path()).unwrap();
        let root = std::fs::File::open("/").unwrap();
        let policy = Policy::from_json(rules, "policy").unwrap();
        let terms = Terms::for_container(policy, &layout, root.as_fd()).unwrap();
        let confinement = Confinement::new(terms, layout).unwrap();
        Recorder::new(Context::default(), Arc::new(confinement), Backend::Bpf)
    }

    fn saw(operation: Operation, paths: &[&str], refusal: Option<(Reason, Side)>) -> Observation {
        let place = |at: usize| paths.get(at).map(|&path| Place::Workspace(path.into()));
        let attempt =
            Attempt { operation, path: place(0), target: place(1), refusal, program: "mv".into() };
        Observation { attempt, pid: 7, at: SystemTime::now() }
    }

    const BY_POLICY: Option<(Reason, Side)> = Some((Reason::Policy, Side::Source));

    #[test]
    fn repeats_fold_and_keep_their_order() {
        let mut recorder = recorder();
        for _ in 0..3 {
            recorder.observe(saw(Operation::Read, &["a.pem"], BY_POLICY));
            recorder.observe(saw(Operation::Rename, &["src/a", "src/b"], None));
        }
        let version = recorder.confinement.version().to_string();
        let events: Vec<Value> =
            recorder.flush().iter().map(|e| json!([e.kind(), e.data()])).collect();
        let refusal = json!({"operation": "read", "path": "a.pem", "result": "denied", "count": 3,
            "errno": "EACCES", "reason": "policy", "list": "deny", "rule": "**/*.pem",
            "explanation": "deny **/*.pem (policy:1)", "program": "mv", "pid": 7, "backend": "bpf",
            "policy_version": version});
        let change = json!({"operation": "rename", "path": "src/a", "target": "src/b", "count": 3,
            "result": "allowed", "program": "mv", "pid": 7, "backend": "bpf", "policy_version": version});
        assert_eq!(events, [json!([kind::DENIED, refusal]), json!([kind::CHANGED, change])]);
        assert!(recorder.is_empty());
    }

    #[test]
    fn a_refusal_names_the_rule_of_the_path_at_fault() {
        use Operation::{Link, Mount, Rename};
        use Side::{Source, Target};
        let cases = [
            (Rename, &["src/a", "src/a.pem"][..], Reason::Policy, Target, "deny **/*.pem"),
            (Rename, &["docs/a", "src/a.pem"], Reason::Policy, Source, "no write rule matches"),
            (Rename, &["src/link", ".github"], Reason::GuardedParent, Target, "deny .github/ci"),
            (Link, &["docs/a", "src/a"], Reason::ReadOnlySource, Source, "installers copy instead"),
            (Rename, &["src/a", ".gitx"], Reason::RightsChange, Target, "mv copy instead"),
            (Mount, &[], Reason::Escape, Source, "could get round the policy"),
        ];
        let mut recorder = recorder();
        for (operation, paths, reason, side, expected) in cases {
            recorder.observe(saw(operation, paths, Some((reason, side))));
            let event = recorder.flush().remove(0);
            assert!(event.text("explanation").unwrap().contains(expected), "{event:?}");
            assert_eq!(event.text("errno") == Some("EXDEV"), expected.contains("copy"));
        }
    }

    #[test]
    fn an_unflushed_flood_is_counted_and_changes_cannot_crowd_out_a_refusal() {
        let mut recorder = recorder();
        for number in 0..20_000 {
            assert_eq!(recorder.lost.total() > 0, number > HELD_MAX / (OVERHEAD + 256));
            recorder.observe(saw(Operation::Create, &[&format!("{number:0256}")], None));
        }
        assert!(recorder.is_full());
        recorder.observe(saw(Operation::Read, &["a.pem"], BY_POLICY));
        recorder.lost(5, 0);
        let events = recorder.flush();
        let mut issued = Tally::default();
        for event in &events {
            issued += event.tally();
        }
        assert_eq!(issued, Tally { refusals: 6, changes: 20_000, others: 0 });
        let [.., refusal, lost] = &events[..] else { panic!() };
        assert_eq!((refusal.text("path"), lost.kind()), (Some("a.pem"), kind::EVENTS_LOST));
        assert!(!recorder.is_full() && recorder.is_empty());
    }
}
