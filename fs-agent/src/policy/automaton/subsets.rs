//! The subset construction.
//!
//! A state is a set of nodes and the rights that every path through it has lost for good. Nodes
//! that can only take lost rights are dropped, and so are those of a layer that already matches
//! everything beneath. Without that, `n` rules like `**/secrets/**` would give `2^n` states.

use fs_common::automaton::Rights;
use rustc_hash::FxHashMap;

use super::Overflow;
use super::alphabet::SLASH;
use super::graph::{Edge, Graph, ROOT};
use super::interner::Interner;
use super::nfa::{Effect, FIRST_CLASS, Nfa, Stay};
use crate::policy::Pattern;

/// The most nodes in all sets together, and the most visits to nodes: about a second's worth.
const MAX_SET_WORDS: usize = 16 << 20;
const MAX_WORK: usize = 96 << 20;
/// The most symbols that the classes of one state may tell apart, counting repeats.
const MAX_MOVES: usize = 1 << 20;
/// With fewer states than this, no later stage can pass its limit by much.
const BLAMELESS_STATES: u32 = 1 << 12;

/// In a set's first word, beside the lost rights: no character of the name has been read yet.
const NAME_START: u32 = 1 << 31;

/// The automaton over symbols, and the patterns to blame if it is or becomes too large.
pub(super) fn determinize<'a>(
    nfa: &'a Nfa<'a>,
) -> (Result<Graph, Overflow>, impl Fn() -> Vec<Pattern> + 'a) {
    let mut subsets = Subsets {
        nfa,
        sets: Interner::with_capacity(nfa.nodes.len()),
        next: Vec::new(),
        key: Vec::new(),
        work: 0,
    };
    let graph = subsets.explore();
    let sample = subsets.sample();
    (graph, move || blame(nfa, &sample))
}

struct Subsets<'a> {
    nfa: &'a Nfa<'a>,
    sets: Interner,
    /// The nodes of the set being built, in any order.
    next: Vec<u32>,
    key: Vec<u32>,
    work: usize,
}

