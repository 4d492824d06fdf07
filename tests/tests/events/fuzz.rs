//! Seeded changes to what the pipeline reads: reported events, the stored log, and the Journal's
//! answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};

use fastrand::Rng;
use fs_agent::events::Report;
use fs_tests::is_long;
use fs_tests::journal::Journal;

use super::*;

#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "\"", "\\", "{", "}", "[]", ",", ":", "\n", "null", "true", "-", "0", "9", "1e308", "0.1", " ",
    "\\u0000", "\\ud800", "\\u001b", "\u{fffd}", "\u{202e}", "18446744073709551615", "-00", "ff",
    "9007199254740992", "rename", "node_modules/", "/", "_hex", "accepted",
];

fn rounds(usual: usize) -> usize {
    if is_long() { usual * 30 } else { usual }
}

fn mutated(random: &mut Rng, seed: &[u8]) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..bytes.len());
        let end = bytes.len().min(start + random.usize(..4));
        let new = match random.u8(..4) {
            0 => vec![random.u8(..)],
            1 => seed[random.usize(..seed.len())..].iter().take(12).copied().collect(),
            _ => random.choice(TOKENS).unwrap().as_bytes().to_vec(),
        };
        bytes.splice(start..end, new);
    }
    bytes
}

#[test]
fn a_reported_event_that_parses_is_stored_printed_and_delivered() {
    let lost = Event::lost(&context("a"), refusal("a", "").tally(), "overflow");
    let seeds = [
        refusal("a", "key").with_name("target", b"\xff").with("explanation", "deny key"),
        change("a", "rename", "src/a").with_name("target", b"target/\xff").with("pid", 1.5),
        lost.caused_by(&"earlier".parse().unwrap()),
    ];
    let seeds = seeds.map(|seed| serde_json::to_vec(&seed).unwrap());
    let (mut random, mut report, mut events) = (Rng::with_seed(1), Report::default(), Vec::new());
    for seed in seeds.iter().cycle().take(rounds(15_000)) {
        let Ok(event) = serde_json::from_slice::<Event>(&mutated(&mut random, seed)) else {
            continue;
        };
        assert!(!event.summary().to_string().contains(char::is_control), "{event:?}");
        report.add(&event);
        events.push(event.attributed_to(&context("a")));
    }
    assert!(events.len() > 500, "{}", events.len());
    assert!(!report.to_string().replace('\n', "").contains(char::is_control));

    let (folder, journal) = (tempfile::tempdir().unwrap(), Journal::start());
    let config = sending_to(journal.url(), folder.path());
    sums::store_earlier(&config, &events);
    assert!(logged(&config).iter().map(Event::id).eq(events.iter().map(Event::id)));
    let pipeline = start(&config);
    let whole =
        events.iter().filter(|it| it.kind() != kind::CHANGED && !it.kind().trim().is_empty());
    let whole = whole.count();
    journal.wait_until(|state| {
        let sums = state.events.iter().filter(|event| event["type"] == kind::CHANGED).count();
        sums > 0 && state.events.len() - sums >= whole
    });
    assert_eq!(metric(&pipeline, "log_replacements_total"), 0);
}

#[test]
fn a_log_with_bytes_changed_anywhere_starts_and_delivers_new_events() {
    let (template, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(2));
    let events =
        (0..40).flat_map(|run| [refusal(&run.to_string(), "key"), change("a", "write", "a.c")]);
    sums::store_earlier(&config(template.path()), &events.collect::<Vec<_>>());
    let seed = std::fs::read(config(template.path()).log).unwrap();
    // Most of a page is empty. The first bytes say whose file this is, and another's is left alone.
    let used: Vec<usize> = (100..seed.len()).filter(|&at| seed[at] != 0).collect();
    let journal = Journal::start();
    for round in 0..rounds(40) {
        let (folder, mut bytes) = (tempfile::tempdir().unwrap(), seed.clone());
        for _ in 0..random.usize(1..6) {
            let in_header = (random.usize(1..seed.len() >> 14) << 14) + random.usize(..24);
            let at = if random.bool() { in_header } else { *random.choice(&used).unwrap() };
            bytes[at] = random.u8(..);
        }
        let (config, last) = (sending_to(journal.url(), folder.path()), refusal("b", "last"));
        std::fs::write(&config.log, bytes).unwrap();
        if let Ok(mut reader) = LogReader::open(&config.log, Filter::default()) {
            while reader.next_events(drop).is_ok_and(|page| !page.is_empty()) {}
        }
        println!("round {round}");
        let pipeline = start(&config);
        assert!(store(&pipeline, vec![last.clone()]));
        journal
            .wait_until(|state| state.events.iter().any(|it| it["event_id"] == last.id().as_str()));
        assert!(logged(&config).contains(&last));
    }
}

/// Answers one request with `status` and `body`.
fn answer_once(listener: &TcpListener, status: u16, body: &[u8]) {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    let head = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
    stream.read_exact(&mut vec![0; length.unwrap()]).unwrap();
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
}

#[test]
fn no_answer_of_the_journal_stops_delivery_or_drops_an_event_uncounted() {
    let seeds: [&[u8]; 3] = [
        br#"{"accepted":1,"repeated":0,"results":[{"event_id":"a","status":"accepted"}]}"#,
        br#"{"results":[{"status":"rejected","error":"already exists with different content"}]}"#,
        br#"{"error":"unknown field","results":[{"status":"rejected","error":"storage error"}]}"#,
    ];
    let survives = |seed: usize| {
        let (mut random, folder) = (Rng::with_seed(seed as u64), tempfile::tempdir().unwrap());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let pipeline = start(&sending_to(&url, folder.path()));
        pipeline.submit(refusals("a", 1));
        let status = random.choice([200, 200, 207, 207, 400, 403, 413, 422, 500]).unwrap();
        let body = mutated(&mut random, seeds[seed % 3]);
        answer_once(&listener, status, &body);
        // Unless the event was taken, it comes again, or its count does.
        listener.set_nonblocking(true).unwrap();
        let mut is_taken = false;
        fs_tests::daemon::eventually(&format!("delivery goes on after answer {seed}"), || {
            is_taken = metric(&pipeline, "journal_delivered_total") == 1;
            is_taken || listener.accept().is_ok()
        });
        let says = |word| status < 300 && String::from_utf8_lossy(&body).contains(word);
        assert!(!is_taken || says("accepted"), "answer {seed}");
        assert!(
            metric(&pipeline, "events_lost_total") == 0 || says("already exists"),
            "answer {seed}"
        );
    };
    // Each waits a second or two for the retry.
    for first in (0..rounds(48)).step_by(48) {
        std::thread::scope(|scope| {
            for seed in first..first + 48 {
                scope.spawn(move || survives(seed));
            }
        });
    }
}
