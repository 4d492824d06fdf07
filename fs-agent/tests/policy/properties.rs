//! Random policies and paths, against two independent matchers. `PROPTEST_CASES` runs more.

use std::collections::{HashMap, HashSet, VecDeque};

use bstr::{BString, ByteSlice};
use fs_agent::confinement::{Confinement, List, Terms};
use fs_agent::layout::Place;
use fs_agent::policy::{Automaton, Policy};
use fs_common::automaton::{Rights, State, Table};
use fs_common::rules::Operation;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{confine, layout, load, reference};

const ASCII_PARTS: &[&str] = &["a", "b", "ab", ".x", "*", "*", "?", "[a-b]", "[^a]"];
const PARTS: &[&str] = &[
    "a",
    "a",
    "b",
    "b",
    ".x",
    "*",
    "*",
    "*",
    "?",
    "[a-b]",
    "[^a]",
    "é",
    "日",
    "😀",
    "[^é]",
    "[а-я日]",
    "\u{fffd}",
    "[\u{fffd}]",
];
const ASCII_PIECES: &[&[u8]] = &[b"a", b"a", b"b", b"c", b".x"];
#[rustfmt::skip]
const PIECES: &[&[u8]] = &[
    b"a", b"a", b"a", b"a", b"b", b"b", b"b", b"c", b".x", "é".as_bytes(), "ж".as_bytes(),
    "日".as_bytes(), "😀".as_bytes(), "\u{fffd}".as_bytes(), b"\xff", b"\xc3", b"\xa9", b"\xe6\x97",
    b"\xf0\x9f\x98", b"\xed\xa0\x80", b"\xe0\x80",
];

fn pattern(parts: &'static [&str]) -> impl Strategy<Value = String> {
    let name = vec(select(parts), 1..3).prop_map(|parts| parts.concat());
    let segment = prop_oneof![3 => name, 1 => Just("**".to_owned())];
    vec(segment, 1..4).prop_map(|segments| segments.join("/"))
}

fn path(pieces: &'static [&[u8]]) -> impl Strategy<Value = BString> {
    let length = prop_oneof![3 => Just(1_usize), 2 => 2..4_usize];
    let name = length.prop_flat_map(move |n| vec(select(pieces), n)).prop_map(|name| name.concat());
    vec(name, 1..5).prop_map(|names| bstr::join("/", names).into())
}

fn policy() -> impl Strategy<Value = Value> {
    let layers = || prop_oneof![Just(Vec::new()), vec(vec(pattern(PARTS), 1..4), 1..3)];
    let bars = || {
        let own = prop_oneof![Just(Vec::new()), vec(pattern(PARTS), 1..3)];
        let rules = vec((pattern(PARTS), own, any::<bool>()), 0..4);
        // The compiler joins rules that have exceptions in common.
        (rules, pattern(PARTS)).prop_map(|(rules, common)| {
            let rule = |(path, mut except, shares): (String, Vec<String>, bool)| {
                except.extend(shares.then(|| common.clone()));
                if except.is_empty() {
                    json!(path)
                } else {
                    json!({"path": path, "except": except})
                }
            };
            rules.into_iter().map(rule).collect::<Value>()
        })
    };
    (layers(), layers(), bars(), bars()).prop_map(|(read, write, deny, protect)| {
        json!({"read": read, "write": write, "deny": deny, "protect": protect})
    })
}

/// Terms whose rules are all for outside the workspace.
fn host_terms() -> impl Strategy<Value = Value> {
    let absolute = || {
        prop_oneof![9 => pattern(PARTS), 1 => Just(String::new())].prop_map(|it| format!("/{it}"))
    };
    let effect = select(&["deny", "protect", "host-deny", "close", "seal", "pin", "lost"][..]);
    let clause = (effect, absolute(), vec(absolute(), 0..3)).prop_map(|(effect, pattern, except)| {
        json!({"effect": effect, "pattern": pattern, "except": except, "rule": "", "source": {"origin": "test"}})
    });
    let grant = (select(&["list", "read", "data", "write", "connect"][..]), absolute());
    let grant = grant.prop_map(|(access, pattern)| json!({"access": access, "pattern": pattern}));
    (vec(clause, 0..4), vec(vec(grant, 0..6), 0..3))
        .prop_map(|(clauses, hosts)| json!({"policy": {}, "clauses": clauses, "hosts": hosts}))
}

/// One byte of each class, `/` aside.
fn name_bytes(automaton: &Automaton) -> Vec<u8> {
    let mut classes = HashSet::new();
    (1..=255).filter(|&byte| byte != b'/' && classes.insert(automaton.class(byte))).collect()
}

