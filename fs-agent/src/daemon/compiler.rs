//! Compiled policies, kept for a while. Ten thousand runs cannot each hold their own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::blobs::{Blob, Key};
use super::lock;
use super::run::Member;
use crate::confinement::{Confinement, Terms};
use crate::layout::Layout;
use crate::protocol::{Bytes, Code, Failure};

/// The bytes of automata that are kept, beyond the latest.
const KEPT_MAX: usize = 16 << 20;
/// What an entry is taken to need beside its automata.
const OVERHEAD: usize = 64 << 10;

struct Entry {
    terms: Key,
    workspace: Bytes,
    confinement: Arc<Confinement>,
}

/// Of a result's layout only the workspace's path can be relied on: its mounts may be those of
/// another container with the same terms.
#[derive(Default)]
pub struct Compiler(Mutex<VecDeque<Entry>>);

impl Compiler {
    /// Compiles `terms`, and also returns them in the form in which they are stored.
    pub fn compile(
        &self,
        terms: Terms,
        layout: &Layout,
    ) -> Result<(Arc<Confinement>, Blob), Failure> {
        let blob = Blob::json(&terms)?;
        Ok((self.cached(&blob, &layout.workspace().into(), || Ok((terms, layout.clone())))?, blob))
    }

    /// What a member is held to.
    pub fn of(&self, member: &Member) -> Result<Arc<Confinement>, Failure> {
        self.cached(&member.terms, &member.workspace, || {
            Ok((member.terms.parse()?, member.layout()?))
        })
    }

    /// The same, unless that would take compiling.
    pub fn at_hand(&self, member: &Member) -> Option<Arc<Confinement>> {
        self.find(&member.terms, &member.workspace)
    }

    fn find(&self, terms: &Blob, workspace: &Bytes) -> Option<Arc<Confinement>> {
        let mut entries = lock(&self.0);
        let is_same = |entry: &Entry| entry.terms == terms.key() && entry.workspace == *workspace;
        let position = entries.iter().position(is_same)?;
        let entry = entries.remove(position)?;
        Some(Arc::clone(&entries.push_front_mut(entry).confinement))
    }

    fn cached(
        &self,
        terms: &Blob,
        workspace: &Bytes,
        parts: impl FnOnce() -> Result<(Terms, Layout), Failure>,
    ) -> Result<Arc<Confinement>, Failure> {
        if let Some(confinement) = self.find(terms, workspace) {
            return Ok(confinement);
        }
        let (parsed, layout) = parts()?;
        let compiled = Confinement::new(parsed, layout);
        let compiled = Arc::new(compiled.map_err(|error| Code::Invalid.because(error))?);
        let (mut entries, mut held) = (lock(&self.0), 0);
        entries.retain(|Entry { confinement, .. }| {
            held += OVERHEAD
                + size_of_val(confinement.inside().words())
                + size_of_val(confinement.outside().words());
            held <= KEPT_MAX
        });
        let (workspace, confinement) = (workspace.clone(), Arc::clone(&compiled));
        entries.push_front(Entry { terms: terms.key(), workspace, confinement });
        Ok(compiled)
    }
}
