//! `init --agent` opens a CLI's installation and history, and keeps its settings read-only.

use crate::Desk;

#[test]
fn state_is_writable_and_settings_are_not() {
    let desk = Desk::new("");
    desk.passes("fs-agent init --agent claude --agent codex --agent gemini");
    desk.fails("fs-agent run -- true", 125, "policy approve");
    desk.passes("fs-agent policy approve");
    let settings = "~/.claude/{settings.json,hooks/a,plugins/a} ~/.claude.json .mcp.json \
        .claude/settings.local.json ~/.codex/{config.toml,hooks.json,rules/a} .codex/config.toml \
        ~/.gemini/{settings.json,trustedFolders.json,extensions/a} a/.gemini/settings.json";
    let all = |paths: &str| format!("--profile claude --profile codex --profile gemini {paths}");
    desk.judges("refused", "write", &all(settings));
    desk.judges("allowed", "read", &all(settings));
    let own =
        "~/.claude/projects/${PWD//[^a-zA-Z0-9]/-}/a ~/.codex/sessions/a ~/.gemini/tmp/project/a";
    desk.judges("allowed", "write", &all(own));
    desk.judges("refused", "read", &all("~/.bashrc"));
}

/// A stand-in for Claude Code that prints the files that it is given, with a login and two projects.
const CLAUDE: &str = r#"printf '#!/bin/sh\ncat "$@"' >../bin/claude; chmod +x ../bin/claude; mkdir web
    own=~/.claude/projects/${PWD//[^a-zA-Z0-9]/-}; mkdir -p $own{,-web,-two}
    echo login >~/.claude/.credentials.json; echo own >$own/chat; echo web >$own-web/chat
    echo other | tee $own-two/chat >~/.claude/history.jsonl; ln -s $own ../own
    fs-agent init --agent claude; fs-agent policy approve"#;

#[test]
fn a_login_is_open_to_its_agent_alone() {
    let desk = Desk::new(CLAUDE);
    let login = "~/.claude/.credentials.json";
    for start in ["-- claude", "-- env A=b claude", "-- ~/../bin/claude", "--profile claude -- cat"]
    {
        assert_eq!(desk.passes(&format!("fs-agent run {start} {login}")), "login\n");
    }
    desk.passes("cp ../bin/claude .; echo 'host.read = [\"~\"]' >wide.toml");
    let others = [
        "-- cat",
        "-- ./claude",
        "-- env PATH=.:/usr/bin claude",
        "--policy wide.toml -- cat",
        "--profile claude -- fs-agent run -- cat",
        "-- fs-agent run -- claude",
    ];
    for start in others {
        desk.fails(&format!("fs-agent run {start} {login}"), 1, "Permission denied");
    }
    desk.fails("fs-agent run --profile cluade -- true", 125, "the policy in force has claude");
}

#[test]
fn an_agent_reads_only_this_projects_transcripts() {
    let desk = Desk::new(CLAUDE);
    assert_eq!(desk.passes("fs-agent run -- claude ../own/chat"), "own\n");
    assert_eq!(
        desk.passes("cd web; fs-agent run -- claude ~/.claude/projects/*-web/chat"),
        "web\n"
    );
    for file in ["projects/*-two/chat", "history.jsonl"] {
        desk.fails(&format!("fs-agent run -- claude ~/.claude/{file}"), 1, "Permission denied");
    }
}

#[test]
fn gemini_does_not_get_another_project_of_the_same_name() {
    let desk = Desk::new(
        "mkdir -p ~/.gemini/tmp/project; echo /src/project >~/.gemini/tmp/project/.project_root
         fs-agent init --agent gemini; fs-agent policy approve",
    );
    desk.judges("refused", "read", "--profile gemini ~/.gemini/tmp/project/chats/a");
    desk.judges("allowed", "read", "--profile gemini ~/.gemini/tmp/project/.project_root");
    desk.judges("allowed", "write", "--profile gemini ~/.gemini/tmp/project-1/chats/a");
}

#[test]
fn an_installation_in_the_home_folder_is_granted() {
    let desk = Desk::new(
        "mkdir -p ~/tools/node_modules/codex; cd ~/tools/node_modules/codex; echo ran >data
         printf '#!/bin/sh\\ncat ~/tools/node_modules/codex/data' >cli; chmod +x cli
         ln -s $PWD/cli ~/../bin/codex; cd -",
    );
    desk.passes("fs-agent init --agent codex; fs-agent policy approve");
    assert_eq!(desk.passes("fs-agent run -- codex"), "ran\n");
    desk.judges("refused", "read", "--profile codex ~/tools/other");
}

#[test]
fn codex_reads_only_this_projects_sessions() {
    let desk = Desk::new(
        r#"session() { f=~/.codex/sessions/2020/01/$1/rollout-2020-01-$1T$2.jsonl; mkdir -p ${f%/*}
             echo "{\"payload\":{\"cwd\":\"$3\"}}" >$f; touch -d "$4" $f; }
           session 01 own $PWD/web 2020-01-01; session 01 other $PWD-two 2020-01-01
           session 02 other /src/a 2020-01-02; session 03 other /src/a now
           fs-agent init --agent codex; fs-agent policy approve"#,
    );
    let sessions = "--profile codex ~/.codex/sessions/2020/01";
    desk.judges("refused", "read", &format!("{sessions}/*/*other*"));
    desk.judges(
        "allowed",
        "write",
        &format!("{sessions}/{{01/*own*,03/rollout-2020-01-03Tnew.jsonl}}"),
    );
}
