//! Carries the log's events to the Journal, at least once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::journal::{Answer, BYTES_MAX, Fate, Journal, Outage};
use super::{Changes, Shared, sums};
use crate::events::log::{Log, Losses, Parcel};
use crate::events::{Event, Scope, kind};
use crate::text::escaped;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The cause in the event that stands for those which the Journal will never take.
const REJECTED: &str = "rejected_by_journal";

pub(super) struct Courier {
    shared: Arc<Shared>,
    journal: Journal,
    changes: Changes,
    last_complaint: Option<Instant>,
}

impl Courier {
    pub(super) fn new(shared: Arc<Shared>, journal: Journal, changes: Changes) -> Self {
        Self { shared, journal, changes, last_complaint: None }
    }

    /// Works until the pipeline stops.
    pub(super) fn run(mut self) {
        while self.round().is_some() {}
    }

    /// Each of these steps gives `None` once the pipeline stops.
    fn round(&mut self) -> Option<()> {
        let mut parcels = self.claim()?;
        if parcels.is_empty() {
            // The writer wakes this thread after a commit. The time is for what was put off.
            std::thread::park_timeout(Duration::from_secs(1));
            return Some(());
        }
        let unsent = parcels.iter().enumerate().flat_map(|(number, parcel)| {
            parcel.unsent().map(move |(place, json)| ((number, place), json))
        });
        let (places, events): (Vec<_>, Vec<_>) = unsent.unzip();
        let mut fates = Vec::with_capacity(events.len());
        while fates.len() < events.len() {
            self.persist(|courier| {
                courier.send_next(&events, &mut fates).map_err(|outage| outage.to_string())
            })?;
        }
        let is_fruitful = fates.contains(&Fate::Stored);
        let (losses, lost) = self.account(&events, &fates);
        for ((number, place), fate) in places.into_iter().zip(fates) {
            if !matches!(fate, Fate::PutOff(_)) {
                Parcel::strike(&mut parcels[number], place);
            }
        }
        if self.with_log(|log| log.settle(&parcels, &losses))? {
            self.shared.metrics.lost.add(lost);
        }
        if !is_fruitful {
            self.pause(Duration::from_secs(1));
        }
        Some(())
    }

    /// The chunks that are due, with the changes in the form that the operator has chosen.
    fn claim(&mut self) -> Option<Vec<Parcel>> {
        let summed_as = match self.changes {
            Changes::Summed => kind::CHANGED,
            Changes::FileChanged => kind::FILE_CHANGED,
            Changes::Each => {
                return self.with_log(|log| log.release_changes().and_then(|()| log.claim()));
            }
        };
        // On a full disk the changes must wait, but what is stored can still be sent.
        match self.shared.with_log(|log| log.sum_changes(|changes| sums::sum(changes, summed_as))) {
            Ok(evicted) => self.shared.metrics.lost.add(evicted),
            Err(error) => self.complain("cannot sum up changes for now", &super::chain(&error)),
        }
        self.with_log(Log::claim)
    }

    /// Sends as many of the `events` that have no fate yet as one request should hold.
    fn send_next(&mut self, events: &[&[u8]], fates: &mut Vec<Fate>) -> Result<(), Outage> {
        let (rest, mut bytes) = (&events[fates.len()..], 0);
        let fits = rest.iter().take(self.journal.events_max()).take_while(|json| {
            bytes += json.len();
            bytes <= BYTES_MAX
        });
        match fits.count() {
            0 => fates.push(Fate::Rejected("it is larger than a request may be".into())),
            count => self.send(&rest[..count], fates)?,
        }
        Ok(())
    }

    /// Adds a fate for each of `events` in turn. A batch that fails whole is halved to find the cause.
    fn send(&mut self, events: &[&[u8]], fates: &mut Vec<Fate>) -> Result<(), Outage> {
        let answer = self.journal.post(events);
        let is_whole = matches!(&answer, Ok(Answer::Each(each)) if each.iter().all(|fate| *fate == Fate::Stored));
        self.shared.metrics.journal_failures.add((!is_whole).into());
        let project = |json: &&[u8]| parse(json).and_then(|event| event.scope().project.clone());
        match answer? {
            Answer::Each(each) => fates.extend(each),
            // If the event keeps the Journal's rules, the fault is with the Journal or a proxy.
            Answer::Invalid(why) if events.len() == 1 => {
                let is_valid = parse(events[0]).is_some_and(|event| event.is_valid());
                fates.push(if is_valid { Fate::PutOff(why) } else { Fate::Rejected(why) });
            }
            // Rights are by project, and an operator can still grant them.
            Answer::Forbidden(why) if events.iter().map(project).is_sorted_by(|a, b| a == b) => {
                fates.extend(std::iter::repeat_n(Fate::PutOff(why), events.len()));
            }
            Answer::Invalid(_) | Answer::Forbidden(_) => {
                let (front, back) = events.split_at(events.len() / 2);
                self.send(front, fates)?;
                self.send(back, fates)?;
            }
        }
        Ok(())
    }

    /// Counts the fates. Returns the losses that the Journal must hear of, and how many are new.
    fn account(&mut self, events: &[&[u8]], fates: &[Fate]) -> (Losses, u64) {
        let (mut losses, mut lost) = (Losses::default(), 0_u64);
        for (json, fate) in events.iter().zip(fates) {
            match fate {
                Fate::Stored => self.shared.metrics.delivered.add(1),
                Fate::PutOff(why) => self.complain("the Journal put an event off", why),
                Fate::Rejected(why) => {
                    self.complain("the Journal rejected an event for good", why);
                    let Some(event) = parse(json) else { continue };
                    // If the count is rejected too, its context may be why; without one, give up.
                    if event.text("cause") != Some(REJECTED) {
                        lost = lost.saturating_add(event.tally().total());
                        losses.add(event.scope().clone(), REJECTED, event.tally());
                    } else if *event.scope() != Scope::default() {
                        losses.add(Scope::default(), REJECTED, event.tally());
                    }
                }
            }
        }
        (losses, lost)
    }

    fn with_log<T>(&mut self, mut work: impl FnMut(&mut Log) -> rusqlite::Result<T>) -> Option<T> {
        self.persist(|courier| courier.shared.with_log(&mut work).map_err(|e| super::chain(&e)))
    }

    /// Tries until it works, with growing pauses.
    fn persist<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T, String>) -> Option<T> {
        let mut pause = FIRST_PAUSE;
        while !self.shared.is_stopping() {
            match attempt(self) {
                Ok(value) => return Some(value),
                Err(why) => self.complain("cannot deliver to the Journal for now", &why),
            }
            self.pause(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        None
    }

    fn pause(&self, pause: Duration) {
        let end = Instant::now() + pause;
        while !self.shared.is_stopping()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            std::thread::park_timeout(left);
        }
    }

    fn complain(&mut self, what: &str, why: &str) {
        let is_due = self.last_complaint.is_none_or(|last| last.elapsed() >= LONGEST_PAUSE);
        if is_due && !self.shared.is_stopping() {
            self.last_complaint = Some(Instant::now());
            tracing::warn!("{what}: {}", escaped(&why[..why.floor_char_boundary(500)]));
        }
    }
}

fn parse(json: &[u8]) -> Option<Event> {
    serde_json::from_slice(json).ok()
}
