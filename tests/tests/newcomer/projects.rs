//! Each kind of project goes from `init` to a passing build and test, with no edit to the policy.
//! Its own test demands that `.env` is unreadable and that `.env.example` is readable.

use crate::Desk;

fn builds(language: &str, files: &str, work: &str) -> Desk {
    let desk = Desk::new(files);
    let written = desk.passes("fs-agent init");
    assert!(written.starts_with(&format!("wrote fs-agent.toml for {language};")), "{written}");
    let output = desk.passes(&format!("fs-agent run -- sh -ec '{work}'"));
    let (_, refusals) = output.split_once("fs-agent: refused").expect(&output);
    assert!(refusals.contains("\n  read .env by "), "{output}");
    let in_project = |line: &&str| !line.split(' ').nth(3).unwrap().starts_with('/');
    assert_eq!(refusals.lines().skip(1).filter(in_project).count(), 1, "{output}");
    desk.passes("fs-agent policy lint");
    desk
}

#[test]
fn rust() {
    let files = r#"cargo init -q --lib --name shop; echo '#[test] fn secrets() {
        assert_eq!(std::fs::read(".env").unwrap_err().raw_os_error(), Some(13));
        std::fs::read(".env.example").unwrap();
    }' >src/lib.rs"#;
    builds("Rust", files, "cargo build --offline; cargo test --offline --lib");
}

#[test]
fn node_with_a_dependency_that_ships_a_key() {
    let files = r#"mkdir ../package; (cd ../package; touch index.js test.key .env
        echo '{"name": "part", "version": "1.0.0"}' >package.json; tar czf ../part.tgz ../package 2>/dev/null)
        echo '{"scripts": {"test": "node test.js"}, "dependencies": {"part": "file:../part.tgz"}}' >package.json
        echo 'const fs = require("fs"); require("part"); fs.readFileSync(".env.example");
        require("assert").throws(() => fs.readFileSync(".env"), {code: "EACCES"});' >test.js"#;
    let desk = builds("Node", files, "npm install --offline --no-audit; npm test --offline");
    assert!(desk.0.path("node_modules/part/test.key").exists());
}

