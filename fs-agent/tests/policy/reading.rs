//! Formats, merging, versions and errors.

use fs_agent::policy::{Flags, Policy};
use serde_json::json;

use crate::load;

#[test]
fn versions_are_temporalitys() {
    assert_eq!(Policy::default().version().to_string(), "fs-44136fa355b3");
    let snapshot = json!({"read": [["src/**", "docs/**", "*.md"]], "write": [["src/**", "docs/**"]], "deny": ["keys/**"]});
    assert_eq!(load(&snapshot).version().to_string(), "fs-1c58a49f4b74");
    let odd = load(&json!({"read": [["b"], []], "deny": ["R&D", "R&D"]}));
    assert_eq!(odd.canonical(), r#"{"read":[null,["b"]],"deny":["R\u0026D","R\u0026D"]}"#);
}

#[test]
fn our_own_lists_count_in_the_version_only_when_they_have_rules() {
    let version = |policy| load(&policy).version();
    assert_eq!(version(json!({"profile": {}, "deny_editor_copies": false})), version(json!({})));
    assert_eq!(version(json!({"protect": [], "host": {"read": []}})), Policy::default().version());
    assert_eq!(
        version(json!({"deny": [{"path": "a", "except": []}]})),
        version(json!({"deny": ["a"]}))
    );
    let distinct: std::collections::HashSet<_> = [
        json!({"deny": ["a"]}),
        json!({"protect": ["a"]}),
        json!({"deny": [{"path": "a", "except": ["a/b"]}]}),
        json!({"host": {"read": ["/a"]}}),
        json!({"host": {"write": ["/a"]}}),
        json!({"profile": {"a": {"host": {"read": ["/a"]}}}}),
        json!({"profile": {"b": {"host": {"read": ["/a"]}}}}),
        json!({"deny": ["a"], "deny_editor_copies": true}),
    ]
    .map(version)
    .into();
    assert_eq!(distinct.len(), 8);
}

#[test]
fn rows_merge_restrictively() {
    let rows = json!([
        {"enabled": true, "filesystem": {"read": ["**", "a"], "write": ["b/**", "a/", "b/**"], "deny": ["z", "y"]}},
        {"enabled": false, "filesystem": {"deny": ["**"]}},
        {"write": ["./a/x"], "deny": [" y ", "x"], "protect": null},
    ]);
    assert_eq!(
        json!(load(&rows)),
        json!({"write": [["b/**", "a/**"], ["a/x"]], "deny": ["z", "y", "x"]})
    );
}

#[test]
fn a_child_adds_bars_but_no_host_grants() {
    let child = load(&json!({"host": {"write": ["~/**"], "deny": ["/tmp/x"]}}));
    let (mut merged, mut narrowed) = (Policy::default(), Policy::default());
    merged.merge(child.clone());
    narrowed.narrow(child.clone());
    assert_eq!(merged.version(), child.version());
    assert_eq!(json!(narrowed), json!({"host": {"deny": ["/tmp/x"]}}));
}

#[test]
fn toml_and_flags_lower_to_the_canonical_form() {
    let toml = "\u{feff}[filesystem]\r\nwrite = ['src', '*.md']\r\ndeny = ['.env', './a/']\r\n\
                [[filesystem.protect]]\r\npath = '*.lock'\r\nexcept = ['x.lock']\r\n\
                [host]\r\nwrite = ['~/out']\r\ndeny = ['~/out/key']\r\n";
    let expected = json!({
        "write": [["src/**", "*.md"]],
        "deny": ["**/.env", "a/**"],
        "protect": [{"path": "**/*.lock", "except": ["**/x.lock"]}],
        "host": {"write": ["~/out/**"], "deny": ["~/out/key"]},
    });
    let policy = Policy::from_toml(toml, "p.toml").unwrap();
    assert_eq!(json!(policy), expected);
    assert_eq!(policy.deny()[0].source.to_string(), "p.toml:3");
    assert_eq!(serde_json::from_value::<Policy>(expected).unwrap().version(), policy.version());

    let flags = Flags { read: &[".".into()], deny: &["*.{a,b}".into()], ..Flags::default() };
    assert_eq!(json!(Policy::from_flags(flags).unwrap()), json!({"deny": ["**/*.a", "**/*.b"]}));
}

#[test]
fn sources_travel_with_a_policy_and_change_nothing_else() {
    let text = "read = ['a']\nwrite = ['a/{b,c}']\nprotect = ['d']\ndeny = ['e']\n\
                [host]\nconnect = ['/f']\ndeny = ['/g']\nwrite = ['/h']\nread = ['/i']";
    let mut policy = Policy::from_toml(text, "p.toml").unwrap();
    policy.merge(Policy::from_flags(Flags { deny: &["j".into()], ..Flags::default() }).unwrap());
    let cited = |policy: &Policy| -> Vec<String> {
        policy.rules().map(|rule| format!("{} {}", rule.pattern, rule.source)).collect()
    };
    let sent = json!(policy.sourced());
    let received: Policy = serde_json::from_value(sent.clone()).unwrap();
    assert_eq!(cited(&received), cited(&policy));
    assert_eq!(received.version(), policy.version());
    assert_eq!(received.compile().unwrap(), policy.compile().unwrap());
    assert!(Policy::from_json(&sent.to_string(), "a file").is_err());

    let long = "a".repeat(5000);
    for sources in [json!([]), json!([1]), json!(["p", 1, 2]), json!(["p", -1]), json!([long, 1])] {
        let error = serde_json::from_value::<Policy>(json!({"deny": ["a"], "sources": sources}));
        assert!(error.unwrap_err().to_string().starts_with("\"sources\" must"));
    }
}

#[test]
fn errors_give_the_line_and_the_fix() {
    #[rustfmt::skip]
    let cases = [
        ("{\n\"denied\": []}", "p:2: unknown key \"denied\"; did you mean \"deny\"?"),
        ("{\"filesystem\": {\n\n\"Write\": []}}", "p:3: unknown key \"Write\"; did you mean \"write\"?"),
        ("{\"host\": {\"zzz\": []}}", "p:1: unknown key \"zzz\"; the keys here are read, write, connect, deny"),
        ("{\"deny\": [\"a\"],\n\"deny\": null}", "p:2: the key \"deny\" is repeated"),
        ("{\"deny\": [\"a\"],\n\"filesystem\": {\"deny\": []}}", "p:2: the key \"deny\" is repeated"),
        ("{\"deny\": [\n\"a\",\n\"/b\"\n]}", "p:3: the pattern \"/b\" is not relative"),
        ("{\"deny\": [\"a\\\\b\"]}", "p:1: the pattern \"a\\\\b\" holds a backslash"),
        ("{\"deny\": [\"a\\u0000\"]}", "p:1: the pattern \"a\\0\" holds a NUL"),
        ("{\"deny\": [null]}", "p:1: expected a pattern in quotes, found null"),
        ("{\"deny\": \"a\"}", "p:1: expected a list, such as"),
        ("{\"write\": [\"a\", [\"b\"]]}", "p:1: expected a pattern in quotes, found a list"),
        ("{\"write\": [{\"path\": \"a\"}]}", "p:1: expected"),
        ("{\"enabled\": \"no\"}", "p:1: expected true or false"),
        ("{\"enabled\": false, \"deny\": [\"[\"]}", "p:1: the pattern \"[\" has a malformed class"),
        ("{\"deny\": [\"a\",\n]}", "p:2: invalid JSON: trailing comma"),
        ("{\n  // why\n}", "p:2: invalid JSON: key must be a string at column 3; JSON has no comments"),
        ("{} {}", "p:1: invalid JSON: trailing characters"),
        ("deny = ['a']\ndeny = ['b']", "p:2: the key \"deny\" is repeated"),
        ("deny = [\n'*.pem',\n'!ok.pem']", "p:3: the pattern \"!ok.pem\" starts with `!`"),
        ("deny = ['~/.ssh']", "p:1: the pattern \"~/.ssh\" is not relative"),
        ("deny = ['*.{a,b']", "p:1: the pattern \"*.{a,b\" has an unclosed"),
        ("deny = ['a/../b']", "p:1: the pattern \"a/../b\" has an empty, `.` or `..` segment"),
        ("deny = [{ except = ['a'] }]", "p:1: expected the key \"path\""),
        ("[host]\ndeny = ['.env']", "p:2: the pattern \".env\" is under `host`"),
        ("[profile.a]\nread = ['/a']", "p:2: unknown key \"read\""),
        ("[profile.'a b'.host]\nread = ['/a']", "p:1: \"a b\" cannot name a profile"),
        ("\ndeny = [.env]", "p:2: invalid TOML"),
    ];
    for (text, start) in cases {
        let read = if text.starts_with('{') { Policy::from_json } else { Policy::from_toml };
        let message = read(text, "p").unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
    assert!(Policy::from_json("", "p").is_err());
    assert!(Policy::from_json("null", "p").is_err());
}

#[test]
fn a_file_is_read_by_its_extension_or_else_its_start() {
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        Policy::from_named_file(&folder.path().join(name), name).map(|policy| policy.canonical())
    };
    assert_eq!(read("a", b"\xef\xbb\xbf [ {\"deny\": [\"x\"]}]").unwrap(), r#"{"deny":["x"]}"#);
    assert_eq!(read("b", b"[filesystem]\ndeny = ['x']").unwrap(), r#"{"deny":["**/x"]}"#);
    for (name, blank) in [("63", ""), ("e.toml", ""), ("e.toml", "\u{feff}\r\n"), ("e.json", " ")] {
        assert!(read(name, blank.as_bytes()).unwrap_err().to_string().contains("is empty"));
    }
    assert_eq!(read("none.toml", b"deny = []").unwrap(), "{}");
    assert!(read("c.json", b"deny = ['x']").is_err());
    let message = read("d.toml", b"\n# caf\xe9").unwrap_err().to_string();
    assert_eq!(message, "d.toml:2: the text is not UTF-8; save the file as UTF-8");
}

#[test]
fn a_file_that_is_cut_off_before_its_first_list_ends_is_an_error() {
    let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
    let text =
        "# Rules\n\"$schema\" = 's'\nenabled = true\n[filesystem]\n# Secrets\ndeny = ['a', 'b']";
    for end in 0..=text.len() {
        std::fs::write(&file, &text[..end]).unwrap();
        assert_eq!(Policy::from_file(file.path()).is_ok(), end == text.len(), "{}", &text[..end]);
    }
}

#[test]
fn what_a_paste_or_a_merge_leaves_behind_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        (
            "```toml\ndeny = ['a']\n```",
            "p:1: invalid TOML: key with no value, expected `=`; remove the lines",
        ),
        ("\ndeny =\u{a0}['a']", "no-break space"),
        ("{\"deny\": [\u{201c}a\u{201d}]}", "curly quotes"),
        (
            "deny = [\n<<<<<<< HEAD\n'a',\n=======\n>>>>>>> b\n]",
            "p:2: the file has a merge conflict",
        ),
    ] {
        std::fs::write(&file, text).unwrap();
        let message = Policy::from_named_file(file.path(), "p").unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn editors_copies_follow_the_deny_rules_through_merges_and_sockets() {
    let mut policy = Policy::from_toml("deny = ['a']\ndeny_editor_copies = true", "p").unwrap();
    policy.merge(Policy::from_toml("\ndeny = ['./b/*.c']", "q").unwrap());
    assert_eq!(json!(policy), json!({"deny": ["**/a", "b/*.c"], "deny_editor_copies": true}));
    let received: Policy = serde_json::from_value(json!(policy.sourced())).unwrap();
    let cited = |path: &[u8]| {
        let rule = received.deny().iter().find(|rule| rule.pattern.matches(path));
        rule.map(|rule| rule.source.to_string())
    };
    assert_eq!(cited(b"x/.a.swp").as_deref(), Some("p:1"));
    assert_eq!(cited(b"b/#x.c#").as_deref(), Some("q:2"));
    assert_eq!([cited(b"x.c~"), cited(b"a.txt")], [None, None]);
}

#[test]
fn an_editors_way_of_saving_changes_neither_rules_nor_lines() {
    let toml = "write = ['src']\n# café\ndeny = [\n  '.env',\n]\n";
    let json = "{\n  \"write\": [\"src/**\"],\n  \"deny\": [\n  \"**/.env\"]\n}\n";
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        Policy::from_named_file(&folder.path().join(name), "p")
    };
    for (name, clean) in [("p.toml", toml), ("P.JSON", json), ("toml.txt", toml), ("json", json)] {
        for text in [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            clean.replace('\n', " \t\n").replace("  ", "\t"),
            clean.trim_end().into(),
        ] {
            let policy = read(name, text.as_bytes()).unwrap();
            assert_eq!(json!(policy), json!({"write": [["src/**"]], "deny": ["**/.env"]}));
            assert_eq!(policy.deny()[0].source.to_string(), "p:4");
        }
        let wide = format!("\u{feff}{clean}");
        let wide: Vec<u8> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(read(name, &wide).unwrap_err().to_string().ends_with("save the file as UTF-8"));
    }
}

#[test]
fn the_daemons_settings_may_have_a_byte_order_mark_and_crlf() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}runs_per_user = 7\t\r\n# caf\u{e9}\r\n").unwrap();
    assert_eq!(fs_agent::daemon::Config::load(Some(file.path())).unwrap().runs_per_user, 7);
}
