use fs_agent::events::{Context, Event, kind};
use fs_agent::policy::Policy;
use serde_json::{Value, json};

use crate::Project;

#[test]
fn what_is_shown_loads_with_the_same_version() {
    let project = Project::new("");
    project.write(
        "p.toml",
        "write = ['src']\ndeny = [{ path = '*.{a,b}', except = ['x.a'] }]\nhost.read = ['~/d']",
    );
    let version = project.ask("policy version --policy p.toml --protect .git").out;
    for form in ["--json", "--only rules"] {
        project.write(
            "shown.json",
            &project.ask(&format!("policy show {form} --policy p.toml --protect .git")).out,
        );
        assert_eq!(project.ask("policy version --policy shown.json").out, version);
    }
    assert_eq!(project.ask("policy version --json").json(), json!({"version": "fs-44136fa355b3"}));
}

#[test]
fn the_host_defaults_are_shown() {
    let host = Project::new("").ask("policy show --only host --json").json();
    let lists =
        |list: &str, pattern: &str| host[list].as_array().unwrap().contains(&pattern.into());
    assert!(
        lists("read", "/usr/**") && lists("write", "/tmp/**") && lists("closed", "/etc/shadow*"),
        "{host}"
    );
}

#[test]
fn the_tree_is_folded_where_a_folder_is_uniform() {
    let project = Project::new(
        "mkdir -p docs/a keys src/x src/y; touch docs/a/b keys/k src/a src/x/.env src/y/b",
    );
    let expected = "\
r- ./                 no write rule matches in layer 0 (command line)
r-   docs/            no write rule matches in layer 0 (command line)
--   keys/            deny keys (command line)
rw   src/ (+2 alike)  write src/** in layer 0 (command line)
rw     x/             write src/** in layer 0 (command line)
--       .env         deny **/.env (command line)
";
    assert_eq!(
        project.ask("policy show --only tree --write src --deny .env --deny ./keys").out,
        expected
    );
}

#[test]
fn the_few_names_that_are_like_their_folder_are_shown() {
    let project = Project::new("mkdir a; touch a/x a/y a/1 a/2 a/3");
    let tree = project.ask("policy show --only tree --write a/[1-3]").out;
    assert!(tree.contains("r-     x ") && tree.contains("r-     y "), "{tree}");
}

