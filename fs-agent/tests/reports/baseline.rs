//! The user's own policy, which every run merges.

use crate::Project;

const BASELINE: &str = "mkdir -p ~/.config/fs-agent; echo diary >~/diary; echo a | tee a >notes
    echo \"deny = ['notes']\nhost.read = ['~/diary']\" >~/.config/fs-agent/baseline.toml";

#[test]
fn it_holds_whatever_the_policy_is() {
    let project = Project::new(BASELINE);
    project.write("other.toml", "deny = []");
    for start in ["run", "run --policy other.toml", "run --unprotect x", r#"run "$0" run"#] {
        let said = project.is_refused(&format!("{start} cat notes"));
        assert!(said.contains("(~/.config/fs-agent/baseline.toml:1)"), "{said}");
        assert_eq!(project.passes(&format!("{start} cat a ~/diary 2>&1")), "a\ndiary\n");
    }
}

#[test]
fn no_run_can_change_it_or_make_one() {
    let project = Project::new("mkdir ~/.config");
    project.write("wide.toml", "host.write = ['~', '~/.config/fs-agent']");
    project.is_refused("run --policy wide.toml mkdir ~/.config/fs-agent");
    project.passes("run --policy wide.toml mkdir ~/.config/other");

    project.passes("mkdir ~/.config/fs-agent; echo deny = [] >mine; ln -s $PWD/mine ~/.config/fs-agent/baseline.toml");
    project.is_refused("run --policy wide.toml rm ~/.config/fs-agent/baseline.toml");
    project.is_refused("run sh -c 'echo >mine'");
    assert_eq!(project.passes("cat ~/.config/fs-agent/baseline.toml"), "deny = []\n");
}

#[test]
fn a_damaged_one_stops_the_launch() {
    let project = Project::new(BASELINE);
    for damage in ["echo '# Mi' >", "ln -sf gone "] {
        let stopped = project.sh(&format!("{damage}~/.config/fs-agent/baseline.toml; run true"));
        assert!(stopped.status == 125 && stopped.error.contains("baseline.toml"), "{stopped:?}");
    }
}
