//! Nothing that can change `fs-agent.toml` can widen the next run.

use std::collections::BTreeSet;
use std::fmt::Write;

use fs_agent::policy::Policy;
use sha2::{Digest, Sha256};

use crate::Project;

const STAYS: &str = "stays in force";

/// A project in which one run has started under a policy that denies `.env`.
fn known() -> Project {
    let project = Project::new("mkdir web; echo secret | tee .env web/.env >notes; echo a >a");
    project.write("fs-agent.toml", "deny = ['.env']");
    assert_eq!(project.sh("run true").error, "");
    project
}

#[test]
fn a_wider_file_waits_for_approval() {
    let project = known();
    project.passes("run sh -c 'echo deny = [] >fs-agent.toml'");
    let said = project.is_refused("run cat .env");
    assert!(
        said.starts_with(
            "fs-agent: fs-agent.toml allows more than the approved policy (read .env)"
        )
    );
    assert!(said.lines().next().unwrap().ends_with("run `fs-agent policy approve`"), "{said}");
    assert_eq!(project.passes("agent policy show --json"), "{\"deny\":[\"**/.env\"]}\n");

    assert_eq!(project.sh(r#"run "$0" policy approve"#).status, 2);
    project.is_refused("run cat .env");
    assert!(project.passes("cd web; agent policy approve").contains("\n  read .env\n"));
    assert_eq!(project.passes("run cat .env 2>&1"), "secret\n");
}

#[test]
fn a_narrower_file_takes_effect_at_once_and_stays() {
    let project = known();
    project.write("fs-agent.toml", "deny = ['.env', 'a']");
    // Trying a rule out does not commit the user to it.
    assert_eq!(project.ask("check read a").status, 1);
    project.write("fs-agent.toml", "# a comment\ndeny = ['.env', 'notes']");
    assert!(!project.is_refused("run cat notes").contains(STAYS));
    project.passes("run sh -c \"echo \\\"deny = ['.env']\\\" >fs-agent.toml\"");
    assert!(project.is_refused("run cat notes").contains(STAYS));
    assert_eq!(project.passes("run cat a"), "a\n");
}

#[test]
fn new_deny_rules_hold_while_the_rest_of_an_edit_waits() {
    let project = known();
    project.passes("echo diary >~/diary");
    project.write("fs-agent.toml", "deny = ['.env', 'notes']\nhost.read = ['~/diary']");
    assert!(project.is_refused("run cat notes").contains("with the new deny"));
    project.is_refused("run cat ~/diary");
}

#[test]
fn a_missing_emptied_or_conflicted_file_leaves_the_policy_in_force() {
    let conflict = "<<<<<<< HEAD\ndeny = ['.env']\n=======\ndeny = []\n>>>>>>> other\n";
    for (text, cause) in [
        (None, "missing"),
        (Some(""), "no rules"),
        (Some("# Wh"), "no rules"),
        (Some(conflict), "conflict"),
    ] {
        let project = known();
        project.passes("rm fs-agent.toml");
        text.inspect(|text| project.write("fs-agent.toml", text));
        let said = project.is_refused("cd web; run cat .env");
        assert!(said.contains(cause) && said.contains(STAYS), "{said}");
        assert_eq!(project.passes("run cat a"), "a\n");
    }
}

#[test]
fn a_mistyped_rule_or_a_damaged_record_stops_the_launch() {
    let project = known();
    project.write("fs-agent.toml", "deny = ['.env', notes]");
    let stopped = project.sh("run cat notes");
    assert!(stopped.status == 125 && stopped.error.contains("fs-agent.toml:1"), "{stopped:?}");

    project.write("fs-agent.toml", "deny = ['notes']");
    for size in ["-9", "0"] {
        project.passes(&format!("truncate -s {size} ~/.local/state/fs-agent/approved/v2/*"));
        let stopped = project.sh("run cat .env");
        assert!(stopped.status == 125 && stopped.error.contains("policy approve"), "{stopped:?}");
    }
    assert_eq!(project.passes("agent policy approve >/dev/null; run cat .env"), "secret\n");
}

#[test]
fn a_forgotten_project_has_no_policy() {
    let project = known();
    assert_eq!(project.sh(r#"run "$0" policy forget"#).status, 2);
    assert!(project.passes("rm fs-agent.toml; agent policy forget").starts_with("forgot"));
    assert_eq!(project.passes("run cat .env 2>&1"), "secret\n");
    assert!(project.passes("agent policy forget --workspace gone").starts_with("there is no"));
}

#[test]
fn a_file_that_a_run_puts_in_a_subfolder_only_narrows() {
    let project = known();
    project.passes("echo diary >~/diary; echo b | tee web/b >web/c");
    project.write("planted", "deny = ['./b']\nhost.read = ['~/diary']");
    project.passes("run cp planted web/fs-agent.toml");
    for file in [".env", "../.env", "b", "~/diary"] {
        let said = project.is_refused(&format!("cd web; run cat {file}"));
        assert!(said.contains("web/fs-agent.toml is not approved"), "{said}");
    }
    assert_eq!(project.passes("cd web; run cat c"), "b\n");

    project.write("web/fs-agent.toml", "deny = []");
    project.passes("run --workspace web true");
    project.is_refused("cd web; run cat .env");
    project.passes("cd web; agent policy approve");
    assert_eq!(project.passes("cd web; run cat .env 2>&1"), "secret\n");
}

#[test]
fn a_new_file_above_a_repository_does_not_become_its_workspace() {
    let project = Project::new(
        "mkdir -p one/.git ~/two; echo deny = [] | tee ~/fs-agent.toml >fs-agent.toml",
    );
    for folder in ["one", "~/two"] {
        let stopped = project.sh(&format!("cd {folder}; run true"));
        assert!(stopped.status == 125 && stopped.error.contains("is new"), "{stopped:?}");
    }
}

#[test]
fn in_a_worktree_the_projects_policy_holds() {
    let project = known();
    project.passes(
        "mkdir -p .worktrees/t; cp .env a .worktrees/t; echo deny = [] >.worktrees/t/fs-agent.toml",
    );
    project.is_refused("cd .worktrees/t; run cat .env");
    project.is_refused("run --workspace .worktrees/t cat .worktrees/t/.env");
    assert_eq!(project.passes("cd .worktrees/t; run cat a 2>&1"), "a\n");
}

#[test]
fn a_nested_run_is_silent_and_records_nothing() {
    let project = known();
    assert_eq!(project.passes(r#"run "$0" run cat a 2>&1"#), "a\n");
    project.is_refused(r#"run sh -c 'echo deny = [] >fs-agent.toml; "$0" run cat .env' "$0""#);
    project.is_refused("run cat .env");
}

#[test]
fn a_grant_beneath_an_approved_one_waits_if_it_would_open_more() {
    let project =
        Project::new("mkdir -p ~/data/sub ~/private ~/.ssh; ln -s ../private ~/data/link");
    let waits = |approved: &str, new: &str| {
        project.write("fs-agent.toml", &format!("host.read = ['{approved}']"));
        project.passes("agent policy approve");
        project.write("fs-agent.toml", &format!("host.read = ['{new}']"));
        project.sh("run true").error.contains(STAYS)
    };
    assert!(!waits("~/data", "~/data/sub"));
    assert!(waits("~/data", "~/data/link"));
    assert!(waits("~/data", "~/data/sub/.env"));
    assert!(waits("~", "~/.ssh"));
}

#[test]
fn a_profile_is_approved_and_compared_like_the_rest() {
    let project = known();
    project.passes("echo diary >~/diary; cp fs-agent.toml old.toml");
    project.write("fs-agent.toml", "deny = ['.env']\nprofile.cat.host.read = ['~/diary']");
    let diff = project.ask("policy diff old.toml fs-agent.toml");
    assert!(
        diff.status == 1 && diff.out.ends_with("  read ~/diary, in the profile cat\n"),
        "{diff:?}"
    );
    project.is_refused("run cat ~/diary");
    assert!(project.passes("agent policy approve").contains("The profile cat allows"));
    assert_eq!(project.passes("run cat ~/diary"), "diary\n");
    project.is_refused("run head ~/diary");
}

#[test]
fn a_first_policy_with_grants_holds_even_if_it_goes_before_it_is_approved() {
    let project = Project::new("echo secret >.env");
    project.write("fs-agent.toml", "deny = ['.env']\nhost.read = ['~']");
    for _ in 0..2 {
        assert_eq!(project.sh("run true").status, 125);
    }
    project.is_refused("rm fs-agent.toml; run cat .env");
}

#[test]
fn without_a_state_folder_the_file_is_read_only() {
    let project = Project::new("echo \"deny = ['.env']\" >fs-agent.toml; touch ~/.local");
    assert!(project.is_refused("run rm fs-agent.toml").contains("cannot keep a copy"));
    assert!(project.path("w/fs-agent.toml").exists());
}

#[test]
fn a_file_size_limit_does_not_end_the_launch() {
    let project = Project::new("");
    let done = project.sh("agent init --print >fs-agent.toml; ulimit -f 1; run true");
    assert!(done.status == 0 && done.error.contains("cannot keep a copy"), "{done:?}");
}

#[test]
fn an_approval_of_the_first_release_still_counts() {
    let project = Project::new("echo diary >~/diary; mkdir -p ~/.local/state/fs-agent/approved/v1");
    let text = "deny = ['.env']\n[host]\nread = ['~/diary']";
    let canonical = r#"{"deny":["**/.env"],"host":{"read":["~/diary/**"]}}"#;
    assert_eq!(Policy::from_toml(text, "p").unwrap().canonical(), canonical);
    project.write("fs-agent.toml", text);
    let key = format!("{}\0{canonical}", project.path("w").canonicalize().unwrap().display());
    let mut record = "touch ~/.local/state/fs-agent/approved/v1/".to_owned();
    Sha256::digest(key).iter().for_each(|byte| write!(record, "{byte:02x}").unwrap());
    project.passes(&record);
    assert_eq!(project.passes("run cat ~/diary 2>&1"), "diary\n");
    assert_eq!(project.passes("mv fs-agent.toml aside; run cat ~/diary"), "diary\n");
    assert_eq!(project.sh("mv aside fs-agent.toml; agent policy forget; run true").status, 125);
}

#[test]
fn a_projects_own_file_waits_for_approval_when_it_is_named_too() {
    let project = known();
    project.passes("echo diary >~/diary; ln -s fs-agent.toml link.toml");
    project.write("planted", "deny = []\nhost.read = ['~/diary']");
    project.passes("run cp planted fs-agent.toml");
    for start in [
        "run --policy fs-agent.toml",
        "run --policy link.toml",
        "cd web; run --policy ../fs-agent.toml",
    ] {
        for file in [".env", "~/diary"] {
            assert!(project.is_refused(&format!("{start} cat {file}")).contains(STAYS));
        }
    }
    assert_eq!(project.ask("check --policy fs-agent.toml read .env").status, 1);
    project.passes("agent policy approve");
    assert_eq!(project.passes("run --policy fs-agent.toml cat .env 2>&1"), "secret\n");
}

#[test]
fn a_respelt_placeholder_waits_for_approval() {
    let project = Project::new("mkdir ~/s");
    let text = "[profile.cat.host]\nread = ['~/s']\ndeny = ['~/s/{codex-others}']";
    project.write("fs-agent.toml", text);
    project.passes("agent policy approve");
    project.write("fs-agent.toml", &format!("deny = ['a']\n{text}"));
    assert_eq!(project.sh("run true").error, "");
    project.passes("sed -i 's/{codex-others}/[{]codex-others[}]/' fs-agent.toml");
    assert!(project.sh("run true").error.contains(STAYS));
}

#[test]
fn only_the_user_makes_a_folder_of_repositories_their_workspace() {
    let project =
        Project::new("mkdir -p one/.git two; echo b >two/b; echo deny = [] >fs-agent.toml");
    let stopped = project.sh("run true; cd one; run cat ../two/b");
    assert!(stopped.status == 125 && stopped.error.contains("not been approved"), "{stopped:?}");
    project.passes("agent policy approve; echo \"deny = ['x']\" >fs-agent.toml; run true");
    assert_eq!(project.passes("cd one; run cat ../two/b"), "b\n");
}

#[test]
fn a_submodule_is_part_of_its_project() {
    let project = known();
    project.passes("git init -q; git init -q --separate-git-dir .git/web web");
    assert_eq!(project.passes("cd web; run cat ../a"), "a\n");
}

#[test]
fn a_file_planted_beside_nested_worktrees_only_narrows() {
    let project = known();
    project.passes("mkdir -p web/.worktrees/x; cp .env a web/.worktrees/x");
    project.passes("run sh -c 'echo deny = [] >web/fs-agent.toml'");
    project.is_refused("cd web/.worktrees/x; run cat .env");
    assert_eq!(project.passes("cd web/.worktrees/x; run cat a"), "a\n");
}

#[test]
fn the_users_own_text_outlasts_what_runs_do_to_the_file() {
    let project = Project::new("");
    for approve in
        ["agent init", "echo \"deny = ['a'] # mine\" >fs-agent.toml; agent policy approve"]
    {
        let text = project.passes(&format!("{approve} >/dev/null; cat fs-agent.toml"));
        project.passes("echo \"deny = ['**']\" >fs-agent.toml; run true; rm fs-agent.toml");
        let said = project.sh("run true").error;
        let saved = said.split_once("saved as ").unwrap().1.split_once(')').unwrap().0;
        assert_eq!(std::fs::read_to_string(saved).unwrap(), text);
    }
}

#[test]
fn an_approval_is_stored_or_changes_nothing_whichever_write_fails() {
    let mut statuses = BTreeSet::new();
    for call in ["write", "fsync", "/^rename", "/^mkdir"] {
        for fault in ["error=ENOSPC", "error=EIO", "signal=KILL"] {
            for nth in 1.. {
                let project = known();
                project.write("fs-agent.toml", "deny = ['notes']");
                let strace = format!("strace -o ../trace -einject={call}:{fault}:when={nth}");
                let outcome = project.sh(&format!(r#"{strace} "$0" policy approve || exit"#));
                let trace = std::fs::read_to_string(project.path("trace")).unwrap();
                let Some(hit) = trace.lines().find(|it| {
                    it.contains("INJECTED") || it.ends_with("= ?") && !it.starts_with("exit")
                }) else {
                    break;
                };
                let is_stored = project.sh("run cat .env").status == 0;
                project.is_refused("run cat notes");
                // A kill, or a failure to print, leaves the user with no answer either way.
                if fault != "signal=KILL" && !hit.starts_with("write(1,") {
                    let is_unsynced =
                        outcome.error.contains("was replaced") && !outcome.error.contains(".toml");
                    assert_eq!(is_stored, outcome.status == 0 || is_unsynced, "{hit}: {outcome:?}");
                    assert!(is_stored || outcome.error.contains("os error"), "{hit}: {outcome:?}");
                }
                statuses.insert(outcome.status);
                project.passes("agent policy approve; run cat .env");
            }
        }
    }
    assert!(statuses.contains(&2) && statuses.contains(&137), "{statuses:?}");
}