#[test]
fn many_files_under_one_rule_are_one_line() {
    let project = Project::new("for n in $(seq 10 40); do touch $n.key; done; touch .env");
    let tree = project.ask("policy show --only tree --deny *.key --deny .env").out;
    let expected = "\
rw ./
--   .env                deny **/.env (command line)
--   10.key and 30 more  deny **/*.key (command line)
";
    assert_eq!(tree, expected);
}

fn widenings(old: &str, new: &str) -> Vec<String> {
    let project = Project::new("");
    project.write("old.toml", old);
    project.write("new.toml", new);
    let outcome = project.ask("policy diff --json old.toml new.toml");
    let brief =
        |x: &Value| format!("{} {}", x["kind"].as_str().unwrap(), x["path"].as_str().unwrap());
    let widenings: Vec<String> =
        outcome.json()["widenings"].as_array().unwrap().iter().map(brief).collect();
    assert_eq!(outcome.status, i32::from(!widenings.is_empty()));
    widenings
}

#[test]
fn a_diff_proves_narrowing_however_it_is_spelt() {
    assert!(widenings("write = ['a', 'b']", "write = [['{a,c}/x', 'd'], ['a']]").is_empty());
    assert!(widenings("deny = ['*.pem']", "deny = ['*.p?m']").is_empty());
    assert!(
        widenings("host.write = ['~/a']", "host.read = ['~/a/b']\nhost.deny = ['/x']").is_empty()
    );
}

#[test]
fn a_diff_gives_a_path_for_each_kind_of_widening() {
    let narrowed = "deny = [{ path = '*.pem', except = ['ok.pem'] }]";
    assert_eq!(widenings("deny = ['*.pem']", narrowed), ["read ok.pem", "write ok.pem"]);
    assert_eq!(widenings("protect = ['.git']", "protect = ['./.git']"), ["write x/.git"]);
    assert_eq!(widenings("protect = ['a/b']", "protect = ['b']"), ["symlink a"]);
    assert_eq!(widenings("read = ['?*']", "read = ['*']"), ["read .", "write ."]);
    assert_eq!(
        widenings("host.deny = ['/etc/x']", "host = { write = ['~/out'], connect = ['/a.sock'] }"),
        ["host_read ~/out", "host_write ~/out", "host_connect /a.sock", "host_undeny /etc/x"]
    );
    assert_eq!(Project::new("").ask("policy diff none none").status, 2);
}

#[test]
fn the_prompt_is_stable_and_empty_without_rules() {
    let project = Project::new("");
    assert_eq!(project.ask("policy prompt").out, "");
    let prompt = project.ask("policy prompt --write b --write a --deny .env").out;
    assert!(prompt.contains("\n- Write only: a/**, b/**\n- Never read or write"), "{prompt}");
    assert_eq!(project.ask("policy prompt --deny .env --write a --write b").out, prompt);
}

#[test]
fn a_suggestion_covers_the_refusals_and_lifts_no_bar() {
    let project = Project::new("mkdir docs; touch 'a{1,2}' docs/a docs/b docs/c ~/.toolrc");
    let policy = "write = ['src']\ndeny = ['.env']";
    project.write("p.toml", policy);
    let home = |path| project.path("home").canonicalize().unwrap().join(path).display().to_string();
    #[rustfmt::skip]
    let refusals = [
        ("mkdir", "target"), ("create", "target/x/y"), ("create", "out/tmp123"), ("write", "a{1,2}"),
        ("write", "docs/a"), ("write", "docs/b"), ("write", "docs/c"), ("write", "src/allowed-now"),
        ("read", &home(".toolrc")), ("read", "src/.env"), ("read", &home(".ssh/id_rsa")),
        ("list", &home(".config")), ("write", "/sys/fs/cgroup/cgroup.procs"),
    ];
    let line = |(operation, path): &(&str, &str)| {
        let event = Event::new(kind::DENIED, &Context::default()).with("reason", "policy");
        json!(event.with("operation", *operation).with("path", *path)).to_string() + "\n"
    };
    project.write("events", &refusals.iter().map(line).collect::<String>());
    let report = project.ask("policy suggest --json --policy p.toml events").json();
    let additions =
        report["additions"].as_array().unwrap().iter().map(|x| json!([x["list"], x["patterns"]]));
    let expected = json!([
        ["write", ["a[{]1,2}", "docs/**", "out/**", "target/**"]],
        ["host.read", ["~/.toolrc"]]
    ]);
    assert_eq!(additions.collect::<Value>(), expected);
    assert_eq!(
        [&report["kept"][0]["paths"], &report["kept"][1]["path"]],
        [&json!(3), &json!("src/.env")]
    );

    let suggested =
        Policy::from_toml(&project.ask("policy suggest --policy p.toml events").out, "s").unwrap();
    assert!(suggested.write()[0][0].pattern.matches(b"a{1,2}"));
    assert_eq!(project.ask("policy suggest p.toml").status, 2);
}

#[test]
fn a_suggestion_for_a_whole_tree_is_its_top_and_lets_the_run_pass() {
    let project =
        Project::new("for d in gen/1 gen/2 gen/3 lib/1; do mkdir -p $d/a $d/b $d/c; done");
    project.write("job", "for d in gen/*/* lib/1/a lib/1/b; do true >$d/out; done");
    let run = |options: &str| project.ask(&format!("run --write src {options} -- sh job")).error;
    assert!(run("--events ../events").contains("refused 11 operations"));
    let suggested = project.ask("policy suggest --write src ../events").out;
    assert!(
        suggested.ends_with("write = [\"gen/**\", \"lib/1/a/**\", \"lib/1/b/**\"]\n"),
        "{suggested}"
    );
    assert_eq!(run("--write gen/** --write lib/1/a/** --write lib/1/b/**"), "");
}

#[test]
fn the_schema_has_the_keys_that_the_reader_knows() {
    let schema = Project::new("").ask("policy schema").json();
    let row = &schema["definitions"]["row"];
    let tables = [
        (json!({"zzz": 1}), row),
        (json!({"filesystem": {"zzz": 1}}), &row["properties"]["filesystem"]),
        (json!({"host": {"zzz": 1}}), &schema["definitions"]["host"]),
    ];
    for (policy, table) in tables {
        let error = Policy::from_json(&policy.to_string(), "p").unwrap_err().to_string();
        let mut known: Vec<&str> =
            error.split_once("the keys here are ").unwrap().1.split(", ").collect();
        known.sort_unstable();
        assert_eq!(table["properties"].as_object().unwrap().keys().collect::<Vec<_>>(), known);
    }
}
