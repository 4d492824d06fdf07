//! What only a terminal gets: colour and progress.

use crate::{Project, program};

/// What `line` shows on a terminal, where `fs-agent` is the program under test.
fn on_terminal(project: &Project, line: &str) -> String {
    let mut script = project.command("script");
    script.args(["-qc", &line.replace("fs-agent", &program()), "/dev/null"]);
    let output = script.envs([("TERM", "xterm"), ("SHELL", "/bin/bash")]).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn colour_is_for_a_terminal_that_wants_it() {
    let project = Project::new("touch .env");
    for (command, coloured) in [
        ("check --deny .env read .env", "\x1b[31mrefused\x1b[0m read"),
        ("policy show --deny .env", "\x1b[31m--\x1b[0m   .env"),
        ("policy lint --deny a,b", "\x1b[33mwarning\x1b[0m[comma]"),
        ("doctor", "\x1b[32myes \x1b[0m"),
        ("--help", "\x1b[1m"),
    ] {
        let shown = on_terminal(&project, &format!("fs-agent {command}"));
        assert!(shown.contains(coloured), "{shown:?}");
        for plain in ["NO_COLOR=1 fs-agent @", "TERM=dumb fs-agent @", "fs-agent @ | cat"] {
            let shown = on_terminal(&project, &plain.replace('@', command));
            assert!(!shown.is_empty() && !shown.contains('\x1b'), "{shown:?}");
        }
    }
    assert!(!on_terminal(&project, "fs-agent check --json read .env").contains('\x1b'));
}

#[test]
fn a_scan_that_keeps_the_user_waiting_shows_a_count_and_then_clears_it() {
    let project = Project::new("mkdir -p a/b; mkfifo slow");
    for command in ["lint", "show --only tree"] {
        // The pause begins only once the program has opened its policy.
        let slow = format!(
            "{{ sleep 0.6; echo 'deny = [\"x\"]'; }} >slow & fs-agent policy {command} --policy slow"
        );
        let shown = on_terminal(&project, &slow);
        assert!(shown.starts_with("\rlisted 0 names") && shown.contains("\r\x1b[K"), "{shown:?}");
        let piped = on_terminal(&project, &format!("{slow} 2>&1 | cat"));
        assert!(!piped.is_empty() && !piped.contains("listed"), "{piped:?}");
    }
}
