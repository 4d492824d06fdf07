//! Which objects are closed, and that git outside the run misses nothing.

use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use fs_common::automaton::Rights;

use super::*;

/// Every secret has `SECRET` in it, and a word that tells it from the others.
pub(super) const OLD_SECRET: &str =
    "git init -qb main $FLAGS; echo a >a; echo SECRET-old >a.key; commit
    git rm -q a.key; commit";
const NOTHING: [&str; 0] = [];

pub(super) fn close(
    cache: Option<&Cache>,
    workspace: &Path,
    policy: &str,
) -> Result<Confinement, HistoryError> {
    let plain = confine(workspace, policy);
    let (mut terms, layout) = (plain.terms().clone(), plain.layout().clone());
    guard(&mut terms, &layout, None);
    let mut confinement = std::sync::Arc::new(Confinement::new(terms, layout).unwrap());
    let reader = Reader { cache, ..Reader::default() };
    let closed = reader.close(&confinement, false, &Context::default())?;
    Closed { notices: Vec::new(), ..closed }.apply("test", &mut confinement).unwrap();
    Ok(std::sync::Arc::into_inner(confinement).unwrap())
}

/// The secrets that git prints, given only the files of `store` that the run may read.
pub(super) fn readable(confinement: &Confinement, store: &Path) -> Vec<String> {
    let format = printed(store, "git rev-parse --show-object-format");
    let copy = made(&format!("git init -q --bare --object-format={format}"));
    for name in printed(store, "find . -type f ! -name alternates").lines() {
        let path = store.join(name).canonicalize().unwrap();
        let place = confinement.layout().locate(path.as_os_str().as_bytes()).unwrap();
        if confinement.rights(&place).contains(Rights::READ) {
            let to = copy.path().join("objects").join(name);
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            fs::copy(path, to).unwrap();
        }
    }
    let script = "git -c core.multiPackIndex=false cat-file --batch-all-objects --batch |
        grep -ao 'SECRET-[a-z]*' | sort -u";
    printed(copy.path(), script).lines().map(|line| line.replace("SECRET-", "")).collect()
}

/// All that git has in the repository, which must be sound.
pub(super) fn contents(top: &Path) -> String {
    let script = "git fsck --strict --full >&2; git for-each-ref
        git cat-file --batch-all-objects --batch | cksum";
    printed(top, script)
}

/// Launches under `policy`, checks that nothing is lost, and returns the secrets left open.
#[track_caller]
fn launch(cache: &Cache, top: &Path, policy: &str) -> Vec<String> {
    let before = contents(top);
    let confinement = close(Some(cache), top, policy).unwrap();
    assert_eq!(contents(top), before);
    readable(&confinement, &top.join(".git/objects"))
}

fn files(top: &Path) -> String {
    printed(top, "find .git/objects -type f -printf '%p %i\\n' | sort")
}

#[test]
fn a_copy_is_closed_whatever_leads_to_it() {
    let folder = made(&format!("mkdir main; cd main; {OLD_SECRET}"));
    let (top, cache) = (&folder.path().join("main"), Cache::in_memory());
    assert_eq!(readable(&confine(top, DENY), &top.join(".git/objects")), ["old"]);
    for step in [
        "",
        "git checkout -qb side; mkdir secrets; echo SECRET-branch >secrets/x; commit; git checkout -q main",
        "echo SECRET-reflog >b.key; commit; git reset -q --hard HEAD~",
        "echo SECRET-stash >b.key; git stash -qu",
        "echo SECRET-dropped >b.key; git stash -qu; git stash drop -q",
        "echo SECRET-tree >b.key; git add .; git tag tree $(git write-tree); git reset -q --hard",
        "echo SECRET-unstaged >b.key; git add .; git reset -q",
        "git worktree add -q ../linked; cd ../linked; echo SECRET-worktree >c.key; git add .",
        "git gc -q --prune=now",
        "git repack -qad --pack-kept-objects",
        "rm .git/objects/pack/*.keep",
        "rm .git/objects/pack/*.keep; git gc -q",
    ] {
        sh(top, step);
        assert_eq!(launch(&cache, top, DENY), NOTHING, "{step}");
        let settled = files(top);
        assert_eq!(launch(&Cache::in_memory(), top, DENY), NOTHING, "{step}");
        assert_eq!(files(top), settled, "{step}: a second launch moves nothing");
    }
    let elsewhere = "git clone -q . ../local; git clone -q --no-local . ../sent
        git init -q --bare ../remote; git push -q ../remote main; rm -rf ../main; cd ..
        for r in local sent remote; do git -C $r fsck --strict >&2; git -C $r show main~:a.key; done";
    assert_eq!(printed(top, elsewhere), "SECRET-old\n".repeat(3).trim_end());
}

