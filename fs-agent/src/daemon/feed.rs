//! Carries the kernel's records to the log and to the launchers.
//!
//! A record stays in the ring until its event is on disk, and the ring's position is stored in the
//! same transaction. So a crash neither loses a count nor doubles one.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use super::compiler::Compiler;
use super::outbox::Outbox;
use super::recent::Recent;
use super::registry::Registry;
use super::run::{Member, Run};
use crate::backend::bpf::{Kernel, Lost, Serial};
use crate::confinement::Confinement;
use crate::events::{Batch, Context, Done, Event, Pipeline, Recorder, Tally};
use crate::layout::Place;
use crate::observation::Backend;

/// What the feed reads and writes.
pub struct Ends<'a> {
    pub kernel: &'a mut Kernel,
    pub registry: &'a Registry,
    pub compiler: &'a Compiler,
    pub pipeline: &'a Pipeline,
}

#[derive(Default)]
pub struct Feed {
    pub outboxes: HashMap<Serial, Weak<Outbox>>,
    pub recent: Recent,
    /// `None` for a scope whose rules are not known.
    open: HashMap<Serial, Option<(Recorder, Vec<Place>)>>,
    unattributed: Tally,
    /// The kernel's loss counters as far as they have been reported.
    reported: HashMap<Serial, Lost>,
    /// The ring's position that is on disk.
    durable: Arc<AtomicU64>,
    /// Checkpoints that the next batch removes.
    stale: Vec<String>,
}

fn ring_key(kernel: &Kernel) -> String {
    format!("ring/{}", kernel.scopes.instance())
}

fn loss_keys(kernel: &Kernel, serial: Serial) -> [String; 2] {
    ["refusals", "changes"].map(|what| format!("lost-{what}/{}/{serial}", kernel.scopes.instance()))
}

impl Feed {
    /// Goes on from where the log says that the last daemon was.
    pub fn resume(kernel: &mut Kernel, mut checkpoint: BTreeMap<String, u64>) -> Self {
        let mut feed = Self::default();
        kernel.ring.free_to(checkpoint.remove(&ring_key(kernel)).unwrap_or(0));
        feed.durable.store(kernel.ring.position(), Ordering::Relaxed);
        for serial in kernel.scopes.serials() {
            let count =
                |key: String| checkpoint.remove(&key).and_then(|count| count.try_into().ok());
            if let [Some(refusals), Some(changes)] = loss_keys(kernel, serial).map(count) {
                feed.reported.insert(serial, Lost { refusals, changes });
            }
        }
        feed.stale = checkpoint.into_keys().collect();
        feed
    }

