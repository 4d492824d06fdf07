//! The two kinds of rule that every list comes down to. A path starts with all rights; a layer
//! takes some from the paths that it does not match, and a bar from those that it covers.

use fs_common::automaton::Rights;

use super::pattern::{GLOBSTAR, match_path, plain_name};
use super::{Pattern, Policy, Rule};

/// What it takes to change a path in any way. [`Rights::FOLDER`] is not among these, because a
/// folder on the way to a grant keeps it.
pub(crate) const CHANGE: Rights = Rights::WRITE.with(Rights::WRITE_DATA).with(Rights::SYMLINK);
/// What a path that is not readable lacks.
pub(crate) const USE: Rights = CHANGE.with(Rights::READ);
/// What a protect rule takes.
pub(crate) const PROTECT: Rights = CHANGE.with(Rights::FOLDER);

/// The rights that depend on a path alone, and not on what may lie beneath it.
pub(crate) const OWN: Rights = Rights::ALL.without(Rights::FOLDER).without(Rights::SYMLINK);

/// Takes rights from every path that none of its patterns matches.
pub(crate) struct Layer<'a> {
    pub withholds: Rights,
    pub patterns: Vec<&'a Pattern>,
}

/// Takes rights from what its pattern matches, and from all beneath that.
#[derive(Clone, Copy)]
pub(crate) struct Bar<'a> {
    pub removes: Rights,
    /// Whether the parents that the pattern names may not become symlinks.
    pub pins_parents: bool,
    pub pattern: &'a Pattern,
    pub except: &'a [Pattern],
}

#[derive(Default)]
pub(crate) struct Rulebook<'a> {
    pub layers: Vec<Layer<'a>>,
    pub bars: Vec<Bar<'a>>,
}

impl<'a> Rulebook<'a> {
    pub fn is_empty(&self) -> bool {
        self.layers.is_empty() && self.bars.is_empty()
    }

    /// Which of [`OWN`] the rules leave to `path`, by trying each of them.
    pub fn own_rights(&self, path: &[u8]) -> Rights {
        let misses = |layer: &&Layer| !layer.patterns.iter().any(|pattern| pattern.matches(path));
        let withheld = self.layers.iter().filter(misses).map(|layer| layer.withholds);
        let barred = self.bars.iter().filter(|bar| bar.covers(path)).map(|bar| bar.removes);
        withheld.chain(barred).fold(OWN, Rights::without)
    }

    /// The workspace rules of `policy`.
    pub fn of(policy: &'a Policy) -> Self {
        let layers = |layers: &'a [Vec<Rule>], withholds| {
            layers.iter().map(move |rules| Layer::of(rules, withholds))
        };
        let bars =
            |rules: &'a [Rule], removes| rules.iter().map(move |rule| Bar::of(rule, removes));
        Self {
            layers: layers(&policy.read, USE).chain(layers(&policy.write, CHANGE)).collect(),
            bars: bars(&policy.deny, Rights::ALL).chain(bars(&policy.protect, PROTECT)).collect(),
        }
    }
}

impl<'a> Layer<'a> {
    pub fn of(rules: impl IntoIterator<Item = &'a Rule>, withholds: Rights) -> Self {
        Self { withholds, patterns: rules.into_iter().map(|rule| &rule.pattern).collect() }
    }
}

impl<'a> Bar<'a> {
    pub fn of(rule: &'a Rule, removes: Rights) -> Self {
        Self { removes, pins_parents: true, pattern: &rule.pattern, except: &rule.except }
    }

    /// The segments that must match for the bar to start. A trailing `**` adds nothing to them.
    pub fn stem(&self) -> Vec<&'a [u8]> {
        let mut segments: Vec<_> = self.pattern.segments().collect();
        while segments.pop_if(|segment| *segment == GLOBSTAR).is_some() {}
        if segments.is_empty() {
            segments.push(b"*");
        }
        segments
    }

    /// Whether `exception` also counts inside a folder that the bar covers. A bare name does not
    /// if the bar ends in a wildcard, so `old.pem/cacert.pem` stays closed. Were it otherwise,
    /// each rule like that one would double the automaton.
    pub fn is_reopened_by(&self, exception: &Pattern) -> bool {
        let mut tail = exception.segments().rev();
        let is_bare = tail.next() != Some(GLOBSTAR) && tail.next() == Some(GLOBSTAR);
        let last = self.pattern.segments().next_back().unwrap_or(GLOBSTAR);
        !is_bare || last == GLOBSTAR || plain_name(last).is_some()
    }

    /// Whether the bar takes its rights from `path`. On the way down, a match of the pattern
    /// closes and a match of an exception opens.
    pub fn covers(&self, path: &[u8]) -> bool {
        let is_beneath = self.pattern.covers(path);
        if !is_beneath || self.except.is_empty() {
            return is_beneath;
        }
        let stem = self.stem();
        let ends = (1..path.len()).filter(|&end| path[end] == b'/').chain([path.len()]);
        ends.map(|end| &path[..end]).fold(false, |covered, path| {
            let mut spared = self.except.iter().filter(|exception| exception.matches(path));
            if covered {
                !spared.any(|exception| self.is_reopened_by(exception))
            } else {
                match_path(stem.iter().copied(), path) && spared.next().is_none()
            }
        })
    }

    /// Whether the pattern names `path` as a parent, other than through `**`.
    pub fn pins(&self, path: &[u8]) -> bool {
        let stem = self.stem();
        let parents = (1..stem.len()).map(|length| &stem[..length]);
        self.pins_parents
            && parents
                .filter(|parent| !parent.ends_with(&[GLOBSTAR]))
                .any(|parent| match_path(parent.iter().copied(), path))
    }
}
