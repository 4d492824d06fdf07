//! Serves the metrics to Prometheus.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::service::Service;
use super::workers::blocking;

const SCRAPES_MAX: usize = 16;
const REQUEST_MAX: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, service: Arc<Service>) {
    let turns = Arc::new(Semaphore::new(SCRAPES_MAX));
    while let Ok(turn) = Arc::clone(&turns).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(PATIENCE).await;
            continue;
        };
        let answer = timeout(PATIENCE, answer(stream, Arc::clone(&service)));
        tokio::spawn(async move { drop((answer.await, turn)) });
    }
}

/// Every request gets the same page.
async fn answer(mut stream: TcpStream, service: Arc<Service>) -> std::io::Result<()> {
    let mut head = BufReader::new((&mut stream).take(REQUEST_MAX)).lines();
    while head.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let page = blocking(move || service.metrics()).await.map_err(std::io::Error::other)?;
    let head = format!(
        "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\n\r\n",
        page.len()
    );
    stream.write_all((head + &page).as_bytes()).await
}
