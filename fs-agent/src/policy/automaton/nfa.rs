//! Turns each group of patterns into a trie whose equal tails are one node.
//!
//! Shared heads keep the sets of the subset construction small. Shared tails keep them few:
//! `a/**/*.go` and `b/**/*.go` are in the same node once past their first name.

use std::collections::BTreeMap;
use std::ops::Range;

use fs_common::automaton::Rights;
use rustc_hash::FxHashMap;

use super::alphabet::{Alphabet, SLASH, SymbolSet};
use super::interner::Interner;
use super::{Overflow, id};
use crate::policy::Pattern;
use crate::policy::pattern::{Class, GLOBSTAR, Token, Unit, tokens};
use crate::policy::rulebook::{Bar, Rulebook};

/// Labels from here on are not symbols: the classes by index, then `*` and `**`.
pub(super) const FIRST_CLASS: u32 = 1 << 24;
const STAR: u32 = u32::MAX - 1;
const DEEP: u32 = u32::MAX;

const MAX_NODES: usize = 1 << 20;
const MAX_CLASS_WORK: usize = 32 << 20;

/// What a match in a group means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// The path keeps the group's rights.
    Grant,
    /// The path loses them. Every pattern ends in `**`.
    Bar,
    /// The patterns of some bars with equal exceptions.
    Close,
    /// Follows each of those: the exceptions that only stop its bars from closing.
    Spare,
    /// Follows some of those pairs: the exceptions that open all their bars again.
    Reopen,
    /// Follows that: one node, which stands for any of those bars being closed.
    Closed,
}

pub(super) struct Group {
    pub effect: Effect,
    pub rights: Rights,
    pub pins_parents: bool,
    pub start: Option<u32>,
    /// For bars with exceptions, their [`Effect::Closed`] node.
    pub closed: Option<u32>,
}

/// How long a node stays active once it is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stay {
    Never,
    /// After a `*`.
    InName,
    /// After a `**`.
    Always,
}

pub(super) struct Node {
    pub group: u32,
    pub stay: Stay,
    /// Whether a name that ends here is a match.
    pub accepts: bool,
    /// The node after a `*` that starts here.
    pub star: Option<u32>,
    /// The node after a `**` that follows a name that ends here.
    pub deep: Option<u32>,
    pub slash: Option<u32>,
    /// Whether it, or a node that it leads to, matters after the end of the present name.
    pub outlives_name: bool,
    /// Its symbols and classes, in [`Nfa::edges`].
    edges: Range<u32>,
    /// The first pattern that passes through it, in [`Nfa::patterns`].
    pub owner: u32,
}

impl Node {
    /// Whether every path from here on is a match.
    pub fn is_final(&self) -> bool {
        self.stay == Stay::Always && self.accepts
    }

    /// Whether it does nothing but lead to its `*`.
    pub fn is_idle(&self) -> bool {
        let leads_on = self.deep.is_some() || self.slash.is_some() || !self.edges.is_empty();
        self.stay == Stay::Never && !self.accepts && !leads_on
    }
}

/// The nodes of a group are numbered in one run, and the layers come first.
pub(super) struct Nfa<'a> {
    pub alphabet: Alphabet,
    pub groups: Vec<Group>,
    pub layers: usize,
    pub nodes: Vec<Node>,
    pub sets: Vec<SymbolSet>,
    pub patterns: Vec<&'a Pattern>,
    edges: Vec<[u32; 2]>,
}

