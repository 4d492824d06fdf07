//! `fs-agent events`.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use super::*;

fn command(config: &Config, flags: &[&str]) -> Command {
    let mut command = Command::new(fs_tests::agent());
    command.arg("events").args(flags).env("FS_AGENT_LOG", &config.log);
    command
}

/// What it prints on stdout, or on stderr if it fails.
fn printed(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn events_are_picked_by_run_and_time() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let events = vec![
        refusal("a", "one").at(at(10)),
        refusal("a", "two\x1b").at(at(30)).with("count", 2),
        refusal("b' OR 1 --", "three").at(at(20)),
        Event::new(kind::RUN_ENDED, &context("a")).with("status", 0),
    ];
    assert!(store(&start(&config), events.clone()));
    let picks = |flags: &[&str], expected: &[usize]| {
        let text = printed(command(&config, flags).arg("--json")).unwrap();
        let picked: Vec<Event> = text.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
        assert!(picked.iter().eq(expected.iter().map(|&at| &events[at])), "{flags:?}: {text}");
    };
    picks(&[], &[0, 1, 2, 3]);
    picks(&["--run", "a"], &[0, 1, 3]);
    picks(&["--run", "b' OR 1 --"], &[2]);
    picks(&["--run", "c"], &[]);
    picks(&["--since", "1970-01-01T01:00:30+01:00"], &[1, 3]);
    picks(&["--since", "1970-01-01T00:00:20Z", "--run", "a"], &[1, 3]);
    picks(&["--since", "2d"], &[3]);
    picks(&["--since", "9000-01-01T00:00:00Z"], &[]);
    let words = printed(&mut command(&config, &["--run", "a"])).unwrap();
    let lines: Vec<&str> = words.lines().collect();
    assert_eq!(lines[1], r"1970-01-01T00:00:30.000Z a refused read two\u{1b} (2 times)");
    assert!(lines[2].ends_with("Z a filesystem.run_ended status=0"), "{words}");
    let error = printed(&mut command(&config, &["--since", "yesterday"])).unwrap_err();
    assert!(error.contains("a duration such as 10m"), "{error}");
}

#[test]
fn following_goes_on_across_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    assert!(store(&start(&config), vec![refusal("a", "0")]));
    let mut follower = command(&config, &["--follow"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for number in 0..3 {
        assert!(lines.next().unwrap().unwrap().ends_with(&format!("refused read {number}")));
        assert!(store(&start(&config), vec![refusal("a", &(number + 1).to_string())]));
    }
    drop(lines);
    assert!(store(&start(&config), refusals("a", 1)));
    assert!(follower.wait().unwrap().success(), "a closed pipe is no error");
}

#[test]
fn following_goes_on_in_a_log_that_was_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    let pipeline = start(&config);
    assert!(store(&pipeline, vec![refusal("a", "before")]));
    let mut follower = command(&config, &["--follow"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().ends_with("refused read before"));
    std::fs::remove_file(&config.log).unwrap();
    assert!(store(&pipeline, vec![refusal("a", "after")]));
    assert!(lines.next().unwrap().ends_with("(log_damaged)"));
    assert!(lines.next().unwrap().ends_with("refused read after"));
    follower.kill().unwrap();
    follower.wait().unwrap();
}

#[test]
fn a_damaged_line_is_left_out_and_told_of() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    assert!(store(&start(&config), refusals("a", 3)));
    run_sql(
        &config,
        "UPDATE chunks SET lines = CAST(replace(lines, 'secrets/1', char(27)) AS BLOB)",
    );
    for flags in [&[][..], &["--json"]] {
        let output = command(&config, flags).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(stdout.lines().count() == 2 && stdout.contains("secrets/2"), "{stdout}");
        assert!(output.status.code() == Some(2) && stderr.contains("1 damaged"), "{stderr}");
    }
}

#[test]
fn a_log_that_is_missing_or_closed_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    let error = printed(&mut command(&config, &[])).unwrap_err();
    assert!(error.contains("events.db") && error.contains("No such file"), "{error}");
    assert!(!config.log.exists());

    let copy = folder.path().join("fs-agent");
    fs_tests::install(&fs_tests::agent(), &copy);
    let as_user = |gid| {
        let mut command = Command::new(&copy);
        command.args(["events", "--log"]).arg(&config.log);
        if rustix::process::geteuid().is_root() {
            command.uid(4242).gid(gid);
        }
        printed(&mut command)
    };
    let group = rustix::process::geteuid().is_root().then_some(4243);
    assert!(store(&start(&Config { group, ..config.clone() }), refusals("a", 1)));
    std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
    assert!(as_user(4243).unwrap().contains("secrets/0"));
    if group.is_none() {
        std::fs::set_permissions(&config.log, PermissionsExt::from_mode(0o000)).unwrap();
    }
    assert!(as_user(4244).unwrap_err().contains("only root and the controller group"));
}
