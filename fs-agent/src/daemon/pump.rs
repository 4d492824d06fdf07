//! The thread that keeps the ring empty.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fs_common::maps::RING_BYTES;
use rustix::event::{PollFd, PollFlags, poll};

use super::service::Service;

/// Repeats are folded for this long.
const FOLD_TIME: Duration = Duration::from_millis(250);
/// The kernel wakes nobody while records wait, so the ring is looked at this often.
const PERIOD: Duration = Duration::from_millis(5);
/// So much in the ring is sent on at once.
const CROWDED: u64 = RING_BYTES as u64 / 16;

pub fn start(service: &Arc<Service>) -> io::Result<()> {
    let ring =
        service.state().kernel.as_ref().map(|kernel| kernel.ring.as_fd().try_clone_to_owned());
    let Some(ring) = ring.transpose()? else { return Ok(()) };
    let service = Arc::downgrade(service);
    let pump = move || {
        let (mut since, mut sent) = (Instant::now(), 0);
        while let Some(service) = service.upgrade() {
            let is_idle = service.with_feed(&mut service.caught_up(), |feed, ends| {
                let position = ends.kernel.ring.position();
                if since.elapsed() >= FOLD_TIME || position - sent >= CROWDED {
                    feed.flush(ends, None);
                    (since, sent) = (Instant::now(), position);
                }
                ends.kernel.ring.waiting() == 0
            });
            drop(service);
            if is_idle == Some(true) {
                _ = poll(&mut [PollFd::new(&ring, PollFlags::IN)], None);
                since = Instant::now();
            }
            std::thread::sleep(PERIOD);
        }
    };
    std::thread::Builder::new().name("ring".into()).spawn(pump).map(drop)
}
