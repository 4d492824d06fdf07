//! Reads the ring buffer.
//!
//! aya's reader frees each record as it is read. This one frees them when told to, so that what a
//! crash keeps from reaching the log is still there for the next daemon.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, SystemTime};

use aya::maps::{Map, MapData};
use bstr::ByteSlice;
use bytemuck::Zeroable;
use fs_common::maps::RING_BYTES;
use fs_common::record::{Head, PathHead};
use fs_common::rules::{Operation, Reason, Side};
use rustix::time::{ClockId, clock_gettime};

use super::{Serial, StartError};
use crate::layout::Place;
use crate::observation::{Attempt, Observation};
use crate::sys::mapping::Mapping;

const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;
const HEADER_BYTES: usize = 8;

/// The ring, and how far it has been read. Positions count bytes since the ring was made.
pub struct Ring {
    map: MapData,
    consumer: Mapping,
    /// A page with the producer's position, then the data.
    producer: Mapping,
    position: u64,
    names: Vec<u32>,
    /// When `CLOCK_BOOTTIME` was zero.
    boot: SystemTime,
}

/// One record, before its anchors are looked up.
pub struct Record<'a> {
    head: Head,
    names: &'a [u8],
    at: SystemTime,
}

impl Ring {
    pub(super) fn new(map: Map) -> Result<Self, StartError> {
        let Map::RingBuf(map) = map else { return Err(StartError::Object("ring buffer")) };
        let page = rustix::param::page_size();
        let consumer = Mapping::new(map.fd().as_fd(), 0, page, true)?;
        let producer = Mapping::new(map.fd().as_fd(), page, page + RING_BYTES as usize, false)?;
        let position = consumer.long(0).load(Ordering::Acquire);
        Ok(Self { map, consumer, producer, position, names: Vec::new(), boot: boot_time() })
    }

    /// The end of the last record read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The end of the last record begun.
    pub fn end(&self) -> u64 {
        let end = self.producer.long(0).load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        end
    }

    /// The bytes that have not been freed.
    pub fn waiting(&self) -> u64 {
        self.end() - self.consumer.long(0).load(Ordering::Acquire)
    }

    /// Gives the records before `position` back to the kernel, read or not.
    pub fn free_to(&mut self, position: u64) {
        if position <= self.end() {
            self.consumer.long(0).fetch_max(position, Ordering::SeqCst);
            self.position = self.position.max(position);
        }
        // The wall clock can be set.
        self.boot = boot_time();
    }

    /// The next complete record.
    pub fn read(&mut self) -> Option<Record<'_>> {
        let start = loop {
            if self.position == self.end() {
                return None;
            }
            let start = self.position;
            let header = self.producer.word(Self::offset(start)).load(Ordering::Relaxed);
            fence(Ordering::Acquire);
            if header & BUSY != 0 {
                return None;
            }
            self.position +=
                (u64::from(header & !DISCARDED) + HEADER_BYTES as u64).next_multiple_of(8);
            if header & DISCARDED == 0 {
                break start + HEADER_BYTES as u64;
            }
        };
        let (mut head, mut names) = ([Head::zeroed()], std::mem::take(&mut self.names));
        self.copy(start, bytemuck::cast_slice_mut(&mut head));
        let [head] = head;
        names.resize(head.source.end.max(head.target.end).div_ceil(4) as usize, 0);
        self.copy(start + size_of::<Head>() as u64, &mut names);
        self.names = names;
        let at = self.boot + Duration::from_nanos(head.time);
        Some(Record { head, names: bytemuck::cast_slice(&self.names), at })
    }

    /// Goes back to `position`, which it has had since the last [`Self::free_to`].
    pub fn rewind(&mut self, position: u64) {
        self.position = position;
    }

    /// Fills `words` from `position` on, round the end of the ring.
    fn copy(&self, position: u64, words: &mut [u32]) {
        let room = (Self::offset(0) + RING_BYTES as usize - Self::offset(position)) / 4;
        let (before, after) = words.split_at_mut(room.min(words.len()));
        self.producer.read_into(Self::offset(position), before);
        self.producer.read_into(Self::offset(0), after);
    }

    fn offset(position: u64) -> usize {
        rustix::param::page_size() + usize::try_from(position % u64::from(RING_BYTES)).unwrap_or(0)
    }
}

