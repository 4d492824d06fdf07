use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::Project;

#[test]
fn it_names_the_rule_and_the_layer() {
    let project = Project::new("mkdir src");
    project
        .write("p.json", "{\"write\": [\n[\"src/**\"],\n[\"**/*.c\"]],\n\"deny\": [\"**/.env\"]}");
    let outcome = project.ask("check --policy p.json write -- src/a.c src/a.h src/.env p.json");
    let expected = "\
allowed write src/a.c: write **/*.c in layer 1 (p.json:3)
refused write src/a.h: no write rule matches in layer 1 (p.json:3)
refused write src/.env: deny **/.env (p.json:4)
refused write p.json: protect p.json (a file that governs or records the run)
";
    assert_eq!((outcome.status, outcome.out.as_str()), (1, expected));
    assert_eq!(project.ask("check --policy p.json read -- src/a.h .").status, 0);
}

#[test]
fn an_error_is_status_2_and_no_verdict() {
    let project = Project::new("echo '{\"denied\": []}' > p.json");
    for line in [
        "--policy p.json read a",
        "--policy none read a",
        "--workspace none read a",
        "read",
        "run a",
    ] {
        let outcome = project.ask(&format!("check {line}"));
        assert_eq!((outcome.status, outcome.out.as_str()), (2, ""), "{line}");
    }
    assert!(
        project
            .ask("check --policy p.json read a")
            .error
            .starts_with("fs-agent: p.json:1: unknown key")
    );
}

#[test]
fn links_and_absolute_paths_are_met_as_a_run_meets_them() {
    let project =
        Project::new("mkdir -p keys a/b; ln -s ../keys a/handy; ln -s x a/b/.env; ln -s ~ out");
    let judged = |path: &str| {
        let outcome = project.ask(&format!("check --json --deny ./keys --deny .env read {path}"));
        assert_eq!(outcome.status, 1, "{path}");
        outcome.json()["judged"]["path"].as_str().unwrap().to_owned()
    };
    assert_eq!(judged("a/handy/k"), "keys/k");
    assert_eq!(judged(project.path("w/a/b/../../keys").to_str().unwrap()), "keys");
    assert_eq!(judged("a/b/.env"), "a/b/.env");
    assert!(judged("out/notes").ends_with("/home/notes"));
    let too_long = project.ask(&format!("check --json read {}a", "a/".repeat(2100)));
    assert_eq!((too_long.status, &too_long.json()["reason"]), (1, &"too_deep".into()));
}

#[test]
fn any_bytes_stay_text() {
    let project = Project::new("");
    let ask = |format: &[&str]| {
        let words =
            ["check", "--deny", "*.key"].iter().chain(format).chain(&["read"]).map(OsStr::new);
        project.ask_with(words.chain([OsStr::from_bytes(b"a\n\x1b\xc2\x9b\xff.key")]))
    };
    let expected = "refused read a\\n\\u{1b}\\u{9b}\\xff.key: deny **/*.key (command line)\n";
    assert_eq!(ask(&[]).out, expected);
    let json = ask(&["--json"]);
    assert_eq!(json.json()["path_hex"], "610a1bc29bff2e6b6579");
    assert!(!json.out.trim_end().contains(char::is_control));
}

#[test]
fn the_workspaces_own_policy_applies_and_is_guarded_where_no_copy_is_kept() {
    let project = Project::new("echo deny = [] >other.toml");
    assert_eq!(project.ask("check write fs-agent.toml").status, 1);
    project.write("fs-agent.toml", "deny = ['.env']");
    assert_eq!(project.ask("check --deny x read .env").status, 1);
    assert_eq!(project.ask("check write fs-agent.toml").status, 0);
    assert_eq!(project.ask("check --policy other.toml read .env").status, 0);
    assert_eq!(project.ask("check --policy other.toml write fs-agent.toml").status, 1);
    for script in ["ln -s gone fs-agent.toml", "mkfifo fs-agent.toml"] {
        assert_eq!(Project::new(script).ask("check read a").status, 2, "{script}");
    }
}

#[test]
fn its_host_grants_count_only_as_they_were_approved() {
    let project = Project::new("mkdir copy");
    let policy = "deny = ['.env']\n[host]\nread = ['~/data']";
    project.write("fs-agent.toml", policy);
    project.write("copy/fs-agent.toml", policy);
    let check = |options| {
        project.ask(&format!("check {options}read {}", project.path("home/data").display()))
    };
    assert!(check("").error.contains("fs-agent policy approve"));
    assert_eq!(check("").status, 2);
    assert_eq!(check("--policy fs-agent.toml ").status, 0);
    assert!(project.ask("policy show").out.contains("need `fs-agent policy approve`"));

    assert!(project.ask("policy approve").out.ends_with(":\n  read ~/data/**\n"));
    assert_eq!(check("").status, 0);
    assert_eq!(check("--workspace copy ").status, 2);
    project.write("fs-agent.toml", &policy.replace("~/data", "~"));
    let notes = project.ask(&format!("check read {}", project.path("home/notes").display()));
    assert!(notes.status == 1 && notes.error.contains("fs-agent policy approve"), "{notes:?}");
    assert_eq!(check("").status, 0);
}

#[test]
fn inside_runs_it_answers_for_all_of_them() {
    let run = |rule| format!("run --backend landlock --deny {rule} -- {}", crate::program());
    let outcome = Project::new("").ask(&format!("{} {} check read a b c", run("a"), run("b")));
    let verdicts: Vec<&str> =
        outcome.out.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(
        (outcome.status, verdicts),
        (1, vec!["refused", "refused", "allowed"]),
        "{outcome:?}"
    );
}
