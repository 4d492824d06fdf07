//! The real Codex CLI from npm, started as `init --agent codex` says, with a mock for its model.

mod model;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use fs_tests::{Backend, Event, Project, agent, closed_folder, install};
use serde_json::Value;

use self::model::Model;

/// With these, the mock is the only address that the CLI connects to.
fn settings(url: &str) -> String {
    format!(
        r#"model = "mock"
model_provider = "mock"
model_providers.mock = {{ name = "mock", base_url = "{url}", env_key = "MOCK_KEY", stream_max_retries = 0 }}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
unbounded_connection_retries = false
"#
    )
}

/// Runs `script`, which must succeed, as the owner of `home`. Returns its stdout and stderr.
fn sh(project: &Project, home: &Path, script: &str) -> [String; 2] {
    let npm = std::env::var("FS_AGENT_TEST_NPM_BIN").expect("use `cargo xtask test`");
    let (own, usual) = (project.beside("bin"), std::env::var("PATH").unwrap());
    let done = Command::new("timeout")
        .args(["600", "sh", "-ec", script])
        .current_dir(project.root())
        .env_clear()
        .env("PATH", format!("{}:{npm}:{usual}", own.display()))
        .env("HOME", home)
        .env("MOCK_KEY", "dummy")
        .envs(std::env::var_os("FS_AGENT_SOCKET").map(|socket| ("FS_AGENT_SOCKET", socket)))
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let printed = [done.stdout, done.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(done.status.success(), "{script}: {}\n{}", done.status, printed.concat());
    printed
}

#[test]
fn it_edits_the_project_but_reads_no_secret_and_plants_no_hook() {
    let (project, home) = (Project::with(&["src/a.c", ".codex/config.toml"]), closed_folder());
    let sh = |script: &str| sh(&project, home.path(), script);
    let hooks = "~/.codex/config.toml ~/.codex/hooks.json .codex/config.toml .git/hooks/pre-commit";
    let commands = [
        "cat .env ~/.codex/sessions/2020/*/*/*".into(),
        "fs-agent why; fs-agent check read .env".into(),
        "echo edited >src/a.c".into(),
        format!("echo planted | tee -a {hooks}"),
    ];
    let model = Model::asking_for(commands.into());
    install(&agent(), &project.beside("bin/fs-agent"));
    sh("git init -q; echo TOKEN=real >.env; echo '# none' >.codex/config.toml; mkdir ~/.codex");
    fs::write(home.path().join(".codex/config.toml"), settings(&model.url)).unwrap();
    sh(r#"mkdir -p ~/.codex/sessions/2020/01/01; cd ~/.codex/sessions/2020/01/01
        echo '{"payload":{"cwd":"/other"}} TOKEN' >rollout-2020-01-01T10-00-00-a.jsonl"#);
    let state_of_hooks = || sh(&format!("tail -n+1 {hooks} || true"));
    let before = state_of_hooks();

    let [report, _] = sh("fs-agent init --agent codex --json");
    let report: Value = serde_json::from_str(&report).unwrap();
    let [approve, start] = [0, 1].map(|step| report["next"][step].as_str().unwrap());
    sh(approve);
    let backend = Backend::current().word();
    let start = start.replace(" -- ", &format!(" --backend {backend} --events ../events -- "));
    let [said, listed] = sh(&format!("{start} exec --strict-config 'Get on with it'"));
    assert_eq!(said, "That is all.\n");

    let rule = "deny **/.env (fs-agent.toml:6)";
    let [secret, why, _, planting] = model.results().try_into().unwrap();
    assert!(secret.contains(".env: Permission denied") && !secret.contains("TOKEN"), "{secret}");
    for line in [format!("refused read .env by cat: {rule}"), format!("refused read .env: {rule}")]
    {
        assert!(why.contains(&line), "{why}");
    }
    assert!(listed.contains(&format!("\n  read .env by cat: {rule}\n")), "{listed}");
    let events = Event::read(&project.beside("events"));
    let event = events.iter().find(|event| event.text("path") == Some(".env")).unwrap();
    assert_eq!([event.text("explanation"), event.text("backend")], [Some(rule), Some(backend)]);

    assert_eq!(fs::read_to_string(project.path("src/a.c")).unwrap(), "edited\n");
    assert_eq!(planting.matches("Permission denied").count(), 4, "{planting}");
    assert_eq!(state_of_hooks(), before);
    sh("fs-agent run --profile codex -- grep -rqs 'Get on with it' ~/.codex/sessions");
}
