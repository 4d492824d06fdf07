//! Turns the host defaults and a policy's `host` into concrete grants and bars.

mod bars;
mod proposals;
mod shared;
mod survey;

use bstr::BString;

pub use self::survey::Survey;
use super::caches::{Caches, Exposure};
use super::links::{Links, Route};
use super::paths::{self, holds};
use super::temporary::Temporary;
use super::terms::{Clause, Effect};
use super::{Access, Grant, TermsError, User};
use crate::layout::{Layout, Place};
use crate::policy::pattern::GLOBSTAR;
use crate::policy::{Host, Pattern, Rule, Source};

pub(super) struct Rules {
    pub grants: Vec<Grant>,
    pub clauses: Vec<Clause>,
    pub caches: Caches,
    pub temporary: Option<Temporary>,
}

/// A grant whose literal part has been followed.
struct Candidate<'a> {
    access: Access,
    route: Route,
    tail: BString,
    /// `None` for a default.
    rule: Option<&'a Rule>,
    /// Whether it is a system or temporary folder, which holds other programs' files.
    is_shared: bool,
}

impl Candidate<'_> {
    /// A folder that fs-agent keeps for the run. It is not followed: a run may have put a link in its place.
    fn own(folder: &[u8]) -> Self {
        let route = Route { end: folder.into(), ..Route::default() };
        Self { access: Access::Write, route, tail: GLOBSTAR.into(), rule: None, is_shared: false }
    }

    /// A default, if there is a file at `path`.
    fn existing(links: &mut Links<'_>, access: Access, path: &[u8], tail: &[u8]) -> Option<Self> {
        // What cannot be looked up, such as a dead network mount on `PATH`, stays closed.
        let route = links.route(path).ok().filter(|route| route.exists)?;
        Some(Self { access, route, tail: tail.into(), rule: None, is_shared: false })
    }
}

struct Builder<'a, 'b> {
    layout: &'a Layout,
    user: &'a User,
    links: &'a mut Links<'b>,
    home: Option<BString>,
    candidates: Vec<Candidate<'a>>,
    /// The user's own folders that lie in a temporary one.
    exposed: Vec<BString>,
    /// Each grant, with the path that its literal part spells.
    grants: Vec<(BString, Grant)>,
    /// The system and temporary folders among them.
    shared: Vec<(BString, Access)>,
    clauses: Vec<Clause>,
    /// The source of every default.
    source: Source,
}

/// `clauses` are those of the workspace's rules, which the result includes.
pub(super) fn rules(
    host: &Host,
    mut clauses: Vec<Clause>,
    layout: &Layout,
    survey: Survey,
) -> Result<Rules, TermsError> {
    let Survey { user, mut links, home, candidates: defaults } = survey;
    let (user, links) = (&user, &mut links);
    clauses.extend(denied(host, home.as_ref(), layout, links)?);
    let mut caches = Caches::new(user, layout, links)?;
    let mut builder = Builder {
        layout,
        user,
        links,
        home,
        candidates: Vec::new(),
        exposed: Vec::new(),
        grants: Vec::new(),
        shared: Vec::new(),
        clauses,
        source: "host defaults".into(),
    };
    builder.propose_policy(host)?;
    builder.candidates.extend(defaults);
    builder.propose_above();
    builder.find_exposed(caches.folder())?;
    builder.propose_git_files();
    let temporary = builder.temporary()?;
    if let Some(own) = &temporary {
        // In a child run, `TMPDIR` is that folder already.
        builder.candidates.retain(|it| !(it.is_shared && holds(&own.parent, &it.route.end)));
        builder.candidates.push(Candidate::own(&own.folder));
        builder.close_other_workspaces(own)?;
    }
    builder.candidates.push(Candidate::own(caches.folder()));
    builder.grant()?;
    caches.plan(user, |path| builder.exposure(path));
    builder.bar(&caches)?;
    builder.close_private_files();
    builder.close_layers()?;
    let grants = builder.grants.into_iter().map(|(_, grant)| grant).collect();
    Ok(Rules { grants, clauses: builder.clauses, caches, temporary })
}

/// The policy's `host.deny`.
pub(super) fn denied(
    host: &Host,
    home: Option<&BString>,
    layout: &Layout,
    links: &mut Links<'_>,
) -> Result<Vec<Clause>, TermsError> {
    let mut clauses = Vec::new();
    for rule in &host.deny {
        let except = rule.except.iter().map(|exception| absolute(exception, home, rule));
        let clause = Clause {
            pattern: absolute(&rule.pattern, home, rule)?,
            except: except.collect::<Result<_, _>>()?,
            ..Clause::of(Effect::HostDeny, rule)
        };
        clauses.extend(placed(&clause, layout, links)?);
    }
    Ok(clauses)
}

/// `pattern`, which is part of `rule`, with its `~` spelt out.
fn absolute(pattern: &Pattern, home: Option<&BString>, rule: &Rule) -> Result<Pattern, TermsError> {
    let Some(rest) = pattern.as_bstr().strip_prefix(b"~") else { return Ok(pattern.clone()) };
    let home = home.ok_or_else(|| TermsError::NoHome(rule.clone()))?;
    Ok(Pattern::literal(home).join(rest.strip_prefix(b"/").unwrap_or(rest)))
}