impl Subsets<'_> {
    fn explore(&mut self) -> Result<Graph, Overflow> {
        let mut graph = Graph::default();
        self.root(&mut graph)?;
        let (mut set, mut staying, mut edges) = (Vec::new(), Vec::new(), Vec::new());
        let (mut moves, mut classes) = (Vec::new(), Vec::new());
        while graph.len() < self.sets.len() {
            set.clear();
            set.extend_from_slice(self.sets.get(graph.len()));
            let (lost, nodes) = (Rights(set[0] & !NAME_START), &set[1..]);
            staying.clear();
            moves.clear();
            classes.clear();
            for &number in nodes {
                let node = self.nfa.node(number);
                if node.stay != Stay::Never || self.nfa.group(number).effect == Effect::Closed {
                    staying.push(number);
                }
                for &[label, target] in self.nfa.edges(node) {
                    let Some(class) = label.checked_sub(FIRST_CLASS) else {
                        moves.push((label, Some(target)));
                        continue;
                    };
                    let class = &self.nfa.sets[class as usize];
                    classes.push((class, target));
                    moves.extend(class.flipped.iter().map(|&symbol| (symbol, None)));
                    if moves.len() > MAX_MOVES {
                        return Err(Overflow);
                    }
                }
            }
            moves.sort_unstable();
            self.work += moves.len();
            self.next.extend_from_slice(&staying);
            classes.iter().filter(|(class, _)| class.holds_strays).for_each(|c| self.enter(c.1));
            let default = self.state(lost, 0)?;
            edges.clear();
            for moves in moves.chunk_by(|a, b| a.0 == b.0) {
                let label = moves[0].0;
                self.next.extend_from_slice(&staying);
                moves.iter().filter_map(|step| step.1).for_each(|target| self.enter(target));
                classes
                    .iter()
                    .filter(|(class, _)| class.contains(label))
                    .for_each(|c| self.enter(c.1));
                self.work += classes.len();
                edges.push(Edge { label, target: self.state(lost, 0)? });
            }
            let mut rights = None;
            if set[0] & NAME_START == 0 {
                rights = Some(self.rights(lost, nodes));
                self.cross_slash(nodes);
                let slash = Edge { label: SLASH, target: self.state(lost, NAME_START)? };
                edges.insert(edges.partition_point(|edge| edge.label < SLASH), slash);
            }
            graph.push(rights, default, edges.iter().copied())?;
        }
        Ok(graph)
    }

    /// Adds the root. It is matched both as no name and as one empty name, which `*` matches.
    fn root(&mut self, graph: &mut Graph) -> Result<(), Overflow> {
        self.sets.intern(&[]);
        let unclosed = self.nfa.groups.iter().filter(|group| group.effect != Effect::Closed);
        let mut nodes: Vec<u32> = unclosed.filter_map(|group| group.start).collect();
        self.cross_slash(&nodes);
        let empty_name = self.next.clone();
        let beneath = self.state(Rights::NONE, NAME_START)?;
        nodes.extend(empty_name);
        nodes.sort_unstable();
        // The root is never replaced, so whether a rule names it as a parent does not matter.
        let rights = self.rights(Rights::NONE, &nodes).without(Rights::SYMLINK);
        let symlink = if rights.contains(Rights::WRITE) { Rights::SYMLINK } else { Rights::NONE };
        graph.push(Some(rights.with(symlink)), ROOT, [Edge { label: SLASH, target: beneath }])
    }

    fn enter(&mut self, number: u32) {
        let node = self.nfa.node(number);
        if !node.is_idle() {
            self.next.push(number);
        }
        self.next.extend(node.star);
    }

    /// Enters the nodes that follow a `/` after a name that ended in `nodes`.
    fn cross_slash(&mut self, nodes: &[u32]) {
        let nfa = self.nfa;
        for &number in nodes {
            let node = nfa.node(number);
            let deep = if node.stay == Stay::Always { Some(number) } else { node.deep };
            self.next.extend(deep);
            let after_deep = node.deep.and_then(|deep| nfa.node(deep).slash);
            node.slash.into_iter().chain(after_deep).for_each(|target| self.enter(target));
        }
        self.next.extend(closed_bars(nfa, nodes));
    }

    /// The rights of a path that ends in `nodes`.
    fn rights(&self, lost: Rights, nodes: &[u32]) -> Rights {
        let nfa = self.nfa;
        let matched = nodes.iter().copied().filter(|&node| nfa.node(node).accepts);
        let mut rights = Rights::ALL.without(lost).without(withheld(nfa, matched));
        for &number in nodes {
            let (node, group) = (nfa.node(number), nfa.group(number));
            if group.effect == Effect::Bar && node.accepts {
                rights = rights.without(group.rights);
            }
            // An exception may spare a match of one bar that is a parent in another.
            let is_parent = node.slash.or(node.deep).is_some()
                && (!node.accepts || group.effect == Effect::Close);
            if group.pins_parents && is_parent && node.stay != Stay::Always {
                rights = rights.without(Rights::SYMLINK);
            }
        }
        closed_bars(nfa, nodes).fold(rights, |rights, node| rights.without(nfa.group(node).rights))
    }

    /// The state for the nodes entered since the last one.
    fn state(&mut self, mut lost: Rights, flags: u32) -> Result<u32, Overflow> {
        let (nfa, next) = (self.nfa, &mut self.next);
        self.work += next.len() + nfa.layers + 8;
        if self.work > MAX_WORK || self.sets.words() > MAX_SET_WORDS {
            return Err(Overflow);
        }
        next.sort_unstable();
        next.dedup();
        lost = lost.with(withheld(nfa, next.iter().copied()));
        let mut previous = None;
        for &number in &*next {
            let (node, group) = (nfa.node(number), nfa.group(number));
            let is_for_good = match group.effect {
                Effect::Bar => node.is_final(),
                // The group before it holds the exceptions that could reopen it.
                Effect::Closed => previous != Some(node.group - 1),
                _ => false,
            };
            if is_for_good {
                lost = lost.with(group.rights);
            }
            previous = Some(node.group);
        }
        if lost.contains(Rights::WRITE) {
            lost = lost.with(Rights::FOLDER).with(Rights::SYMLINK);
        }
        drop_needless_names(nfa, next);
        self.key.clear();
        self.key.push(lost.0 | flags);
        for nodes in next.chunk_by(|&a, &b| nfa.node(a).group == nfa.node(b).group) {
            let group = nfa.group(nodes[0]);
            let pinned = if group.pins_parents { Rights::SYMLINK } else { Rights::NONE };
            if lost.contains(group.rights.with(pinned)) {
                continue;
            }
            match nodes.iter().find(|&&node| nfa.node(node).is_final()) {
                Some(&node) if !group.pins_parents => self.key.push(node),
                _ => self.key.extend_from_slice(nodes),
            }
        }
        next.clear();
        Ok(self.sets.intern(&self.key))
    }

    /// The nodes of some states, spread evenly over all.
    fn sample(&self) -> Vec<Vec<u32>> {
        let states = (1..self.sets.len()).step_by((self.sets.len() / SAMPLE).max(1) as usize);
        let states = states.filter(|_| self.sets.len() >= BLAMELESS_STATES);
        states.map(|state| self.sets.get(state)[1..].to_vec()).collect()
    }
}

