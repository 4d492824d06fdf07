//! Outside the workspace, `policy suggest` proposes no more than the run needed.

use crate::Project;

/// What is proposed after `script` was refused in `~/src/mine`.
fn suggested(project: &Project, script: &str) -> String {
    let said = project.passes(&format!(
        "cd ~/src/mine; run --events ~/events sh -c '{script}' 2>/dev/null || true
         agent policy suggest ~/events; rm ~/events"
    ));
    assert_ne!(said, "# Nothing to add.\n", "{script} was refused nothing");
    said.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n")
}

fn neighbours() -> Project {
    Project::new(
        "mkdir -p ~/src/mine ~/src/other/.git/hooks ~/.tool; cd ~/src/other; touch a b c .env",
    )
}

#[test]
fn a_probe_or_a_secret_gets_nothing() {
    let project = neighbours();
    for script in [
        "ls ..; ls ~",
        "touch ../_tmp_4711_9f2c; mkdir ~/_tmp_4711_03ab",
        "touch ../other",
        "cat ../other/.env",
        "touch ../other/.git/hooks/pre-commit",
    ] {
        assert_eq!(suggested(&project, script), "", "{script}");
    }
}

#[test]
fn the_rest_gets_the_narrowest_pattern_that_works() {
    let project = neighbours();
    for (script, expected) in [
        (
            "cat ../other/a ../other/b ../other/c",
            r#"host.read = ["~/src/other/a", "~/src/other/b", "~/src/other/c"]"#,
        ),
        ("ls ../other", r#"host.read = ["~/src/othe[r]"]"#),
        ("touch ../report", r#"host.write = ["~/src/report"]"#),
        ("mkdir ../store", r#"host.write = ["~/src/store/**"]"#),
        ("touch ~/.tool/state.tmp.$$", r#"host.write = ["~/.tool/state.tmp.*"]"#),
    ] {
        assert_eq!(suggested(&project, script), expected);
        project.write("added.toml", expected);
        let run = "added=$PWD/added.toml; cd ~/src/mine; run --policy $added";
        project.passes(&format!("{run} sh -c '{script}'"));
        project.is_refused(&format!("{run} ls ../other/.git"));
    }
}