/// An absolute clause under every name that links and bind mounts give its files.
fn placed(
    clause: &Clause,
    layout: &Layout,
    links: &mut Links<'_>,
) -> Result<Vec<Clause>, TermsError> {
    let (folder, tail) = clause.pattern.split_literal();
    let route = links.route(&folder)?;
    let mut clauses = clause.along(&route, &folder, tail, layout);
    let inner = layout.mounts().iter().map(|mount| &mount.point);
    for point in inner.filter(|&point| holds(&route.end, point) && *point != route.end) {
        if let Some(place @ Place::Host(_)) = layout.locate(point)
            && place.path() != point
        {
            let here = clause.moved(&folder, tail, &Place::Host(route.end.clone()));
            clauses.extend(here.within(point, &place));
        }
    }
    Ok(clauses)
}

impl Builder<'_, '_> {
    /// Whether a run could have made the link at `path`.
    fn is_replaceable(&self, link: &[u8]) -> bool {
        let could_write = |c: &Candidate| {
            let folder = &c.route.end;
            let is_shielded = |own: &BString| holds(own, link) && !holds(own, folder);
            let is_shielded = c.rule.is_none() && self.exposed.iter().any(is_shielded);
            let is_matched = || Pattern::literal(folder).join(&c.tail).matches(link);
            c.access == Access::Write && holds(folder, link) && !is_shielded && is_matched()
        };
        holds(paths::workspace(self.layout), link) || self.candidates.iter().any(could_write)
    }

    fn grant(&mut self) -> Result<(), TermsError> {
        for candidate in &self.candidates {
            let Candidate { access, route, tail, rule, is_shared } = candidate;
            let Some(place) = self.layout.locate(&route.end) else { continue };
            if matches!(place, Place::Workspace(_)) && *access != Access::Connect {
                continue;
            }
            if let Some(link) = route.links.iter().find(|link| self.is_replaceable(link)) {
                let Some(rule) = rule else { continue };
                return Err(TermsError::UntrustedLink {
                    rule: (*rule).clone(),
                    link: link.clone(),
                });
            }
            let covers = |(root, grant): &(BString, Grant)| {
                let is_exposed = |own: &BString| holds(root, own) && holds(own, place.path());
                holds(root, place.path())
                    && (grant.access, &grant.source) == (*access, &None)
                    && grant.pattern.as_bstr().ends_with(b"/**")
                    && !self.exposed.iter().any(is_exposed)
                    && (*is_shared || !self.shared.iter().any(|(folder, _)| folder == root))
            };
            if rule.is_none() && *access == Access::Read && self.grants.iter().any(covers) {
                continue;
            }
            let source = rule.map(|rule| rule.source.clone());
            if *access == Access::Write {
                // Or the run could turn the granted folder into a link, for the next run to follow.
                let pattern = paths::literal(&place).join(b"*");
                let source = source.as_ref().unwrap_or(&self.source).clone();
                self.clauses.push(Clause::new(Effect::Pin, pattern, source));
            }
            let grant =
                Grant { access: *access, pattern: paths::literal(&place).join(tail), source };
            self.grants.push((place.path().into(), grant));
            self.shared.extend(is_shared.then(|| (place.path().into(), *access)));
        }
        Ok(())
    }

    fn exposure(&mut self, path: &[u8]) -> Exposure {
        let Ok(Route { links, end, .. }) = self.links.route(path) else { return Exposure::Denied };
        let denies = |clause: &Clause| {
            matches!(clause.effect, Effect::Deny | Effect::HostDeny)
                && (clause.bar().covers(&end) || holds(&end, &clause.pattern.split_literal().0))
        };
        if links.iter().chain([&end]).any(|path| self.is_replaceable(path)) {
            Exposure::Writable
        } else if self.clauses.iter().filter(|clause| clause.pattern.is_absolute()).any(denies) {
            Exposure::Denied
        } else {
            Exposure::Sound
        }
    }

    /// The workspace's own temporary folder: in the user's `TMPDIR` if that is granted, which the
    /// home folder for one is not, and otherwise in `/tmp`. `None` if the one chosen is in the
    /// workspace, and so is its own already.
    fn temporary(&mut self) -> Result<Option<Temporary>, TermsError> {
        let [named, usual] = [&b"$TMPDIR"[..], b"/tmp"]
            .map(|entry| self.links.route(&self.user.expand(entry)?).ok().map(|route| route.end));
        let is_inside = |path: &BString| holds(paths::workspace(self.layout), path);
        let is_granted = |folder: &BString| {
            let grants = |it: &Candidate| {
                it.is_shared
                    && it.route.end == *folder
                    && !it.route.links.iter().any(|link| self.is_replaceable(link))
            };
            self.candidates.iter().any(grants) && !self.exposed.contains(folder)
        };
        let base = named.filter(is_granted).or(usual).filter(|base| !is_inside(base));
        base.map(|base| Temporary::new(&base, self.user, self.layout, self.links)).transpose()
    }
}