impl<'a> Nfa<'a> {
    pub fn new(rules: &Rulebook<'a>) -> Result<Self, Overflow> {
        let granted = rules.layers.iter().flat_map(|layer| layer.patterns.iter().copied());
        let barred = rules.bars.iter().flat_map(|bar| bar.except.iter().chain([bar.pattern]));
        let patterns = granted.clone().count() + rules.bars.len();
        let mut builder = Builder {
            nfa: Self {
                alphabet: Alphabet::new(granted.chain(barred)),
                groups: Vec::new(),
                layers: rules.layers.len(),
                nodes: Vec::new(),
                sets: Vec::new(),
                patterns: Vec::new(),
                edges: Vec::new(),
            },
            shapes: Interner::with_capacity(patterns.min(MAX_NODES / 8) * 6),
            classes: FxHashMap::default(),
            class_work: 0,
            labels: Vec::new(),
            words: Vec::new(),
            key: Vec::new(),
        };
        for layer in &rules.layers {
            for pattern in &layer.patterns {
                builder.spell(pattern, pattern.segments())?;
            }
            builder.group(Effect::Grant, layer.withholds, false)?;
        }
        let (mut plain, narrowed): (Vec<&Bar>, Vec<&Bar>) =
            rules.bars.iter().partition(|bar| bar.except.is_empty());
        let kind = |bar: &Bar| (bar.removes, bar.pins_parents);
        plain.sort_by_key(|bar| kind(bar));
        for bars in plain.chunk_by(|a, b| kind(a) == kind(b)) {
            for bar in bars {
                builder.spell(bar.pattern, bar.pattern.segments().chain([GLOBSTAR]))?;
            }
            builder.group(Effect::Bar, bars[0].removes, bars[0].pins_parents)?;
        }
        // A state must remember which bars are closed only as far as they open differently.
        let mut families = BTreeMap::<_, Family>::new();
        for bar in narrowed {
            let (reopening, sparing): (Vec<_>, _) =
                bar.except.iter().partition(|exception| bar.is_reopened_by(exception));
            let family = families.entry((kind(bar), reopening)).or_default();
            family.entry(sparing).or_default().push(*bar);
        }
        for (((removes, _), reopening), family) in &families {
            builder.family(*removes, reopening, family)?;
        }
        Ok(builder.nfa)
    }

    pub fn node(&self, node: u32) -> &Node {
        &self.nodes[node as usize]
    }

    pub fn group(&self, node: u32) -> &Group {
        &self.groups[self.node(node).group as usize]
    }

    /// A node's labels and targets, in the order of the labels.
    pub fn edges(&self, node: &Node) -> &[[u32; 2]] {
        &self.edges[node.edges.start as usize..node.edges.end as usize]
    }
}

/// Bars that the same exceptions reopen, by the exceptions that only spare.
type Family<'a> = BTreeMap<Vec<&'a Pattern>, Vec<Bar<'a>>>;

struct Builder<'a> {
    nfa: Nfa<'a>,
    shapes: Interner,
    classes: FxHashMap<Class<'a>, u32>,
    class_work: usize,
    /// The patterns of the group being built, as ranges of `labels` and their owners.
    words: Vec<(Range<usize>, u32)>,
    labels: Vec<u32>,
    key: Vec<u32>,
}

/// A node that may still get edges.
struct Open {
    /// The label that leads to it.
    label: u32,
    accepts: bool,
    /// Where its edges start, in the stack of edges.
    edges: usize,
    owner: u32,
}