impl AsFd for Ring {
    /// Readable while any record has not been freed.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }
}

fn boot_time() -> SystemTime {
    SystemTime::now() - Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl Record<'_> {
    /// The scope that wrote it.
    pub fn serial(&self) -> Serial {
        self.head.serial
    }

    /// Whether it is a refusal, not a change.
    pub fn is_refusal(&self) -> bool {
        self.head.reason != fs_common::record::ALLOWED
    }

    /// What it says, given the scope's anchors. `None` if a later build's program wrote it.
    pub fn observation(&self, anchors: &[Place]) -> Option<Observation> {
        let head = &self.head;
        let place = |start: u32, path: PathHead| {
            let names = self.names.get(start as usize..path.end as usize)?;
            let names: Vec<_> = names.rsplit_str("/").filter(|name| !name.is_empty()).collect();
            Some(anchors.get(path.anchor as usize)?.join(&names.join(&b'/')))
        };
        let side = if head.target_at_fault == 0 { Side::Source } else { Side::Target };
        let refusal =
            if self.is_refusal() { Some((Reason::from_code(head.reason)?, side)) } else { None };
        let attempt = Attempt {
            operation: Operation::from_code(head.operation)?,
            path: place(0, head.source),
            target: place(head.source.end, head.target),
            refusal,
            program: head.program.split_str("\0").next()?.into(),
        };
        Some(Observation { attempt, pid: head.pid, at: self.at })
    }
}

#[cfg(test)]
mod tests {
    use fs_common::record::NO_PATH;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn names_are_put_back_in_order_below_their_anchors() {
        let head = Head {
            serial: 1,
            time: 0,
            pid: 7,
            operation: Operation::Rename as u8,
            reason: Reason::Policy as u8,
            target_at_fault: 1,
            program: *b"mv\0 leftover    ",
            source: PathHead { anchor: 1, end: 7 },
            target: PathHead { anchor: 0, end: 9 },
        };
        let anchors = [Place::Host("/".into()), Place::Workspace("".into())];
        let read = |head| {
            Record { head, names: b"\xff\n/src/x/junk", at: SystemTime::UNIX_EPOCH }
                .observation(&anchors)
        };
        let expected = Attempt {
            operation: Operation::Rename,
            path: Some(Place::Workspace(b"src/\xff\n".into())),
            target: Some(Place::Host("/x".into())),
            refusal: Some((Reason::Policy, Side::Target)),
            program: "mv".into(),
        };
        assert_eq!(read(head).unwrap().attempt, expected);
        let pathless = Head { target: PathHead { anchor: NO_PATH, end: 7 }, ..head };
        assert_eq!(read(pathless).unwrap().attempt.target, None);
    }

    proptest::proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn any_record_names_only_paths_below_its_anchor(
            ends in proptest::array::uniform2(0..12_u32),
            codes in proptest::array::uniform2(0..32_u8),
            names in "[a/]{0,10}",
        ) {
            let [source, target] = ends.map(|end| PathHead { anchor: 0, end });
            let head = Head { operation: codes[0], reason: codes[1], source, target, ..Head::zeroed() };
            let record = Record { head, names: names.as_bytes(), at: SystemTime::UNIX_EPOCH };
            let attempt = record.observation(&[Place::Host("/w".into())]).map(|it| it.attempt);
            for place in attempt.into_iter().flat_map(|it| [it.path, it.target]).flatten() {
                assert!(crate::layout::below(b"/w", place.path()).is_some(), "{place:?}");
            }
        }
    }
}
