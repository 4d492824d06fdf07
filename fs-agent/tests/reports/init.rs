//! What `init` spares, and what it warns of.

use crate::Project;

#[test]
fn a_tracked_file_is_spared_only_if_no_version_may_hold_a_secret() {
    let project = Project::new(
        r#"git init -q; git config user.name test; git config user.email test@example.com
        echo 'API_KEY=sk9f8a7b6c5d4e3f2a1 # prod' >prod.env
        echo 'A=1 TOKEN="x #9f8a7b6c5d"' >quoted.env
        echo '-----BEGIN PRIVATE KEY-----' >key.tfvars
        echo {} >terraform.tfstate; echo 'web:$apr1$x$y' >.htpasswd
        echo API_KEY=sk9f8a7b6c5d4e3f2a1 >ci.env; echo PORT=1 | tee staged.env >plain.env
        git add .; git commit -qm one
        echo API_KEY= >ci.env; echo 'PASSWORD=postgres # since 2024-jan' >plain.env; git commit -qam two
        cp prod.env staged.env; git add .; echo PORT=1 >staged.env"#,
    );
    let said = project.passes("agent init");
    let spared: Vec<_> =
        said.lines().filter_map(|it| Some(it.split_once(" stays readable")?.0)).collect();
    assert_eq!(spared, ["./plain.env"]);
    assert_eq!(project.ask("check read ci.env").status, 1);
    assert_eq!(project.ask("check read plain.env").status, 0);
}

#[test]
fn hook_commands_in_package_json_are_pointed_out() {
    let note = "package.json holds hook commands (lint-staged)";
    let project = Project::new(r#"echo '{"lint-staged": {"*": "true"}}' >package.json"#);
    assert!(project.passes("agent init").contains(note));
    assert!(project.ask("policy lint").out.contains(note));
    project.write("package.json", r#"{"devDependencies": {"lint-staged": "1"}}"#);
    assert!(!project.ask("policy lint").out.contains("hook commands"));
}
