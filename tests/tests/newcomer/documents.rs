//! The manual's commands run, and its policies load.
//!
//! A `console` example succeeds, or prints what it shows, where `...` stands for any lines. A line of
//! an `sh` block needs root, Docker or minutes, so it must be one that another part of CI runs. Unit
//! tests give every such line to the parser of `fs-agent` or of `xtask`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Desk;

const SHOP: &str = r#"cargo init -q --name shop
    echo '#[test] fn totals_add_up() { _ = std::fs::read(".env"); }' >>src/main.rs
    mkdir src/auth src/pay; echo 'package auth' >src/auth/login.go; echo 'package pay' >src/pay/pay.go
    echo 'test: ; ! cat .env' >Makefile; ln -s fs-agent ../bin/temporality-landlock"#;

/// How a line starts, the file that runs that command, and the command as it stands there.
const RUN_ELSEWHERE: &[(&str, &str, &str)] = &[
    // `dist` builds the same binary, with the lock file and a profile that extends `release`.
    ("cargo install --locked", "xtask/src/cargo.rs", "--profile=shipped"),
    ("cargo xtask demo", "xtask/src/test/mod.rs", "demo::show("),
    ("cargo xtask dist", "xtask/src/test/mod.rs", "dist::build()"),
    ("cargo xtask test", ".ci/run", "cargo xtask test"),
    ("cargo xtask vm", "xtask/src/test/guests.rs", "guest.run_to_success("),
    ("fs-agent events --follow", "tests/tests/events/command.rs", "\"--follow\""),
    ("fs-agent events --run", "tests/tests/events/command.rs", "\"--run\""),
    ("fs-agent register", "tests/tests/service", "fs-agent register"),
    ("fs-agent release", "tests/tests/service", "fs-agent release"),
    ("fs-agent revoke", "tests/tests/service", "fs-agent revoke"),
    ("fs-agent run --image", "tests/tests/service", "run --image"),
    ("fs-agent runs", "tests/tests/service", "fs-agent runs"),
    ("fs-agent tighten", "tests/tests/service", "fs-agent tighten"),
    ("journalctl -t fs-agent", "tests/tests/events-system.rs", "journalctl -t fs-agent"),
    ("sudo apt install ./", "tests/tests/service", "--install"),
    ("systemctl status fs-agent", "tests/tests/service", "systemctl is-active fs-agent"),
];

fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// The text of a file, or of all the files in a folder.
fn read(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| read(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap(),
    }
}

fn pages() -> impl Iterator<Item = String> {
    let pages = checkout().join("docs").read_dir().unwrap().map(|page| page.unwrap().path());
    pages.chain([checkout().join("README.md")]).map(|page| read(&page))
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language))
}

fn matches(shown: &[&str], printed: &[&str]) -> bool {
    match shown {
        [] => printed.is_empty(),
        ["...", rest @ ..] => (0..=printed.len()).any(|skip| matches(rest, &printed[skip..])),
        [line, rest @ ..] => printed.first() == Some(line) && matches(rest, &printed[1..]),
    }
}

fn commits(text: &str) -> impl Iterator<Item = String> {
    text.split(", commit ").skip(1).map(|rest| rest.chars().take(12).collect())
}

/// Types the `console` examples of `page` in one project, and counts them.
fn follow(page: &str) -> usize {
    let examples: Vec<_> =
        blocks(page, "console").flat_map(|it| it.split("\n$ ").skip(1)).collect();
    if examples.is_empty() {
        return 0;
    }
    let desk = Desk::new(SHOP);
    if let Some(plan) = blocks(page, "json").find(|block| block.contains("\"tasks\"")) {
        std::fs::write(desk.0.path("plan.json"), plan).unwrap();
    }
    // The page's commit ids stand for the real ones.
    let mut real = BTreeMap::<String, String>::new();
    let translate = |text: &str, real: &BTreeMap<String, String>| {
        real.iter().fold(text.to_owned(), |text, (shown, id)| text.replace(shown, id))
    };
    for example in &examples {
        let (command, shown) = example.split_once('\n').unwrap_or((example, ""));
        // In a container, the drop-in launcher finds the workspace by itself.
        let script = format!("export TEMPORALITY_FS_ROOT=$PWD\n{}", translate(command, &real));
        let (status, printed) = desk.sh(&script);
        for (shown, id) in commits(shown).zip(commits(&printed)) {
            real.entry(shown).or_insert(id);
        }
        let is_true = match translate(shown, &real).lines().collect::<Vec<_>>()[..] {
            [] => status == 0,
            ref shown => matches(shown, &printed.lines().collect::<Vec<_>>()),
        };
        assert!(
            is_true,
            "the page shows:\n{example}\nbut with status {status} it prints:\n{printed}"
        );
    }
    examples.len()
}

#[test]
fn every_console_example_prints_what_it_shows() {
    let followed: usize = pages().map(|page| follow(&page)).sum();
    assert!(followed > 20, "{followed}");
}

#[test]
fn every_line_of_an_sh_block_is_run_elsewhere() {
    for page in pages() {
        for line in blocks(&page, "sh\n").flat_map(str::lines) {
            let runner = RUN_ELSEWHERE.iter().find(|(start, ..)| line.starts_with(start));
            let (_, file, command) = runner.unwrap_or_else(|| panic!("nothing runs: {line}"));
            assert!(read(&checkout().join(file)).contains(command), "{file} does not run: {line}");
        }
    }
}

#[test]
fn the_policy_pages_policies_load() {
    let (desk, page) = (Desk::new(""), read(&checkout().join("docs/policy.md")));
    for (language, file) in [("toml", "example.toml"), ("json", "example.json")] {
        let policies: Vec<_> = blocks(&page, language).collect();
        assert!(!policies.is_empty());
        for policy in policies {
            std::fs::write(desk.0.path(file), policy).unwrap();
            desk.passes(&format!("fs-agent policy version --policy {file}"));
        }
    }
}
