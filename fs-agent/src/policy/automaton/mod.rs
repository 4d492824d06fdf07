//! Compiles rules to the minimal automaton over path bytes.
//!
//! The patterns become tries that share their tails ([`nfa`]); the subset construction runs over
//! characters and drops every rule that can no longer matter ([`subsets`]); characters become
//! bytes ([`utf8`]); equal states merge ([`minimize`]). States stay sparse until the table is
//! written ([`table`]), so the cost follows the patterns' length rather than the alphabet's.

mod alphabet;
pub(crate) mod cache;
mod graft;
mod graph;
mod interner;
mod minimize;
mod nfa;
mod search;
mod subsets;
mod table;
mod utf8;

use std::fmt;
use std::sync::LazyLock;

use fs_common::automaton::{Rights, State, Table};

pub(crate) use self::graft::Roots;
pub use self::search::Span;
use super::Pattern;
use super::rulebook::Rulebook;

/// The size of the largest table, in 32-bit words.
pub const MAX_TABLE_WORDS: usize = 8 << 20;

/// A policy whose automaton would be too large.
#[derive(Clone, Debug, thiserror::Error)]
pub struct CompileError {
    /// The patterns that add the most states, worst first.
    pub culprits: Vec<Pattern>,
}

impl fmt::Display for CompileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the policy is too complex to compile")?;
        if self.culprits.is_empty() {
            return f.write_str("; use fewer or shorter patterns");
        }
        let culprits: Vec<_> = self.culprits.iter().map(|p| format!("{:?}", p.as_bstr())).collect();
        write!(
            f,
            ", mostly because of {}; wildcards that follow a `*` or `**` multiply, so use fewer \
             of them or name the folder that they apply in",
            culprits.join(", ")
        )
    }
}

/// A stage of the compiler has passed its limit.
struct Overflow;

/// The rights of every path, as a table in the format of [`fs_common::automaton`].
///
/// Two folders have the same [`Table::beneath`] state exactly when every path beneath them has the
/// same rights.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Automaton {
    words: Vec<u32>,
    classes: [u8; 256],
    stride: u32,
    root: State,
}

impl Automaton {
    pub(crate) fn new(rules: &Rulebook<'_>) -> Result<Self, CompileError> {
        Self::with_roots(rules, None)
    }

    /// The automaton in which `rules` hold from each of `roots` as they do from the root.
    pub(crate) fn with_roots(
        rules: &Rulebook<'_>,
        roots: Option<&Roots<'_>>,
    ) -> Result<Self, CompileError> {
        let Some(file) = cache::file_for(rules, roots) else { return Self::compile(rules, roots) };
        if let Some(automaton) = cache::load(&file) {
            return Ok(automaton);
        }
        // If it cannot be stored, the next launch only takes longer.
        Self::compile(rules, roots).inspect(|automaton| _ = cache::store(&file, automaton))
    }

    fn compile(rules: &Rulebook<'_>, roots: Option<&Roots<'_>>) -> Result<Self, CompileError> {
        let nfa = nfa::Nfa::new(rules).map_err(|Overflow| CompileError { culprits: Vec::new() })?;
        let (graph, culprits) = subsets::determinize(&nfa);
        let finish = |graph| {
            let mut graph = utf8::to_bytes(graph, &nfa.alphabet)?;
            if let Some(roots) = roots {
                graft::graft(&mut graph, roots)?;
                if !roots.across.is_empty() {
                    let nfa = nfa::Nfa::new(&roots.across)?;
                    let across = utf8::to_bytes(subsets::determinize(&nfa).0?, &nfa.alphabet)?;
                    graph = graft::meet(&graph, &across)?;
                }
            }
            let reversed = graph.reversed();
            graph.trim_folder_rights(&reversed);
            let blocks = minimize::blocks(&graph, &reversed);
            drop(reversed);
            table::write(&graph, &blocks)
        };
        graph.and_then(finish).map_err(|Overflow| CompileError { culprits: culprits() })
    }

    /// The automaton that gives no path any right.
    pub(crate) fn closed() -> &'static Self {
        static CLOSED: LazyLock<Automaton> = LazyLock::new(|| Automaton {
            words: vec![0; 2],
            classes: std::array::from_fn(|byte| u8::from(byte != 0)),
            stride: 2,
            root: State(0),
        });
        &CLOSED
    }

    /// The state of the root folder.
    pub fn root(&self) -> State {
        self.root
    }

    /// The table, row after row.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The column for each byte.
    pub fn classes(&self) -> &[u8; 256] {
        &self.classes
    }

    /// The words in a row: the rights, then a state for each class of bytes.
    pub fn stride(&self) -> u32 {
        self.stride
    }

    /// The number of states.
    pub fn states(&self) -> usize {
        self.words.len() / self.stride as usize
    }

    /// The state of `path`, which starts at the root, with or without a `/`.
    pub fn state_of(&self, path: &[u8]) -> State {
        self.descend(self.root, path.strip_prefix(b"/").unwrap_or(path))
    }

    /// The rights of `path`, which starts at the root, with or without a `/`.
    pub fn rights_of(&self, path: &[u8]) -> Rights {
        self.rights(self.state_of(path))
    }
}

impl Table for Automaton {
    /// An index outside the table, which only a NUL in a path can lead to, gives no rights.
    #[inline]
    fn word(&self, index: u32) -> u32 {
        self.words.get(index as usize).copied().unwrap_or(0)
    }

    #[inline]
    fn class(&self, byte: u8) -> u8 {
        self.classes[usize::from(byte)]
    }
}

impl fmt::Debug for Automaton {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Automaton({} states of {} words)", self.states(), self.stride)
    }
}

/// An index as a table word.
#[expect(clippy::cast_possible_truncation, reason = "every stage stops far below 2^32 entries")]
const fn id(index: usize) -> u32 {
    index as u32
}