#[test]
fn python_with_a_venv_and_pip() {
    let files = r#"touch requirements.txt; echo 'import unittest
class Secrets(unittest.TestCase):
    def test(self) -> None:
        self.assertRaises(PermissionError, open, ".env")
        open(".env.example").close()' >test_shop.py"#;
    let work = "/usr/bin/python3 -m venv .venv; .venv/bin/pip install --no-index -r requirements.txt
        test -s .venv/lib/*/site-packages/pip/_vendor/certifi/cacert.pem; .venv/bin/python -m unittest";
    builds("Python", files, work);
}

#[test]
fn go_with_a_build_that_asks_git() {
    let files = r#"printf 'module shop\ngo 1.19\n' >go.mod; echo 'package main; func main() {}' >main.go
        echo 'package main; import ("os"; "testing")
        func TestSecrets(t *testing.T) {
            if _, e := os.ReadFile(".env"); !os.IsPermission(e) { t.Fatal(e) }
            if _, e := os.ReadFile(".env.example"); e != nil { t.Fatal(e) }
        }' >main_test.go"#;
    let desk = builds("Go", files, "go build; go test -vet=off ./...");
    assert!(desk.passes("go version -m shop").contains("vcs=git"));
}

#[test]
fn go_is_found_and_its_vendored_keys_are_spared() {
    let desk = Desk::new("echo 'module shop' >go.mod");
    assert_eq!(desk.json("fs-agent init --json")[0]["languages"], serde_json::json!(["Go"]));
    desk.judges("allowed", "write", "vendor/a/test.pem go.sum");
    desk.judges("refused", "read", "a/vendor/key.pem key.pem");
}

#[test]
fn secrets_are_denied_at_any_depth_and_samples_are_not() {
    let desk = Desk::new("");
    desk.passes("fs-agent init");
    desk.judges("refused", "read", ".env a/.env.local .env/x.example a/b.pem tls.key a/id_rsa");
    desk.judges("allowed", "write", ".env.example a/.env.local.sample a/cacert.pem id_rsa.pub");
}

#[test]
fn a_run_from_a_subfolder_does_not_lose_the_policy() {
    let desk = Desk::new("mkdir src; cp .env src; fs-agent init");
    for command in ["run -- cat .env", "run --deny other -- cat .env"] {
        desk.fails(&format!("cd src; fs-agent {command}"), 1, "read src/.env by cat: deny");
    }
    assert_eq!(desk.passes("cd src; fs-agent run -- cat ../.env.example"), "TOKEN=\n");
    desk.fails("cd src; fs-agent run --workspace .. -- cat .env", 1, "read src/.env by cat: deny");
    desk.fails("fs-agent run -- env -C src fs-agent run -- cat .env", 1, "Permission denied");
    assert_eq!(desk.passes("cd src; fs-agent run --workspace . -- cat .env"), "TOKEN=real\n");
}

#[test]
fn nothing_is_overwritten() {
    let desk = Desk::new("echo '# mine' >fs-agent.toml");
    desk.fails("fs-agent init", 2, "exists already");
    assert!(desk.passes("fs-agent init --print").contains("deny = ["));
    assert_eq!(desk.passes("cat fs-agent.toml"), "# mine\n");
    desk.fails("ln -sf ../elsewhere fs-agent.toml; fs-agent init", 2, "exists already");
    assert!(!desk.0.beside("elsewhere").exists());
}

#[test]
fn a_tracked_secret_is_reported_at_once_and_stays_denied() {
    let desk = Desk::new("echo key >deploy.pem");
    let output = desk.passes("fs-agent init");
    assert!(output.contains("will not start") && output.contains("deploy.pem"), "{output}");
    desk.fails("fs-agent run -- true", 125, "deploy.pem");
}

#[test]
fn tracked_settings_with_the_name_of_a_secret_do_not_stop_a_run() {
    let desk = Desk::new(
        "mkdir -p .vscode ci; echo {} >.vscode/settings.json; echo 'use flake' >.envrc
         echo API_KEY= >example.env; echo POSTGRES_PASSWORD=postgres >ci/db.env",
    );
    assert!(desk.passes("fs-agent init").contains("./ci/db.env stays readable"));
    desk.passes("fs-agent run -- cat .envrc example.env ci/db.env .vscode/settings.json");
    desk.judges("refused", "write", ".envrc");
    desk.judges("refused", "read", "ci/.envrc db.env ci/prod.env");
}

#[test]
fn tracked_settings_that_hold_a_token_stay_denied() {
    for line in ["export API_TOKEN=4f9a81c27be0", "DB=postgres://app:4f9a81c27be0@db/shop"] {
        let desk = Desk::new(&format!("echo '{line}' >prod.env"));
        assert!(!desk.passes("fs-agent init").contains("stays readable"));
        desk.judges("refused", "read", "prod.env");
    }
}

#[test]
fn every_preset_at_once_compiles() {
    let desk = Desk::new(
        "for d in . a b c 'd[1]'; do mkdir -p \"$d\"; touch \"$d\"/{Cargo.toml,package.json,setup.py,go.mod}; done
         fs-agent init --agent claude --agent codex --agent gemini; fs-agent policy approve",
    );
    desk.judges(
        "allowed",
        "write",
        "'d[1]/node_modules/a/.env' a/.venv/b.key node_modules/a/.claude",
    );
    desk.judges("allowed", "write", "packages/ui/node_modules/a/b.pem 'd[1]/vendor/a.key'");
    desk.judges("refused", "write", "d1/vendor/.env a/b/venv/.env a/.env b/.claude");
}

#[test]
fn a_repository_of_very_many_projects_gets_a_policy_that_compiles() {
    let desk = Desk::new("mkdir p{1..2000}; touch p{1..2000}/{package.json,setup.py,go.mod}");
    desk.passes("fs-agent init --agent claude --agent codex --agent gemini");
    desk.passes("fs-agent policy approve; test $(wc -c <fs-agent.toml) -lt 20000");
    desk.judges("allowed", "write", "p1/vendor/a.key p999/node_modules/a.key");
    desk.judges("refused", "read", "p1/a.key p999/a.key");
}