    /// Frees what is on disk, and folds the records before the position `end`. It stops early at a
    /// member whose policy has to be compiled, which must not be done under the lock. Give the result
    /// to [`Self::open`], and call again.
    pub fn read(&mut self, ends: &mut Ends<'_>, end: u64) -> Option<Member> {
        ends.kernel.ring.free_to(self.durable.load(Ordering::Acquire));
        while let position = ends.kernel.ring.position()
            && position < end
        {
            let Some(record) = ends.kernel.ring.read() else {
                // A record that another task is still writing hides the finished ones behind it.
                std::thread::yield_now();
                continue;
            };
            let open = match self.open.entry(record.serial()) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(new) => match ends.registry.by_serial(record.serial()) {
                    None => new.insert(None),
                    Some((run, member)) => {
                        let Some(rules) = ends.compiler.at_hand(member) else {
                            ends.kernel.ring.rewind(position);
                            return Some(member.clone());
                        };
                        new.insert(Some(recorder(run, member, rules)))
                    }
                },
            };
            let (refusals, changes) = (record.is_refusal().into(), (!record.is_refusal()).into());
            let Some((recorder, anchors)) = open else {
                self.unattributed += Tally { refusals, changes, others: 0 };
                continue;
            };
            match record.observation(anchors) {
                Some(observation) => recorder.observe(observation),
                None => recorder.lost(refusals, changes),
            }
            if recorder.is_full() {
                self.flush(ends, None);
            }
        }
        None
    }

    /// Takes the rules of the member that [`Self::read`] stopped at, unless it has others by now.
    pub fn open(&mut self, registry: &Registry, member: &Member, rules: Option<Arc<Confinement>>) {
        if let Some(serial) = member.serial
            && let Some((run, _)) = registry.by_serial(serial).filter(|(_, now)| *now == member)
        {
            let open = || rules.map(|rules| recorder(run, member, rules));
            self.open.entry(serial).or_insert_with(open);
        }
    }

    /// Sends on what has been read. `done` is called once that is on disk, or cannot be.
    pub fn flush(&mut self, ends: &Ends<'_>, done: Option<Done>) {
        let mut checkpoint: Vec<_> = self.stale.drain(..).map(|key| (key, None)).collect();
        let mut losses = Vec::new();
        for serial in ends.kernel.scopes.serials() {
            let now = ends.kernel.scopes.lost(serial).unwrap_or_default();
            let before = self.reported.get(&serial).copied().unwrap_or_default();
            if now == before {
                continue;
            }
            self.reported.insert(serial, now);
            let counts = [now.refusals, now.changes].map(|count| Some(count.into()));
            checkpoint.extend(loss_keys(ends.kernel, serial).into_iter().zip(counts));
            let refusals = now.refusals.wrapping_sub(before.refusals).into();
            let changes = now.changes.wrapping_sub(before.changes).into();
            let lost = Tally { refusals, changes, others: 0 };
            match ends.registry.by_serial(serial) {
                Some((run, _)) => {
                    let event = Event::lost(&run.context, lost, "overflow");
                    losses.push((serial, vec![event.with("policy_version", &*run.version)]));
                }
                None => self.unattributed += lost,
            }
        }
        let open = std::mem::take(&mut self.open).into_iter();
        let folded = open.filter_map(|(serial, open)| Some((serial, open?.0.flush())));
        let mut events = Vec::new();
        for (serial, own) in folded.chain(losses) {
            self.tell(serial, &own);
            events.extend(own);
        }
        let unattributed =
            Some(std::mem::take(&mut self.unattributed)).filter(|lost| lost.total() > 0);
        events
            .extend(unattributed.map(|lost| Event::lost(&Context::default(), lost, "unknown_run")));

        let (position, durable) = (ends.kernel.ring.position(), Arc::clone(&self.durable));
        if position == durable.load(Ordering::Acquire) && checkpoint.is_empty() {
            return done.into_iter().for_each(|done| done(true));
        }
        checkpoint.push((ring_key(ends.kernel), Some(position)));
        let done: Done = Box::new(move |is_stored| {
            if is_stored {
                durable.fetch_max(position, Ordering::Release);
            }
            if let Some(done) = done {
                done(is_stored);
            }
        });
        ends.pipeline.submit(Batch { events, checkpoint, done: Some(done) });
    }

    /// Gives a scope's events to its launcher, and keeps the latest refusals.
    pub fn tell(&mut self, serial: Serial, events: &[Event]) {
        if let Some(outbox) = self.outboxes.get(&serial).and_then(Weak::upgrade) {
            outbox.add(events);
        }
        self.recent.add(serial, events);
    }

    /// Forgets a scope that has been removed.
    pub fn forget(&mut self, kernel: &Kernel, serial: Serial) {
        self.outboxes.remove(&serial);
        self.recent.take(serial);
        if self.reported.remove(&serial).is_some() {
            self.stale.extend(loss_keys(kernel, serial));
        }
    }
}

fn recorder(run: &Run, member: &Member, rules: Arc<Confinement>) -> (Recorder, Vec<Place>) {
    (Recorder::new(run.context.clone(), rules, Backend::Bpf), member.places())
}
