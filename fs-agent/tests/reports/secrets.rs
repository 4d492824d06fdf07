//! The usual names of secret files: in a new policy, under host grants, and in `policy lint`.

use fs_agent::policy::Policy;

use crate::Project;

const SECRETS: &str = ".env .env.local prod.env .envrc .dev.vars .pgpass a.tfstate a.tfstate.backup \
    a.tfvars id_dsa .env~ '#.env#' .env.swp ..env.un~ .tls.key.swp tls.key.bak .id_rsa.swo \
    id_rsa.orig '#a.pem#' '#.env.local#' .netrc.~1~ .pgpass.save";
const OTHERS: &str = "a.c a.c~ .a.c.swp '#a.c#' .env.example example.env id_rsa.pub env.ts a.env.ts \
    cacert.pem";

/// The verdict of `check` on reading each of `names` in `folder`, without repeats.
fn verdicts(project: &Project, folder: &str, names: &str) -> String {
    project.passes(&format!(
        r#"set --; for name in {names}; do set -- "$@" {folder}/"$name"; done
           agent check read "$@" | grep -o '^[a-z]*' | sort -u"#
    ))
}

#[test]
fn a_new_policy_denies_them_and_editors_copies() {
    let project = Project::new("");
    project.passes("agent init");
    assert_eq!(verdicts(&project, "a/b", SECRETS), "refused\n");
    assert_eq!(verdicts(&project, "a/b", OTHERS), "allowed\n");
    project.passes(r#"sed -i 's/^deny = \[/&"payroll.csv",/' fs-agent.toml; echo x >payroll.csv~"#);
    project.is_refused("run cat payroll.csv~");
}

/// Every launch reads or compiles it, so its size is part of the start-up time.
#[test]
fn a_new_policy_stays_small() {
    let text = Project::new("touch package.json setup.py").passes("agent init --print");
    let states = Policy::from_toml(&text, "p").unwrap().compile().unwrap().states();
    assert!(states < 5000, "{states}");
}

#[test]
fn its_automaton_is_kept_and_is_never_stale_or_damaged() {
    let project = Project::new("echo secret | tee .env a >notes");
    let kept = || project.passes("stat -c %i%s ~/.local/state/fs-agent/compiled/v1/*");
    project.passes("agent init; run true");
    let first = kept();
    project.is_refused("run cat .env");
    assert_eq!(kept(), first);
    assert_eq!(project.passes(r#"run "$0" run cat a 2>&1"#), "secret\n");
    project.is_refused("run --deny notes cat notes");
    project.is_refused("run sh -c 'rm -r ~/.local/state/fs-agent/compiled'");
    for damage in ["truncate -s -4", "shred -n 0 -z -s 64K", "truncate -s 0"] {
        project.passes(&format!("{damage} ~/.local/state/fs-agent/compiled/v1/*"));
        project.is_refused("run cat .env");
        assert_eq!(project.passes("run cat a"), "secret\n");
    }
}

#[test]
fn they_stay_closed_under_a_host_grant_that_does_not_name_them() {
    let project =
        Project::new("mkdir -p ~/src/other; echo secret | tee ~/src/other/a >~/src/other/.env");
    for grant in ["read = ['~/src']", "write = ['~']", "read = ['/']", "read = ['~/src/*/*']"] {
        project.write("fs-agent.toml", &format!("host.{grant}"));
        project.passes("agent policy approve");
        assert_eq!(verdicts(&project, "~/src/other", SECRETS), "refused\n", "{grant}");
        assert_eq!(verdicts(&project, "~/src/other", OTHERS), "allowed\n", "{grant}");
        assert_eq!(verdicts(&project, "/etc/ssl", "a.pem"), "allowed\n", "{grant}");
    }
    project.is_refused("run cat ~/src/other/.env");
    assert_eq!(project.passes("run cat ~/src/other/a"), "secret\n");

    project.write(
        "fs-agent.toml",
        "host.read = ['~/src', '~/src/other/.env', '~/src/*.pem', '~/.ssh']",
    );
    project.passes("agent policy approve");
    let named = "src/other/.env src/a.pem .ssh/id_rsa src/node_modules/a/test.key";
    assert_eq!(verdicts(&project, "~", named), "allowed\n");
    assert_eq!(verdicts(&project, "~/src", ".env other/a.pem"), "refused\n");
}

#[test]
fn landlock_only_says_that_it_leaves_them_open() {
    let project = Project::new("mkdir ~/out; echo \"host.write = ['~/out']\" >../p.toml");
    let done = project.sh("agent run --backend landlock-only --policy ../p.toml touch ~/out/a");
    assert!(done.status == 0 && done.error.contains("does not close secret files"), "{done:?}");
}

#[test]
fn lint_says_what_a_new_policy_would_add() {
    let project = Project::new("");
    project.write(
        "fs-agent.toml",
        "deny = ['.env', '*.tf*']\nprotect = ['.git']\nhost.read = ['~/.claude']",
    );
    let said = project.ask("policy lint").out;
    for part in
        [" *.env ", " .pgpass ", " prek.toml ", "deny_editor_copies = true", "warning[agent-login]"]
    {
        assert!(said.contains(part), "{part}: {said}");
    }
    assert!(!said.contains("*.tfstate") && !said.contains(".git/hooks"), "{said}");
    let said = project.passes("rm fs-agent.toml; agent init --agent claude; agent policy lint");
    assert!(!said.contains("[missing]") && !said.contains("[agent-login]"), "{said}");
}
