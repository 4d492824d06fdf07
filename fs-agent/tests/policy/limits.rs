//! Large policies compile, and those that explode are refused with the patterns to blame.

use fs_agent::policy::{MAX_PATTERNS, Policy, Problem};
use fs_common::automaton::Rights;
use serde_json::json;

use crate::load;

/// A name of its own for each number, sharing little with the others.
fn name(number: u32) -> String {
    const SYLLABLES: [&str; 16] = [
        "al", "be", "cor", "da", "en", "fi", "gra", "hu", "is", "jo", "ka", "lum", "mi", "no",
        "ox", "pe",
    ];
    let mixed = number.wrapping_mul(40_503) & 0xffff;
    (0..4).map(|place| SYLLABLES[(mixed >> (4 * place) & 15) as usize]).collect()
}

#[test]
fn ten_thousand_patterns_in_sixty_four_layers_compile() {
    let service = |n: u32| {
        let tail = ["**", "src/**", "**/*.go", "api/*.proto"][n as usize % 4];
        format!("services/{}/{tail}", name(n))
    };
    let layer = |n: u32| (0..100).map(|k| service(n * 40 + k)).chain(["src/**".into()]).collect();
    let write: Vec<Vec<String>> = (0..64).map(layer).collect();
    let deny: Vec<String> = (0..3600)
        .map(|n| match n % 12 {
            0 => format!("**/{}/**", name(n)),
            1 => format!("**/*.{}", name(n)),
            _ => format!("services/{}/keys/{}.yaml", name(n), name(n + 1)),
        })
        .collect();
    let automaton = load(&json!({"write": write, "deny": deny})).compile().unwrap();
    assert!(automaton.rights_of(b"src/a.c").contains(Rights::WRITE));
    assert_eq!(automaton.rights_of(format!("src/a.{}", name(13)).as_bytes()), Rights::NONE);
    assert!(
        !automaton.rights_of(format!("services/{}/a", name(0)).as_bytes()).contains(Rights::WRITE)
    );
}

#[test]
fn ten_thousand_names_at_any_depth_compile() {
    let spell =
        |n| if n % 2 == 0 { format!("**/{}/**", name(n)) } else { format!("**/*{}.key", name(n)) };
    let automaton =
        load(&json!({"deny": (0..10_000).map(spell).collect::<Vec<_>>()})).compile().unwrap();
    assert_eq!(automaton.rights_of(format!("a/{}/b", name(9998)).as_bytes()), Rights::NONE);
    assert_eq!(automaton.rights_of(format!("a/{}/b", name(9999)).as_bytes()), Rights::ALL);
}

#[test]
fn exceptions_to_wildcard_rules_do_not_multiply() {
    let rule =
        |n| json!({"path": format!("**/*.{}", name(n)), "except": [format!("**/ok.{}", name(n))]});
    let automaton =
        load(&json!({"deny": (0..100).map(rule).collect::<Vec<_>>()})).compile().unwrap();
    assert!(automaton.states() < 2000, "{automaton:?}");
}

#[test]
fn rules_that_spare_the_same_folders_do_not_multiply() {
    let rule = |n| {
        let (folders, own) = ("'node_modules/', 'fixtures/'", name(n));
        format!(
            "{{ path = '{own}', except = [{folders}] }},
             {{ path = '*.{own}', except = ['ok.{own}', {folders}] }},"
        )
    };
    let text = format!("deny = [{}]", (0..100).map(rule).collect::<String>());
    let automaton = Policy::from_toml(&text, "p").unwrap().compile().unwrap();
    let rights = |path: &str| automaton.rights_of(path.replace('@', &name(99)).as_bytes());
    assert_eq!(["a/@", "a/b.@/ok.@"].map(rights), [Rights::NONE; 2]);
    assert_eq!(["a/ok.@", "a/node_modules/b/@", "@/fixtures/b.@"].map(rights), [Rights::ALL; 3]);
}

#[test]
fn a_spared_match_of_one_rule_is_still_a_parent_in_another() {
    let policy = Policy::from_toml("deny = [{ path = './{a,a/b}', except = ['./a'] }]", "p");
    let rights = policy.unwrap().compile().unwrap().rights_of(b"a");
    assert_eq!(rights, Rights::ALL.without(Rights::SYMLINK));
}

#[test]
fn an_explosion_names_its_cause_and_no_bystander() {
    let bomb = format!("**/*a{}", "?".repeat(30));
    let policy = json!({"deny": ["**/.env", "**/*.pem", bomb, "secrets/**"], "write": ["src/**"]});
    let error = load(&policy).compile().unwrap_err();
    assert_eq!(json!(error.culprits), json!([bomb]));
    assert!(error.to_string().contains(&bomb));
}

#[test]
fn patterns_that_only_explode_together_are_named() {
    let pairs = (0..40).map(|n| format!("**/{}/**/{}", name(n), name(n + 100)));
    let deny: Vec<String> = pairs.chain(["**/.env".into()]).collect();
    let error = load(&json!({"deny": deny})).compile().unwrap_err();
    assert!(!error.culprits.is_empty());
    assert!(error.culprits.iter().all(|pattern| pattern.to_string().contains("/**/")), "{error}");
}

#[test]
fn too_many_patterns_are_refused_while_reading() {
    let text = json!({"deny": vec!["a"; MAX_PATTERNS + 1]}).to_string();
    assert!(matches!(Policy::from_json(&text, "p").unwrap_err().problem, Problem::TooManyPatterns));
    let braces = format!("deny = ['{}']", "{a,b}".repeat(64));
    let error = Policy::from_toml(&braces, "p").unwrap_err();
    assert!(error.to_string().contains("more than 1024 patterns"), "{error}");
}

#[test]
fn deep_nesting_is_an_error_and_no_crash() {
    assert!(Policy::from_json(&"[".repeat(100_000), "p").is_err());
    assert!(Policy::from_toml(&format!("deny = {}", "[".repeat(100_000)), "p").is_err());
    assert!(Policy::from_toml(&format!("{}b = 1", "a.".repeat(100_000)), "p").is_err());
}
