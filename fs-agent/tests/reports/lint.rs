use crate::Project;

/// The status, and each finding as its code and rule.
fn lint(script: &str, name: &str, policy: &str) -> (i32, Vec<String>) {
    let project = Project::new(script);
    project.write(name, policy);
    let outcome = project.ask(&format!("policy lint --json --policy {name}"));
    let brief = |finding: &serde_json::Value| {
        format!("{} {}", finding["code"].as_str().unwrap(), finding["rule"].as_str().unwrap_or("-"))
    };
    (outcome.status, outcome.json()["findings"].as_array().unwrap().iter().map(brief).collect())
}

#[test]
fn a_sound_policy_has_no_findings() {
    let policy = "write = ['src']\ndeny = [{ path = '*.pem', except = ['ok.pem'] }]";
    assert_eq!(lint("mkdir src; touch src/a.c src/a.pem", "p.toml", policy), (0, Vec::new()));
}

#[test]
fn json_patterns_that_look_like_toml_are_found() {
    let policy =
        r#"{"write": ["src"], "deny": ["*.pem", "x/[!a]", "x/*.{a,b}", "~/.ssh", ".env", "top"]}"#;
    let (status, findings) = lint("mkdir src; touch src/.env top", "p.json", policy);
    #[rustfmt::skip]
    assert_eq!(findings, [
        "json-top-only *.pem", "json-negation x/[!a]", "json-braces x/*.{a,b}", "json-prefix ~/.ssh",
        "json-top-only .env", "json-bare-folder src", "json-top-only top",
    ]);
    assert_eq!(status, 1);
}

#[test]
fn rules_that_change_nothing_are_found() {
    let policy = "read = ['a', 'keys/x', 'b']\nwrite = ['c']\nprotect = ['keys/y']\n\
                  deny = ['./keys', 'keys/', 'a/[0-4]x', 'a/[5-9]x', 'a/[2-7]x', 'b/[z-a]', 'd,e',\
                          { path = '*.pem', except = ['.venv'] }]";
    let (_, findings) = lint("mkdir -p a b keys; touch a/1x a/9x b/c.pem", "p.toml", policy);
    #[rustfmt::skip]
    assert_eq!(findings, [
        "impossible b/[z-a]", "comma **/d,e", "idle-exception **/*.pem", "shadowed keys/x/**",
        "shadowed c/**", "shadowed keys", "shadowed a/[2-7]x", "shadowed keys/y",
    ]);
    assert_eq!(lint("", "p.toml", "deny = ['./gone']"), (0, vec!["unmatched gone".into()]));
}

#[test]
fn grants_that_break_atomic_saves_are_found() {
    let policy = "write = ['Cargo.lock', 'docs/*.md', 'src', 'out/*']";
    let (_, findings) = lint("mkdir src out; touch Cargo.lock src/a out/a", "p.toml", policy);
    assert_eq!(findings, ["atomic-save Cargo.lock/**", "atomic-save docs/*.md"]);
}

#[test]
fn other_ways_to_a_denied_file_are_found() {
    let script = "echo x > .env; touch a.key b.lock c.pem; ln c.pem d.pem; ln a.key copy; git init -q; git add .env b.lock";
    let policy = "deny = ['.env', '*.key', '*.pem']\nprotect = ['*.lock']";
    let (status, findings) = lint(script, "p.toml", policy);
    assert_eq!(
        findings,
        ["hard-link **/*.key", "git-history **/.env", "checkout **/.env", "checkout **/*.lock"]
    );
    assert_eq!(status, 1);
}

#[test]
fn a_name_in_another_unicode_form_is_found() {
    let (composed, apart) = ("caf\u{e9}", "cafe\u{301}");
    for (file, rule) in [(composed, apart), (apart, composed)] {
        let policy = format!("deny = ['{rule}']");
        let found = lint(&format!("touch {file}"), "p.toml", &policy);
        assert_eq!(found, (1, vec![format!("lookalike **/{rule}")]));
        assert_eq!(lint(&format!("touch {rule}"), "p.toml", &policy), (0, Vec::new()));
    }
}