/// Each state in which a path beneath `folder` can end, with such a path.
fn ends(automaton: &Automaton, folder: State) -> HashMap<State, Vec<u8>> {
    let (bytes, mut ends) = (name_bytes(automaton), HashMap::new());
    let mut pending = VecDeque::from([(automaton.beneath(folder), Vec::new())]);
    while let Some((from, path)) = pending.pop_front() {
        for &byte in &bytes {
            let (state, path) = (automaton.step(from, byte), [&path[..], &[byte]].concat());
            ends.entry(state).or_insert_with(|| {
                pending.push_back((state, path.clone()));
                pending.push_back((automaton.beneath(state), [&path[..], b"/"].concat()));
                path
            });
        }
    }
    ends
}

/// Moore's algorithm over real paths: no two states in the same role may behave alike.
fn assert_minimal(automaton: &Automaton) {
    let bytes = name_bytes(automaton);
    let ends: Vec<State> = ends(automaton, automaton.root()).into_keys().collect();
    let starts = ends.iter().copied().chain([automaton.root()]).map(|s| automaton.beneath(s));
    let roles = ends.iter().map(|&state| (state, true)).chain(starts.map(|state| (state, false)));
    let mut blocks: HashMap<(State, bool), usize> = roles.map(|role| (role, 0)).collect();
    let mut count = 1;
    loop {
        let mut numbers = HashMap::new();
        let refine = |&(state, is_end): &(State, bool)| {
            let mut signature: Vec<usize> =
                bytes.iter().map(|&byte| blocks[&(automaton.step(state, byte), true)]).collect();
            if is_end {
                signature.push(automaton.rights(state).0 as usize);
                signature.push(blocks[&(automaton.beneath(state), false)]);
            }
            let next = numbers.len();
            ((state, is_end), *numbers.entry(signature).or_insert(next))
        };
        blocks = blocks.keys().map(refine).collect();
        if std::mem::replace(&mut count, numbers.len()) == count {
            break;
        }
    }
    assert_eq!(count, blocks.len(), "some states are equivalent");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_pattern_matches_what_globset_matches(
        pattern in pattern(ASCII_PARTS),
        paths in vec(path(ASCII_PIECES), 40),
    ) {
        // For globset, `a/**` is only what lies beneath `a`, and a negated class takes `/` too.
        let mut globs = globset::GlobSetBuilder::new();
        for text in [&pattern, pattern.trim_end_matches("/**")] {
            let text = text.replace("[^a]", "[!a/]");
            globs.add(globset::GlobBuilder::new(&text).literal_separator(true).build().unwrap());
        }
        let globs = globs.build().unwrap();
        let policy = load(&json!({"read": [[pattern]]}));
        let automaton = policy.compile().unwrap();
        for path in paths {
            let expected = globs.is_match(path.to_str().unwrap());
            prop_assert_eq!(automaton.rights_of(&path).contains(Rights::READ), expected, "{}", path);
            prop_assert_eq!(policy.read()[0][0].pattern.matches(&path), expected, "{}", path);
        }
    }

    #[test]
    fn every_right_is_the_reference_matchers(policy in policy(), paths in vec(path(PIECES), 60)) {
        let policy = load(&policy);
        let automaton = policy.compile().unwrap();
        // Random paths seldom get far, so each state's own shortest path is tried as well.
        let deep = ends(&automaton, automaton.root()).into_values().map(BString::from);
        for path in paths.into_iter().chain(deep).chain([BString::default()]) {
            let rights = automaton.rights_of(&path).without(Rights::FOLDER);
            prop_assert_eq!(rights, reference::rights(&policy, &path), "{:?}", path);
        }
    }

    #[test]
    fn a_host_path_has_the_same_rights_before_the_rules_are_compiled(
        terms in host_terms(),
        paths in vec(path(PIECES), 40),
    ) {
        let terms: Terms = serde_json::from_value(terms).unwrap();
        let lazy = || Confinement::lazy(terms.clone(), layout());
        let (early, compiled) = (lazy(), Confinement::new(terms.clone(), layout()).unwrap());
        let deep = ends(compiled.outside(), compiled.outside().root()).into_values();
        let own = Rights::ALL.without(Rights::FOLDER).without(Rights::SYMLINK);
        for path in paths.into_iter().map(Vec::from).chain(deep).chain([Vec::new()]) {
            let place = Place::Host([b"/", &path[..]].concat().into());
            let rights = early.standing_among(early.layout(), &place, own).rights;
            prop_assert_eq!(rights.0, compiled.rights(&place).0 & own.0, "{:?}", place);
        }
        let place = Place::Host("/a".into());
        for needed in [Rights::FOLDER, Rights::SYMLINK] {
            let standing = lazy().standing_among(early.layout(), &place, needed);
            prop_assert_eq!(standing.rights, compiled.rights(&place));
        }
    }

    #[test]
    fn a_folder_may_be_made_only_on_the_way_to_a_writable_path(
        policy in policy(),
        paths in vec(path(PIECES), 10),
    ) {
        let policy = load(&policy);
        let automaton = policy.compile().unwrap();
        let is_writable = |state| automaton.rights(state).contains(Rights::WRITE);
        for path in paths {
            let state = automaton.state_of(&path);
            let leads = ends(&automaton, state).into_keys().any(is_writable);
            let expected = is_writable(state) || leads && !reference::is_barred(&policy, &path);
            prop_assert_eq!(automaton.rights(state).contains(Rights::FOLDER), expected, "{:?}", path);
            prop_assert_eq!(automaton.span_beneath(state).any.contains(Rights::WRITE), leads);
        }
    }

    #[test]
    fn the_automaton_is_minimal_over_real_paths(policy in policy()) {
        assert_minimal(&load(&policy).compile().unwrap());
    }

    #[test]
    fn each_refusal_has_a_cause_that_refuses_by_itself(
        policy in policy(),
        paths in vec(path(PIECES), 20),
    ) {
        use Operation::{Connect, Create, Follow, Mkdir, Read, Symlink, Write};
        let confinement = confine(&load(&policy));
        for path in paths.into_iter().chain([BString::default()]) {
            for operation in [Read, Write, Create, Mkdir, Symlink, Follow, Connect] {
                let right = operation.needs().unwrap();
                let decision = confinement.explain(operation, &Place::Workspace(path.clone()));
                prop_assert_eq!(decision.allowed, confinement.inside().rights_of(&path).contains(right));
                let alone = match (decision.allowed, decision.list) {
                    (true, _) => continue,
                    (_, Some(list @ (List::Read | List::Write))) => {
                        json!({list.word(): [policy[list.word()][decision.layer.unwrap()]]})
                    }
                    (_, Some(list @ (List::Deny | List::Protect))) => {
                        let rule = json!(decision.rule);
                        let rules = policy[list.word()].as_array().unwrap().iter();
                        let rules: Vec<_> = rules.filter(|r| **r == rule || r["path"] == rule).collect();
                        json!({list.word(): rules})
                    }
                    _ => panic!("{operation:?} {path:?}: {decision}"),
                };
                let right = if right == Rights::FOLDER { Rights::WRITE } else { right };
                prop_assert!(!reference::rights(&load(&alone), &path).contains(right), "{:?} {}", path, decision);
            }
        }
    }

    #[test]
    fn a_merge_allows_what_both_allow(a in policy(), b in policy(), paths in vec(path(PIECES), 40)) {
        let (a, b) = (load(&a), load(&b));
        let mut both = a.clone();
        both.merge(b.clone());
        let [a, b, both] = [a, b, both].map(|policy| policy.compile().unwrap());
        for path in paths {
            let expected = Rights(a.rights_of(&path).0 & b.rights_of(&path).0);
            prop_assert_eq!(both.rights_of(&path).with(Rights::FOLDER), expected.with(Rights::FOLDER));
        }
    }

    #[test]
    fn an_overlap_is_found_exactly_when_there_is_one(
        a in pattern(PARTS),
        b in pattern(PARTS),
        paths in vec(path(PIECES), 60),
    ) {
        let policies = [a, b].map(|pattern| load(&json!({"write": [[pattern]]})));
        let is_shared = |path: &BString| {
            policies.iter().all(|policy| reference::rights(policy, path).contains(Rights::WRITE))
        };
        let [a, b] = policies.each_ref().map(|policy| policy.compile().unwrap());
        match a.overlap(Rights::WRITE, &b, Rights::WRITE).unwrap() {
            None => prop_assert!(!paths.iter().any(is_shared)),
            Some(path) => {
                prop_assert!(is_shared(&path), "{:?}", path);
                prop_assert!(path.split_str("/").all(|name| !matches!(name, b"" | b"." | b"..")));
            }
        }
    }

    #[test]
    fn whatever_is_accepted_loads_again_from_its_canonical_form(
        texts in vec(r"[ a.!^~*?/{},\[\]é-]{1,7}", 50),
    ) {
        for text in texts {
            let toml = ["write", "deny"].map(|key| Policy::from_toml(&format!("{key} = ['{text}']"), "test"));
            let json = Policy::from_json(&json!({"deny": [text]}).to_string(), "test");
            for policy in toml.into_iter().chain([json]).flatten() {
                let again = Policy::from_json(&policy.canonical(), "test").map(|p| p.canonical());
                prop_assert_eq!(again.ok(), Some(policy.canonical()), "{:?}", text);
                policy.compile().unwrap();
            }
        }
    }
}
