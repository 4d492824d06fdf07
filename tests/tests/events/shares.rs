//! Who gives way when the log is full.

use fs_agent::events::Actor;

use super::*;

/// A refusal as the daemon logs it for a launcher of the user `uid`, who chose the run's name.
pub fn reported(uid: u32, name: Option<&str>) -> Event {
    let context = Context {
        actor: Some(Actor { id: format!("uid:{uid}").parse().unwrap(), kind: "user".parse().ok() }),
        run: name.map(|name| format!("local-{uid}-{name}").parse().unwrap()),
        ..Context::default()
    };
    refusal("any", ".env").with("reported_by", uid).attributed_to(&context)
}

/// 4,000 refusals of the user 1000, each in a run of its own. They overfill a log of 1 MiB.
pub fn flood_under_new_names(pipeline: &Pipeline, padding: usize) {
    for round in 0..10 {
        let name = |run| format!("{round}-{run}{}", "x".repeat(padding));
        let events: Vec<_> = (0..400).map(|run| reported(1000, Some(&name(run)))).collect();
        assert!(store(pipeline, events));
    }
}

#[test]
fn a_user_who_invents_run_names_evicts_only_their_own_events() {
    for padding in [0, 900] {
        let folder = tempfile::tempdir().unwrap();
        let config = small(config(folder.path()));
        let mut others = refusals("registered", 20);
        others.extend([reported(1001, Some("a")), reported(1002, None), reported(100, Some("0-"))]);
        let pipeline = start(&config);
        assert!(store(&pipeline, others.clone()));
        flood_under_new_names(&pipeline, padding);
        let events = logged(&config);
        assert!(events.starts_with(&others), "another user's refusals were evicted");
        let (recorded, lost) = recorded_and_lost(&events);
        assert!(lost > 0);
        assert_eq!(recorded + lost, 4023);
    }
}

#[test]
fn a_users_noisy_run_gives_way_before_their_quiet_one() {
    let folder = tempfile::tempdir().unwrap();
    let config = small(config(folder.path()));
    let (pipeline, quiet) = (start(&config), reported(1000, Some("quiet")));
    pipeline.submit(vec![quiet.clone()]);
    assert!(store(&pipeline, vec![reported(1000, Some("noisy")); 6000]));
    let events = logged(&config);
    assert_eq!(events[0], quiet);
    assert!(recorded_and_lost(&events).1 > 0);
}