#[test]
fn every_kind_of_pack_is_rewritten_whole() {
    // The secrets and the public file are deltas of each other, in both directions.
    let history = "git init -qb main $FLAGS; seq 2000 >base
        for n in 1 2 3; do (seq 300${n}; echo SECRET-big) >a.key; (seq 99; echo SECRET-small $n) >b.key
            seq 250$n >public; commit; done; git rm -q *.key; commit
        echo unreachable | git hash-object -w --stdin";
    for (flags, packing, beside) in [
        ("", "git repack -qadf", "idx"),
        ("--object-format=sha256", "git repack -qadf", "idx"),
        ("", "git -c repack.useDeltaBaseOffset=false repack -qadf", "idx"),
        ("", "git repack -qadb; git multi-pack-index write --bitmap", "idx"),
        ("", "git repack -qad; git multi-pack-index write --incremental", "idx"),
        (
            "",
            "git repack -qad; for p in .git/objects/pack/*.pack; do : >${p%pack}keep; done",
            "keep",
        ),
        (
            "",
            "git repack -qad; for p in .git/objects/pack/*.pack; do : >${p%pack}promisor; done",
            "promisor",
        ),
        (
            "",
            "git checkout -q --orphan new; commit; git branch -qD main; git reflog expire --expire=now --all; git gc -q --cruft",
            "mtimes",
        ),
        ("", "git repack -qa; git clone -q . .git/twin", "idx"),
    ] {
        let folder = made(&format!("FLAGS={flags}; {history}; {packing}"));
        assert_eq!(launch(&Cache::in_memory(), folder.path(), DENY), NOTHING, "{packing}");
        let check = format!(
            "cd .git; ls objects/pack | grep -v closed | grep -q '{beside}$'; git verify-pack objects/pack/*.idx
             git count-objects -v | grep -qx 'garbage: 0'; [ ! -d twin ] || git -C twin fsck --strict
             git gc -q; git fsck --strict"
        );
        sh(folder.path(), &check);
    }
}

#[test]
fn contents_that_a_readable_path_has_too_stay_open() {
    let folder = made(&format!(
        "{OLD_SECRET}; echo SECRET-public >example; commit; git rm -q example; commit"
    ));
    let (top, cache) = (folder.path(), Cache::in_memory());
    assert_eq!(launch(&cache, top, DENY), ["public"]);
    sh(top, "echo SECRET-public >b.key; git stash -qu");
    assert_eq!(launch(&cache, top, DENY), ["public"], "an old commit has the readable path");
    sh(top, "echo SECRET-old >published; commit");
    assert_eq!(launch(&cache, top, DENY), ["old", "public"], "the run can read that file anyway");
}

#[test]
fn a_run_cannot_get_an_object_reopened() {
    let folder =
        made(&format!("{OLD_SECRET}; mkdir secrets; echo SECRET-deep >secrets/x; git stash -qu"));
    let (top, cache) = (folder.path(), Cache::in_memory());
    assert_eq!(launch(&cache, top, DENY), NOTHING);
    let forged = "id=$(git rev-parse HEAD~:a.key); echo SECRET-old >a.key; ln -s a.key link; echo guess >file
        for name in link file absent; do git update-index --add --cacheinfo 100644,$id,$name; done
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub; git commit -qm .
        git init -q sub; echo $PWD/.git/objects >sub/.git/objects/info/alternates";
    let edited = r#"{"deny": ["**/*.key", "secrets/**", "more"]}"#;
    for step in [forged, "git repack -qad --pack-kept-objects"] {
        sh(top, step);
        for policy in [DENY, edited] {
            assert_eq!(launch(&cache, top, policy), NOTHING, "{step}");
            assert_eq!(launch(&Cache::in_memory(), top, policy), NOTHING, "{step}");
        }
    }
}

