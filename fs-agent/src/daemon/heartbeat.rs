//! Shows a launcher that the daemon is working on its request, and has not been stopped.

use std::pin::pin;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::net::UnixStream;
use tokio::time::timeout;

const PERIOD: Duration = Duration::from_millis(200);
/// Work that takes a minute is taken to hang, and the launcher is left to give up.
const BEATS_MAX: u32 = 300;

/// Whether the request that begins with `bytes` asks for heartbeats.
pub fn is_asked(bytes: &[u8]) -> bool {
    bytes.starts_with(b" ")
}

/// The same for a request that has not been read yet.
pub fn is_asked_next(stream: &UnixStream) -> bool {
    let mut first = [0];
    recv(stream, &mut first, RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok() && is_asked(&first)
}

/// Waits for `work`, and meanwhile sends spaces if they are wanted. No line may be half sent.
pub async fn during<T>(
    stream: &UnixStream,
    is_wanted: impl Fn() -> bool,
    work: impl Future<Output = T>,
) -> T {
    let mut work = pin!(work);
    for _ in 0..BEATS_MAX {
        match timeout(PERIOD, &mut work).await {
            Ok(result) => return result,
            Err(_) if is_wanted() => {
                _ = send(stream, b" ", SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            Err(_) => {}
        }
    }
    work.await
}

/// Whether the client has closed the connection, and not only its own direction.
pub fn has_hung_up(stream: &UnixStream) -> bool {
    let mut watched = [PollFd::new(stream, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