impl<'a> Builder<'a> {
    fn family(
        &mut self,
        removes: Rights,
        reopening: &[&'a Pattern],
        family: &Family<'a>,
    ) -> Result<(), Overflow> {
        let first = self.nfa.groups.len();
        for (sparing, bars) in family {
            bars.iter().try_for_each(|bar| self.spell(bar.pattern, bar.stem().into_iter()))?;
            self.group(Effect::Close, removes, bars[0].pins_parents)?;
            self.exceptions(Effect::Spare, removes, sparing)?;
        }
        self.exceptions(Effect::Reopen, removes, reopening)?;
        for bar in family.values().flatten().take(1) {
            self.spell(bar.pattern, [].into_iter())?;
        }
        self.group(Effect::Closed, removes, false)?;
        let closed = self.nfa.groups.last().and_then(|group| group.start);
        self.nfa.groups[first..].iter_mut().for_each(|group| group.closed = closed);
        Ok(())
    }

    fn exceptions(
        &mut self,
        effect: Effect,
        rights: Rights,
        patterns: &[&'a Pattern],
    ) -> Result<(), Overflow> {
        patterns.iter().try_for_each(|pattern| self.spell(pattern, pattern.segments()))?;
        self.group(effect, rights, false)
    }

    /// Adds a pattern to the group being built.
    fn spell(
        &mut self,
        owner: &'a Pattern,
        segments: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Overflow> {
        let start = self.labels.len();
        for segment in segments {
            if segment == GLOBSTAR {
                if !self.labels[start..].ends_with(&[DEEP]) {
                    self.labels.push(DEEP);
                }
                continue;
            }
            self.labels.push(SLASH);
            for token in tokens(segment) {
                let label = match token {
                    Token::Star if self.labels.ends_with(&[STAR]) => continue,
                    Token::Star => STAR,
                    Token::Unit(Unit::Char(char)) => self.nfa.alphabet.symbol(char.into()),
                    Token::Unit(Unit::Stray(byte)) => byte.into(),
                    Token::Class(class) => self.class(class)?,
                };
                self.labels.push(label);
            }
        }
        self.words.push((start..self.labels.len(), id(self.nfa.patterns.len())));
        self.nfa.patterns.push(owner);
        Ok(())
    }

    fn class(&mut self, class: Class<'a>) -> Result<u32, Overflow> {
        let next = FIRST_CLASS + id(self.nfa.sets.len());
        let label = *self.classes.entry(class).or_insert(next);
        if label == next {
            self.class_work += self.nfa.alphabet.cost(class);
            if self.class_work > MAX_CLASS_WORK {
                return Err(Overflow);
            }
            self.nfa.sets.push(self.nfa.alphabet.set(class));
        }
        Ok(label)
    }

    /// Ends the group. In sorted order, a node is complete once a word leaves its path.
    fn group(
        &mut self,
        effect: Effect,
        rights: Rights,
        pins_parents: bool,
    ) -> Result<(), Overflow> {
        let (labels, mut words) =
            (std::mem::take(&mut self.labels), std::mem::take(&mut self.words));
        words.sort_unstable_by_key(|(range, _)| &labels[range.clone()]);
        let mut start = None;
        if let Some(&(_, owner)) = words.first() {
            let mut path = vec![Open { label: SLASH, accepts: false, edges: 0, owner }];
            let mut edges = Vec::new();
            for (range, owner) in words {
                let word = &labels[range];
                let shared = path[1..].iter().zip(word).take_while(|(a, b)| a.label == **b).count();
                self.close(&mut path, &mut edges, shared + 1)?;
                let open = |&label| Open { label, accepts: false, edges: edges.len(), owner };
                path.extend(word[shared..].iter().map(open));
                path[word.len()].accepts = true;
            }
            self.close(&mut path, &mut edges, 0)?;
            start = Some(edges[0][1]);
        }
        self.nfa.groups.push(Group { effect, rights, pins_parents, start, closed: None });
        Ok(())
    }

    /// Completes the nodes of `path` past its first `keep`.
    fn close(
        &mut self,
        path: &mut Vec<Open>,
        edges: &mut Vec<[u32; 2]>,
        keep: usize,
    ) -> Result<(), Overflow> {
        for open in path.drain(keep..).rev() {
            let node = self.node(&open, &edges[open.edges..]);
            edges.truncate(open.edges);
            edges.push([open.label, node]);
        }
        if self.nfa.nodes.len() > MAX_NODES { Err(Overflow) } else { Ok(()) }
    }

    fn node(&mut self, open: &Open, mut edges: &[[u32; 2]]) -> u32 {
        let target = |wanted| edges.iter().find(|[label, _]| *label == wanted).map(|edge| edge[1]);
        let (skip, deep, slash) = (target(STAR), target(DEEP), target(SLASH));
        let ends_deep = deep.filter(|&deep| self.nfa.node(deep).accepts);
        let stay = match (open.label, ends_deep) {
            // Whatever follows `*/**` is a match, so the patterns beside it can go at once.
            (STAR, Some(deep)) => return deep,
            (STAR, None) => Stay::InName,
            (DEEP, _) => Stay::Always,
            _ => Stay::Never,
        };
        let accepts = open.accepts || ends_deep.is_some();
        let is_final = stay == Stay::Always && accepts;
        if is_final {
            edges = &[];
        }
        let group = id(self.nfa.groups.len());
        self.key.clear();
        self.key.push(group << 3 | (stay as u32) << 1 | u32::from(accepts));
        self.key.extend_from_slice(edges.as_flattened());
        let node = self.shapes.intern(&self.key);
        if node as usize == self.nfa.nodes.len() {
            let outlives_name = stay == Stay::Always
                || edges.iter().any(|&[label, target]| {
                    matches!(label, DEEP | SLASH) || self.nfa.node(target).outlives_name
                });
            let first = id(self.nfa.edges.len());
            self.nfa.edges.extend(edges.iter().filter(|e| !matches!(e[0], STAR | DEEP | SLASH)));
            let (edges, slash) = (first..id(self.nfa.edges.len()), slash.filter(|_| !is_final));
            let owner = open.owner;
            self.nfa.nodes.push(Node {
                group,
                stay,
                accepts,
                star: skip,
                deep,
                slash,
                outlives_name,
                edges,
                owner,
            });
        }
        node
    }
}
