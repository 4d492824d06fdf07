//! Threads for the work that blocks. Tokio's own panic when the system has none to give.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::lock;
use crate::protocol::{Code, Failure};

/// More threads than this end once they have nothing to do.
const IDLE_MAX: usize = 8;

type Job = Box<dyn FnOnce() + Send>;

static IDLE: Mutex<Vec<Sender<Job>>> = Mutex::new(Vec::new());
/// Held for reading by each job.
static WORKING: RwLock<()> = RwLock::new(());

/// Does `work` on another thread. If none can be started, it is done here while others wait.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    let (sender, receiver) = oneshot::channel();
    let job: Job = Box::new(move || {
        let _working = WORKING.read();
        _ = catch_unwind(AssertUnwindSafe(work)).map(|result| sender.send(result));
    });
    let idle = lock(&IDLE).pop();
    match idle.or_else(start) {
        Some(worker) => worker.send(job).unwrap_or_else(|unsent| unsent.0()),
        None => job(),
    }
    receiver.await.map_err(|_| Code::Internal.saying("the daemon panicked; see its log"))
}

fn start() -> Option<Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let own = sender.clone();
    let work = move || {
        for job in jobs {
            job();
            let mut idle = lock(&IDLE);
            if idle.len() >= IDLE_MAX {
                return;
            }
            idle.push(own.clone());
        }
    };
    std::thread::Builder::new().name("worker".into()).spawn(work).ok().map(|_| sender)
}

/// Waits for at most `limit` until no job is being done.
pub fn wait(limit: Duration) {
    let start = Instant::now();
    while WORKING.try_write().is_err() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(10));
    }
}