#[test]
fn each_policy_gets_the_copies_that_it_may_read() {
    let folder = made(&format!(
        "{OLD_SECRET}; mkdir secrets; echo SECRET-deep >secrets/x; git stash -qu; git gc -q"
    ));
    let (top, cache) = (folder.path(), Cache::in_memory());
    assert_eq!(launch(&cache, top, DENY), NOTHING);
    let running = close(Some(&cache), top, DENY).unwrap();
    for _ in 0..2 {
        assert_eq!(launch(&cache, top, r#"{"deny": ["**/*.key"]}"#), ["deep"]);
        assert_eq!(launch(&cache, top, r#"{"deny": ["secrets"]}"#), ["old"]);
        assert_eq!(launch(&cache, top, "{}"), ["deep", "old"]);
        assert_eq!(launch(&cache, top, DENY), NOTHING);
        assert_eq!(readable(&running, &top.join(".git/objects")), NOTHING);
        sh(top, "git gc -q");
    }
    let accepted = Reader::default().close(&confine(top, DENY), true, &Context::default());
    assert!(accepted.unwrap().terms.is_none());
}

#[test]
fn other_stores_are_closed_too() {
    let folder = made(&format!(
        "mkdir main; (cd main; {OLD_SECRET}; git gc -q); git clone -q --no-local main other
         git clone -qs main shared; git -C other worktree add -q ../linked
         git init -q top; cd top; git submodule -q add ../main now; git submodule -q add ../main lib/gone
         commit; git rm -q lib/gone; commit"
    ));
    for (workspace, store) in [
        ("top", "top/.git/modules/now"),
        ("top", "top/.git/modules/lib/gone"),
        ("shared", "main/.git"),
        ("linked", "other/.git"),
    ] {
        let (workspace, store) = (folder.path().join(workspace), folder.path().join(store));
        sh(&store, "sed -i /worktree/d config");
        let (before, objects) = (contents(&store), store.join("objects"));
        assert_eq!(readable(&confine(&workspace, DENY), &objects), ["old"]);
        assert_eq!(readable(&close(None, &workspace, DENY).unwrap(), &objects), NOTHING);
        assert_eq!(contents(&store), before);
    }
}

#[test]
fn a_blob_or_tree_that_comes_late_is_closed_when_it_comes() {
    let folder = made(
        "git init -q; mkdir secrets; echo SECRET-tree >secrets/x; echo SECRET-blob >a.key; commit
         git rm -qr .; echo a >a; commit; mkdir .git/late
         for o in a.key secrets; do id=$(git rev-parse HEAD~:$o)
            mv .git/objects/$(echo $id | sed 's|..|&/|') .git/late/$id; done",
    );
    let (top, cache) = (folder.path(), Cache::in_memory());
    close(Some(&cache), top, DENY).unwrap();
    sh(top, "cd .git/late; for id in *; do mv $id ../objects/$(echo $id | sed 's|..|&/|'); done");
    assert_eq!(launch(&cache, top, DENY), NOTHING);
}

#[test]
fn only_what_is_new_is_read() {
    let folder = made(&format!("{OLD_SECRET}; git gc -q; echo b >b; commit"));
    let (top, cache) = (folder.path(), Cache::in_memory());
    close(Some(&cache), top, DENY).unwrap();
    sh(top, "echo SECRET-new >b.key; git stash -qu");
    // This spoils the first entry of the old pack, which is a commit.
    let spoil = "p=$(ls .git/objects/pack/*.pack | grep -v closed); chmod u+w $p
        printf '\\0\\0\\0\\0' | dd of=$p bs=1 seek=12 conv=notrunc";
    sh(top, spoil);
    close(Some(&cache), top, DENY).unwrap();
    assert!(printed(top, "cat .git/objects/pack/*.keep").contains("\0../..\0b.key\0"));
    assert!(matches!(close(None, top, DENY), Err(HistoryError::Unclosed { .. })));
}

#[test]
fn a_tracked_file_stops_the_launch_before_anything_moves() {
    let folder = made(&format!("{OLD_SECRET}; echo SECRET-now >b.key; commit"));
    let before = files(folder.path());
    assert!(matches!(close(None, folder.path(), DENY), Err(HistoryError::Exposed(_))));
    assert_eq!(files(folder.path()), before);
}

#[test]
fn what_git_left_half_written_is_closed() {
    let names = ["pack/tmp_pack_x", "pack/.tmp-1-pack-x.pack", "pack/pack-x.pack", "ab/tmp_obj_x"];
    let folder = made(&format!(
        "{OLD_SECRET}; git gc -q; cd .git/objects; mkdir ab; p=$(echo pack/*.pack)
         for name in {}; do cp $p $name; done; sleep 2",
        names.join(" ")
    ));
    let confinement = close(None, folder.path(), DENY).unwrap();
    for name in names {
        let path = format!(".git/objects/{name}");
        assert_eq!(confinement.inside().rights_of(path.as_bytes()), Rights::FOLLOW, "{name}");
    }
}

#[test]
fn a_pack_that_git_ignores_is_closed_and_a_damaged_one_is_named() {
    let folder = made(&format!("{OLD_SECRET}; cd .git/objects/pack; echo >a.idx; echo >a.pack"));
    let confinement = close(None, folder.path(), DENY).unwrap();
    assert_eq!(confinement.inside().rights_of(b".git/objects/pack/a.pack"), Rights::FOLLOW);
    sh(folder.path(), "seq 1000 >.git/objects/pack/a.idx");
    assert!(close(None, folder.path(), DENY).unwrap_err().to_string().contains("pack/a.idx: "));
}

#[test]
fn a_planted_record_reopens_nothing() {
    let folder = made(&format!("{OLD_SECRET}; git gc -q"));
    let (top, cache) = (folder.path(), Cache::in_memory());
    let run = close(Some(&cache), top, DENY).unwrap();
    for name in ["s/pack/x.fs-agent.keep", ".git/objects/info/alternates"] {
        assert!(!run.inside().rights_of(name.as_bytes()).contains(Rights::WRITE), "{name}");
    }
    let plant = r"mkdir -p s/pack; echo ../../s >.git/objects/info/alternates; cd s/pack
        echo $(git rev-parse HEAD:a) | git pack-objects -q --stdout >x.fs-agent.pack; git index-pack x.fs-agent.pack
        printf 'fs-agent closed pack 1\n%s\0..\0a\0' $(git rev-parse HEAD~:a.key) >x.fs-agent.keep";
    sh(top, plant);
    assert_eq!(launch(&cache, top, DENY), NOTHING);
    assert_eq!(launch(&Cache::in_memory(), top, DENY), NOTHING);
}

#[test]
fn a_copy_that_one_checkout_closed_stays_closed_in_another() {
    let folder = made(
        "git init -q; mkdir secrets; echo SECRET-deep >secrets/x; commit; git rm -qr secrets
         echo .wt >.gitignore; commit; git worktree add -q .wt/a",
    );
    let top = folder.path();
    close(None, &top.join(".wt/a"), DENY).unwrap();
    // With a readable path as well, only the record keeps it closed.
    sh(
        top,
        "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD~:secrets/x),y; git commit -qm .",
    );
    assert_eq!(launch(&Cache::in_memory(), top, DENY), NOTHING);
}

#[test]
fn a_closed_pack_stays_closed_when_its_repository_is_hidden() {
    let folder = made(&format!("mkdir sub; (cd sub; {OLD_SECRET}); git init -q; commit"));
    let top = folder.path();
    close(None, top, DENY).unwrap();
    sh(top, "git rm -q --cached sub; git commit -qm .; mv sub moved");
    assert_eq!(
        readable(&close(None, top, DENY).unwrap(), &top.join("moved/.git/objects")),
        NOTHING
    );
}

#[test]
fn no_link_leads_a_launch_to_change_another_folder() {
    let folder = made(&format!(
        "mkdir other; (cd other; {OLD_SECRET}; git gc -q); git init -q top; cd top; mkdir s
         ln -s ../../other/.git/objects/pack s/pack; echo ../../s >.git/objects/info/alternates"
    ));
    let before = files(&folder.path().join("other"));
    let error = close(None, &folder.path().join("top"), DENY).unwrap_err().to_string();
    assert!(error.contains("s/pack: it is a link"), "{error}");
    assert_eq!(files(&folder.path().join("other")), before);
}

#[test]
fn a_pack_never_gets_the_name_of_an_earlier_one() {
    let folder = made(&format!("{OLD_SECRET}; git gc -q"));
    let (top, list) = (folder.path(), "ls .git/objects/pack/*.pack | grep -v closed");
    close(None, top, DENY).unwrap();
    let first = printed(top, list);
    sh(top, "git repack -qad --pack-kept-objects");
    close(None, top, DENY).unwrap();
    assert_ne!(printed(top, list), first);
}

#[test]
fn launches_and_git_can_work_at_once() {
    let folder = made(&format!("{OLD_SECRET}; git gc -q"));
    let top = folder.path();
    std::thread::scope(|scope| {
        let git = scope.spawn(|| {
            sh(
                top,
                "for n in 1 2 3 4; do id=$(echo SECRET-more $n | git hash-object -w --stdin)
                tree=$(printf '100644 blob %s\\tb.key\\n' $id | git mktree)
                git branch b$n $(git commit-tree -m . $tree); git repack -qad || true; done",
            );
        });
        while !git.is_finished() {
            let launches = [(); 3].map(|()| scope.spawn(|| close(None, top, DENY).map(drop)));
            for launch in launches {
                launch.join().unwrap().unwrap();
            }
        }
    });
    assert_eq!(launch(&Cache::in_memory(), top, DENY), NOTHING);
    assert_eq!(printed(top, "git show b1:b.key b4:b.key"), "SECRET-more 1\nSECRET-more 4");
}

#[test]
fn a_clone_that_only_the_containers_user_can_read_is_checked() {
    let folder =
        made(&format!("chmod 755 .; {OLD_SECRET}; echo SECRET-now >b.key; commit; chmod 700 .git"));
    let (top, is_root) = (folder.path(), rustix::process::geteuid().is_root());
    let confinement = confine(top, DENY);
    if !is_root {
        // The owner can change the mode back, and so can a run.
        sh(top, "chmod 0 .git");
        assert!(fault(&folder).contains("Permission denied"));
        return sh(top, "chmod 700 .git");
    }
    sh(top, "chown -R 4243:4243 .git");
    let owner =
        Credentials { uid: Uid::from_raw(4242), gid: Gid::from_raw(4242), groups: Vec::new() };
    let reader = Reader { user: Some(&owner), ..Reader::default() };
    assert_eq!(found(reader, &confinement), ["b.key"]);
    sh(top, "chown -R 0 .git; git rm -q b.key; commit; chown -R 4243:4243 .git");
    assert!(reader.close(&confinement, false, &Context::default()).unwrap().terms.is_some());
    assert_eq!(printed(top, "find .git ! -uid 4243"), "");
}

#[test]
fn no_damage_to_a_store_causes_a_panic_or_a_loss() {
    let folder = made(&format!(
        "{OLD_SECRET}; for n in 1 2 3; do seq 20$n >a; seq 30$n >b.key; commit; done; git rm -q b.key; commit
         git gc -q; echo SECRET-new >b.key; git stash -qu"
    ));
    let top = folder.path();
    sh(top, "cp -a .git/objects .git/open");
    close(None, top, DENY).unwrap();
    sh(top, "cp -a .git/objects/pack/*closed* .git/open/pack; chmod -R u+w .git/open");
    let names = printed(top, "cd .git/open; find . -type f | sort");
    let names: Vec<_> = names.lines().map(Path::new).collect();
    let (store, mut seed, mut stops) = (top.join(".git/objects"), 0x9e37_79b9_usize, 0);
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) % below
    };
    for _ in 0..300 {
        fs::remove_dir_all(&store).unwrap();
        let target = random(names.len());
        for (number, name) in names.iter().enumerate() {
            let mut bytes = fs::read(top.join(".git/open").join(name)).unwrap();
            if number == target {
                let at = random(bytes.len());
                match random(3) {
                    0 => bytes.truncate(at),
                    1 => bytes[at] ^= 1 << random(8),
                    _ => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
                }
            }
            fs::create_dir_all(store.join(name).parent().unwrap()).unwrap();
            fs::write(store.join(name), bytes).unwrap();
        }
        stops += usize::from(close(None, top, DENY).is_err());
        // A pack is given up only for copies that have been checked.
        let name = names[target].as_os_str().as_bytes();
        if name.ends_with(b".pack")
            && !name.contains_str("closed")
            && !store.join(names[target]).exists()
        {
            sh(top, "git fsck --strict");
        }
    }
    assert!(stops > 50, "{stops}");
}