const SAMPLE: u32 = 256;

/// The rights of the layers that have none of `nodes`, which are in order.
fn withheld(nfa: &Nfa<'_>, nodes: impl Iterator<Item = u32>) -> Rights {
    let mut groups = nodes.map(|node| nfa.node(node).group as usize).peekable();
    let mut rights = Rights::NONE;
    for (index, layer) in nfa.groups[..nfa.layers].iter().enumerate() {
        if groups.peek() != Some(&index) {
            rights = rights.with(layer.rights);
        }
        while groups.next_if_eq(&index).is_some() {}
    }
    rights
}

/// In a folder that some bars have closed, or that an exception has opened for good, it makes no
/// difference whether they match the present name. Following those matches would repeat all their
/// states there.
fn drop_needless_names(nfa: &Nfa<'_>, nodes: &mut Vec<u32>) {
    let mut settled = None;
    // Backwards, because the nodes that settle it come after those of their bars.
    for index in (0..nodes.len()).rev() {
        let (node, group) = (nfa.node(nodes[index]), nfa.group(nodes[index]));
        match group.effect {
            Effect::Closed => settled = group.closed,
            Effect::Reopen if node.is_final() => settled = group.closed,
            Effect::Close | Effect::Spare if settled == group.closed && !node.outlives_name => {
                nodes[index] = u32::MAX;
            }
            _ => {}
        }
    }
    if settled.is_some() {
        nodes.retain(|&node| node != u32::MAX);
    }
}

/// The [`Effect::Closed`] nodes of the bars that cover a path that ends in `nodes`.
fn closed_bars<'a>(nfa: &'a Nfa<'_>, nodes: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
    let closed = |node| nfa.group(node).closed;
    nodes.chunk_by(move |&a, &b| closed(a) == closed(b)).filter_map(move |nodes| {
        let closed = closed(nodes[0])?;
        let matched = || nodes.iter().copied().filter(|&node| nfa.node(node).accepts);
        let is_spared = |close| matched().any(|n| nfa.node(n).group == nfa.node(close).group + 1);
        let applies =
            |node| node == closed || nfa.group(node).effect == Effect::Close && !is_spared(node);
        let is_reopened = || matched().any(|node| nfa.group(node).effect == Effect::Reopen);
        (matched().any(applies) && !is_reopened()).then_some(closed)
    })
}

/// A node that is in nearly all states, or in nearly none, tells few of them apart. The patterns
/// to blame are those whose nodes come and go.
fn blame(nfa: &Nfa<'_>, sample: &[Vec<u32>]) -> Vec<Pattern> {
    let mut counts = FxHashMap::<u32, usize>::default();
    sample.iter().flatten().for_each(|&node| *counts.entry(node).or_default() += 1);
    let mut scores = FxHashMap::<&Pattern, usize>::default();
    for (node, count) in counts {
        let pattern = nfa.patterns[nfa.node(node).owner as usize];
        *scores.entry(pattern).or_default() += (count - 1) * (sample.len() - count);
    }
    let mut ranked: Vec<_> = scores.into_iter().filter(|&(_, score)| score > 0).collect();
    ranked.sort_unstable_by_key(|&(pattern, score)| (std::cmp::Reverse(score), pattern));
    let worst = ranked.first().map_or(0, |&(_, score)| score);
    let culprits = ranked.into_iter().take_while(|&(_, score)| score * 3 > worst).take(8);
    culprits.map(|(pattern, _)| pattern.clone()).collect()
}
