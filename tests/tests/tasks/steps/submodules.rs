//! Gitlinks, behind which the main checkout has repositories of their own.

use serde_json::json;

use crate::shop::Shop;

/// A project with the submodule `vendor/lib`, in which the owner has work, and the task `a`.
fn with_library() -> Shop {
    let shop = Shop::new();
    shop.0.sh("git init -q vendor/lib; cd vendor/lib; cp ../../.git/config .git
        git commit -q --allow-empty -m first; echo mine > work; cd ../..
        git -c advice.addEmbeddedRepo=false add vendor/lib 2>/dev/null; git commit -qm lib");
    shop.task(0, &["start", "a"]);
    shop
}

/// A script that stages a gitlink to a commit that nobody has.
fn link(path: &str, commit: u8) -> String {
    format!("mkdir -p {path}; git update-index --add --cacheinfo 160000,{commit:040},{path}")
}

#[test]
fn a_merge_starts_nothing_that_a_nested_repository_defines() {
    let shop = with_library();
    shop.0.sh(&format!(
        r#"printf '#!/bin/sh\necho $0 >> %s/../ran\n' "$PWD" > ../trap; chmod +x ../trap
        printf '[submodule "lib"]\npath = vendor/lib\nurl = .\n' > .gitmodules; git add .gitmodules
        {}; git commit -qm ours; (cd .worktrees/a; {}; git commit -qm theirs)
        trap=$PWD/../trap; cd vendor/lib; git config remote.x.url .; git config remote.x.promisor true
        git config remote.x.uploadpack $trap; git config core.fsmonitor $trap"#,
        link("vendor/lib", 1),
        link("vendor/lib", 2),
    ));
    let ran = || shop.0.beside("ran").exists();
    for script in ["true", "mkdir .git/modules; mv vendor/lib/.git .git/modules/lib"] {
        shop.0.sh(script);
        let merged = shop.command(&["task", "integrate", "a"]).output().unwrap();
        assert!(!ran(), "{script}");
        assert_eq!(merged.status.code(), Some(1));
    }
    assert_eq!(shop.task(1, &["sync", "a"])["rework"]["files"], json!(["vendor/lib"]));
    assert!(!ran());
    shop.0.sh("git -C .git/modules/lib --git-dir=. fetch x 2>/dev/null || test -e ../ran");
}

#[test]
fn a_gitlink_neither_takes_nor_gives_up_a_place_that_holds_the_owner_s_work() {
    let bump = link("vendor/lib", 1);
    for (theirs, ours, file) in [
        (
            "git rm -q --cached vendor/lib; rmdir vendor/lib; echo A > vendor/lib",
            "",
            "vendor/lib/work",
        ),
        ("git rm -q --cached vendor/lib; rm -r vendor; echo A > vendor", "", "vendor/lib/work"),
        (&link("a.log", 1), "echo mine > a.log", "a.log"),
        (&link("a.log/lib", 1), "echo mine > a.log", "a.log"),
        (&format!("git rm -q list; {}", link("list", 1)), "echo mine > list", "list"),
        (&bump, "rm -rf vendor/lib; echo mine > vendor/lib", "vendor/lib"),
        (&bump, "rm -rf vendor; echo mine > vendor", "vendor"),
    ] {
        let shop = with_library();
        shop.0.sh(&format!("(cd .worktrees/a; {theirs})\n{ours}"));
        shop.refuses(&["integrate", "a"], &format!("\n  {file}\n"));
        assert_eq!(shop.0.sh(&format!("cat {file}; git rev-list --count main")), "mine\n2\n");
    }
}

#[test]
fn a_gitlink_is_added_moved_and_removed_around_the_owner_s_work() {
    let shop = with_library();
    for (script, links) in [
        (link("vendor/lib", 1), "lib\n"),
        (link("vendor/new", 2), "lib\nnew\n"),
        ("git rm -q --cached vendor/lib".into(), "new\n"),
    ] {
        shop.0.sh(&format!("cd .worktrees/a; {script}"));
        shop.task(0, &["integrate", "a"]);
        let state = "git diff --cached; git ls-tree --name-only main:vendor; cat vendor/lib/work";
        assert_eq!(shop.0.sh(state), format!("{links}mine\n"));
    }
    // Git does not look behind a gitlink.
    shop.0.add(&[".worktrees/a/vendor/new/work"]);
    shop.refuses(&["remove", "a"], "not integrated");
}

#[test]
fn a_gitlink_cannot_stand_above_a_protected_name() {
    let shop = with_library();
    let words = ["integrate", "a", "--protect", ".github/workflows"];
    for script in
        ["ln -s api .github".into(), format!("git rm -qf .github; {}", link(".github", 1))]
    {
        shop.0.sh(&format!("cd .worktrees/a; {script}"));
        let rework = &shop.task(1, &words)["rework"];
        assert_eq!(json!([rework["reason"], rework["files"]]), json!(["forbidden", [".github"]]));
    }
    shop.0.sh(&format!("cd .worktrees/a; git rm -qf --cached .github; {}", link(".github/lib", 1)));
    shop.task(0, &words);
}
