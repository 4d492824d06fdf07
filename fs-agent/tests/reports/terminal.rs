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
    let project = Project::new("mkdir -p a/b");
    for command in ["lint", "show --only tree"] {
        let slow = format!("fs-agent policy {command} --policy <(sleep 2; echo 'deny = [\"x\"]')");
        let both = on_terminal(&project, &format!("{slow} 2>log >&2 & {slow}; wait"));
        assert!(both.starts_with("\rlisted 0 names") && both.contains("\r\x1b[K"), "{both:?}");
        let log = std::fs::read_to_string(project.path("w/log")).unwrap();
        assert!(!log.is_empty() && !log.contains("listed"), "{log:?}");
    }
}
