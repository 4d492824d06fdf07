//! The gateway as a library.

#[macro_use]
#[path = "../conformance/operations.rs"]
mod operations;
mod cases;
mod door;

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use fs_agent::confinement::{Confinement, Terms};
use fs_agent::gateway::{Check, ENTRIES_MAX, Entry, Failed, Flag, Gateway, Stop};
use fs_agent::layout::Layout;
use fs_agent::policy::Policy;
use fs_tests::{Errno, Event, Project};
use serde_json::{Value, json};

use crate::door::{Door, errno};

struct Way(Gateway<'static>, mpsc::Receiver<Vec<fs_agent::events::Event>>);

impl Door for Way {
    fn for_task(project: &Project, policy: &Value, task: Option<&str>) -> Self {
        let policy = Policy::from_json(&policy.to_string(), "policy").unwrap();
        let (layout, root) = (Layout::here(project.root()).unwrap(), File::open("/").unwrap());
        let terms = Terms::for_container(policy, &layout, root.as_fd()).unwrap();
        let terms = terms.for_task(task, &layout, root.as_fd()).unwrap();
        let confinement = Arc::new(Confinement::new(terms, layout).unwrap());
        let (sender, events) = mpsc::channel();
        let journal = move |events| sender.send(events).unwrap();
        let context = fs_agent::events::Context::default();
        Self(Gateway::new(confinement, context, journal).unwrap(), events)
    }

    fn check(&mut self, checks: Vec<Check>) -> Vec<Failed> {
        self.0.check(&checks)
    }

    fn list(&mut self, path: &str) -> Result<Vec<Entry>, Stop> {
        self.0.list(path.as_bytes())
    }

    fn open(&mut self, path: &[u8], flags: &[Flag]) -> Result<File, Stop> {
        self.0.open(path, flags, 0o666)
    }

    fn events(self) -> Vec<Event> {
        self.1.try_iter().flatten().map(|it| Event(serde_json::to_value(it).unwrap())).collect()
    }
}

#[test]
fn what_is_not_reached_within_the_budget_fails() {
    let (project, checks) = cases::maze();
    let Way(gateway, _events) = &Way::new(&project, &json!({"deny": ["secret"]}));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(errno(&gateway.list(b"maze").unwrap_err()), Errno::TIME));
        let failed = gateway.check(&checks);
        assert!(failed.iter().all(|it| errno(&it.stop) == Errno::TIME));
        assert_eq!(failed.last().unwrap().index, checks.len() - 1);
    });
    assert_eq!(gateway.check(&checks[..2]), []);
}

#[test]
fn entries_that_are_left_out_count_towards_the_limit() {
    let project = Project::with(&["file"]);
    // A link is made faster than a file, but a file has only so many.
    for number in 1..ENTRIES_MAX {
        let name = |number| project.path(format!("{number}.pem"));
        match (number - 1) % 1000 {
            0 => drop(File::create(name(number)).unwrap()),
            _ => std::fs::hard_link(name(number - 1), name(number)).unwrap(),
        }
    }
    let mut way = Way::new(&project, &json!({"deny": ["*.pem"]}));
    assert_eq!(way.list(".").unwrap().len(), 1);
    project.add(&["last.pem"]);
    assert_eq!(errno(&way.list(".").unwrap_err()), Errno::FBIG);
}
