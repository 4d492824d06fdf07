//! `why`, `doctor`, `run --unprotect`, completions and man pages.

use crate::Desk;

const POLICY: &str =
    "echo 'deny = [\".env\"]\nprotect = [\"kept\"]' >fs-agent.toml; echo old >kept";

#[test]
fn why_explains_the_refusals_of_its_run() {
    let desk = Desk::new(POLICY);
    desk.fails("fs-agent why", 2, "not inside a run");
    assert_eq!(desk.passes("fs-agent run -- fs-agent why"), "this run has been refused nothing\n");
    let answers =
        desk.json("fs-agent run -- sh -c 'cat .env; rm kept; fs-agent why --json' 2>/dev/null");
    assert_eq!(answers.len(), 2);
    for (answer, (rule, advice)) in
        answers.iter().zip([("**/.env", "closed"), ("**/kept", "read-only")])
    {
        assert_eq!(answer["event"]["data"]["rule"], rule);
        assert!(answer["advice"].as_str().unwrap().contains(advice), "{answer}");
    }
}

#[test]
fn unprotect_lifts_protect_alone_for_one_command_and_is_recorded() {
    let desk = Desk::new(POLICY);
    desk.passes("fs-agent run --unprotect 'a fix' --events ../events -- sh -c 'echo new >kept'");
    let recorded = desk.json("cat ~/.local/state/fs-agent/unprotected.jsonl");
    assert_eq!(recorded, desk.json("grep filesystem.unprotected ../events"));
    assert_eq!(recorded[0]["data"]["reason"], "a fix");

    desk.fails("fs-agent run -- rm kept", 1, "Permission denied");
    for command in [
        "cat .env",
        "rm -r ~/.local/state/fs-agent/approved",
        "rm ~/.local/state/fs-agent/unprotected.jsonl",
    ] {
        desk.fails(&format!("fs-agent run --unprotect x -- {command}"), 1, "Permission denied");
    }
    let named = "cp fs-agent.toml p.toml; fs-agent run --policy p.toml --unprotect x -- rm p.toml";
    desk.fails(named, 1, "Permission denied");
    desk.fails("fs-agent run -- fs-agent run --unprotect x -- rm kept", 125, "inside a run");
    desk.fails("fs-agent run --unprotect ' ' -- rm kept", 125, "blank");
    desk.fails("XDG_STATE_HOME=$PWD/kept fs-agent run --unprotect x -- rm kept", 125, "cannot");
    assert_eq!(desk.passes("cat kept; ls *.toml"), "new\nfs-agent.toml\np.toml\n");
}

#[test]
fn doctor_tries_landlock_and_misses_the_daemon() {
    let findings = Desk::new("").json("fs-agent doctor --json");
    let find = |check: &str| findings.iter().find(|it| it["check"] == check).unwrap();
    assert_eq!(find("landlock")["works"], true);
    for check in ["bpf", "daemon", "journal"] {
        assert_eq!(find(check)["works"], false);
    }
    assert!(find("daemon")["fix"].as_str().unwrap().contains("fs-agent daemon"));
}

#[test]
fn doctor_finds_the_caches_that_runs_have_filled() {
    let desk = Desk::new("");
    let caches =
        |setting: &str| desk.json(&format!("{setting} fs-agent doctor --json")).pop().unwrap();
    desk.passes("fs-agent run -- sh -c 'head -c 3200000 /dev/urandom >$FS_AGENT_CACHE/package'");
    let (found, place) = (caches(""), desk.0.beside("home/.cache/fs-agent/v1"));
    let detail = found["detail"].as_str().unwrap();
    assert!(detail.starts_with(&format!("{} holds 3 MiB", place.display())), "{detail}");
    assert_eq!(caches("XDG_CACHE_HOME=$PWD/.env")["works"], false);
}

#[test]
fn completions_and_man_pages_cover_the_commands() {
    let desk = Desk::new("");
    let complete =
        "source <(fs-agent completions bash); COMP_WORDS=(fs-agent run --unp); COMP_CWORD=2
        _fs__agent fs-agent --unp run; echo ${COMPREPLY[@]}";
    assert!(desk.passes(complete).ends_with("--unprotect\n"));
    let pages = desk
        .passes("fs-agent man ../man; cd ../man; grep -l '^.TH' fs-agent{,-run,-policy-diff}.1");
    assert_eq!(pages.lines().count(), 3);
}
