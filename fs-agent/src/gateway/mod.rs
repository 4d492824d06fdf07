//! A run's verdicts for tools that work on its workspace from outside the sandbox.
//!
//! Paths start at the workspace root. Links are followed and judged as in the run, and whatever
//! ends outside the workspace is refused. All of it happens with the calling thread's credentials.
//!
//! ```
//! use std::sync::Arc;
//!
//! use fs_agent::confinement::{Confinement, Terms};
//! use fs_agent::gateway::{Act, Check, Flag, Gateway};
//! use fs_agent::{events::Context, layout::Layout, policy::Policy};
//! # use std::os::fd::AsFd;
//!
//! let workspace = tempfile::tempdir()?;
//! std::os::unix::fs::symlink(".env", workspace.path().join("notes"))?;
//! let policy = Policy::from_json(r#"{"deny": ["**/.env"]}"#, "policy")?;
//! let layout = Layout::here(workspace.path())?;
//! let terms = Terms::for_container(policy, &layout, std::fs::File::open("/")?.as_fd())?;
//! let confinement = Arc::new(Confinement::new(terms, layout)?);
//! let gateway = Gateway::new(confinement, Context::default(), |events| println!("{events:?}"))?;
//!
//! assert!(gateway.open(b"notes", &[Flag::Write, Flag::Create], 0o666).is_err());
//! assert!(gateway.check(&[Check::new(Act::Mkdir, "src")]).is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod batch;
mod files;
mod question;
mod visit;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

pub use self::files::ENTRIES_MAX;
pub use self::question::{Act, Check, Entry, Failed, Flag, Kind, Stop};
use crate::confinement::Confinement;
use crate::events::{Context, Event};
use crate::layout::Layout;
use crate::resolve::{Location, Reach, Resolver, Ward};

/// How long a batch or a listing may take. A run can lay links that make each path thousands of
/// times dearer than an ordinary one.
pub const BUDGET: Duration = Duration::from_secs(5);
/// The error of whatever was left undone when the [`BUDGET`] ran out.
pub const OVER_BUDGET: Errno = Errno::TIME;

/// Takes the events of the run at an index.
type Journal<'a> = Box<dyn Fn(usize, Vec<Event>) + Send + Sync + 'a>;

/// One of the runs whose rules apply.
#[derive(Debug)]
pub(crate) struct Rules {
    pub confinement: Arc<Confinement>,
    /// Its workspace as the asker sees it.
    pub layout: Layout,
    pub context: Context,
    pub is_revoked: bool,
}

/// The process that events name, and its `/`.
#[derive(Debug)]
pub(crate) struct Asker {
    pub pid: u32,
    pub program: BString,
    pub root: OwnedFd,
}

/// Checks, lists and opens a workspace's files under a run's policy.
pub struct Gateway<'a> {
    resolver: Resolver,
    /// Outermost first, and never empty.
    wards: Vec<Arc<Ward>>,
    contexts: Vec<Context>,
    pid: u32,
    program: BString,
    journal: Journal<'a>,
}

impl<'a> Gateway<'a> {
    /// A gateway to the workspace of `confinement`, as this process sees it. Each call gives its
    /// refusals and changes to `journal` before it returns.
    ///
    /// # Errors
    /// If the workspace or `/proc` cannot be reached.
    pub fn new(
        confinement: Arc<Confinement>,
        context: Context,
        journal: impl Fn(Vec<Event>) + Send + Sync + 'a,
    ) -> io::Result<Self> {
        let asker = Asker {
            pid: std::process::id(),
            program: rustix::thread::name()?.into_bytes().into(),
            root: rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
        };
        let layout = confinement.layout().clone();
        let own = Rules { confinement, layout, context, is_revoked: false };
        Self::nested(asker, Vec::new(), own, Box::new(move |_, events| journal(events)))
    }

    /// A gateway to the workspace of `own`, a run inside the `outer` ones.
    pub(crate) fn nested(
        asker: Asker,
        outer: Vec<Rules>,
        own: Rules,
        journal: Journal<'a>,
    ) -> io::Result<Self> {
        let resolver = Resolver::new(asker.root, &own.layout)?;
        let (mut wards, mut contexts) = (Vec::new(), Vec::new());
        let outer = outer.into_iter().map(|rules| (rules, Reach::Everywhere));
        for (rules, reach) in outer.chain([(own, Reach::Workspace)]) {
            let reach = if rules.is_revoked { Reach::Nowhere } else { reach };
            wards.push(Arc::new(Ward::seen_as(&resolver, rules.confinement, rules.layout, reach)?));
            contexts.push(rules.context);
        }
        Ok(Self { resolver, wards, contexts, pid: asker.pid, program: asker.program, journal })
    }

    /// Each run's workspace root, outermost first.
    pub(crate) fn workspaces(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.wards.iter().map(|ward| ward.workspace())
    }

    fn at<'b>(&'b self, path: &'b [u8]) -> Location<'b> {
        Location { folder: self.workspaces().last(), path }
    }
}
