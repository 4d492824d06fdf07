//! A stand-in for Temporality's Journal, on the loopback address. It holds a sender to the real
//! one's contract, and can be made to fail.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use rustls::pki_types::PrivateKeyDer;
use serde::Deserialize;
use serde_json::{Map, Value, json};

const BODY_MAX: usize = 1 << 20;
const BATCH_MAX: usize = 100;
const PATIENCE: Duration = Duration::from_mins(2);

/// A way for the Journal to be out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// It closes the connection and stores nothing.
    HangUp,
    /// It stores the events, then closes the connection without an answer.
    AnswerLost,
    /// It takes every batch for malformed, as after a change of its schema.
    Mismatch,
    /// A proxy answers with this status and a page of its own.
    Proxy(u16),
    /// It refuses this many more requests with this status, and then works again.
    Spell(u16, usize),
    /// A proxy answers with this status to a request of more than this many bytes.
    SizeLimit(u16, usize),
    /// It stores the events, and answers only after this long.
    Slow(Duration),
}

/// What the Journal holds and how it behaves.
#[derive(Debug, Default)]
pub struct State {
    /// The stored events, in order of arrival.
    pub events: Vec<Value>,
    /// The status of every request so far; 0 where it got no answer.
    pub statuses: Vec<u16>,
    /// How many events came again with the same content.
    pub repeated: usize,
    /// The projects that each token may write, or `*`. With no tokens, none is needed.
    pub tokens: HashMap<String, Vec<String>>,
    /// What is wrong at the moment.
    pub outage: Option<Outage>,
    /// An event whose data holds this text gets `storage error`.
    pub unstorable: Option<String>,
    by_key: HashMap<(String, String), usize>,
}

impl State {
    /// The sum of `data.count` over the stored events of type `kind`.
    pub fn count(&self, kind: &str) -> u64 {
        let events = self.events.iter().filter(|event| event["type"] == kind);
        events.map(|event| event["data"]["count"].as_u64().expect("a count")).sum()
    }
}

/// A running server. It lasts as long as the process.
pub struct Journal {
    url: String,
    certificate: Option<String>,
    shared: Arc<(Mutex<State>, Condvar)>,
}

impl Journal {
    /// Serves HTTP on a free port.
    pub fn start() -> Self {
        Self::serve(None)
    }

    /// Serves HTTPS on a free port, with a new self-signed [`Self::certificate`].
    pub fn start_tls() -> Self {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        #[expect(deprecated, reason = "the provider that the client under test has")]
        let provider = rustls::crypto::ring::default_provider();
        let config = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key)
            .unwrap();
        Self { certificate: Some(made.cert.pem()), ..Self::serve(Some(Arc::new(config))) }
    }

    /// Its address, without a path.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The PEM certificate that a client must trust.
    pub fn certificate(&self) -> &str {
        self.certificate.as_deref().expect("the Journal serves HTTPS")
    }

    /// Looks at the state, or changes it. No request is served meanwhile.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().unwrap()
    }

    /// Waits for a request after which `done` holds, unless it holds already.
    #[track_caller]
    pub fn wait_until(&self, mut done: impl FnMut(&State) -> bool) {
        let waited = self.shared.1.wait_timeout_while(self.state(), PATIENCE, |state| !done(state));
        let (state, wait) = waited.unwrap();
        let last = &state.statuses[state.statuses.len().saturating_sub(20)..];
        assert!(!wait.timed_out(), "stuck at {} events, after {last:?}", state.events.len());
    }

    fn serve(tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let journal = Self { url, certificate: None, shared: Arc::default() };
        let shared = Arc::clone(&journal.shared);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (shared, tls) = (Arc::clone(&shared), tls.clone());
                std::thread::spawn(move || {
                    let ended = match tls.map(|tls| rustls::ServerConnection::new(tls).unwrap()) {
                        Some(tls) => converse(rustls::StreamOwned::new(tls, stream), &shared),
                        None => converse(stream, &shared),
                    };
                    if ended.is_err() {
                        shared.0.lock().unwrap().statuses.push(0);
                        shared.1.notify_all();
                    }
                });
            }
        });
        journal
    }
}

fn converse(stream: impl Read + Write, shared: &(Mutex<State>, Condvar)) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    while !stream.fill_buf()?.is_empty() {
        let lines = stream.by_ref().lines();
        let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head: Vec<String> = head.collect::<io::Result<_>>()?;
        let header = |name: &str| {
            let mut headers = head.iter().filter_map(|line| line.split_once(": "));
            headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let mut body = vec![0; header("content-length").map_or(0, |size| size.parse().unwrap())];
        stream.read_exact(&mut body)?;
        let token = header("authorization").and_then(|value| value.strip_prefix("Bearer "));

        let mut state = shared.0.lock().unwrap();
        let (status, answer) = match state.outage {
            Some(Outage::HangUp) => return Err(io::ErrorKind::ConnectionAborted.into()),
            Some(Outage::Mismatch) => (400, json!({"error": "unknown field"}).to_string()),
            Some(Outage::Proxy(status)) => (status, "<html>out of order</html>".to_owned()),
            Some(Outage::Spell(status, left @ 1..)) => {
                state.outage = Some(Outage::Spell(status, left - 1));
                (status, json!({"error": "out of order"}).to_string())
            }
            Some(Outage::SizeLimit(status, bytes)) if body.len() > bytes => (status, String::new()),
            _ if head[0] != "POST /v1/observations/events HTTP/1.1" => (404, String::new()),
            _ => match state.ingest(token, &body) {
                Ok((status, answer)) => (status, answer.to_string()),
                Err((status, error)) => (status, json!({"error": error}).to_string()),
            },
        };
        if state.outage == Some(Outage::AnswerLost) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        state.statuses.push(status);
        let outage = state.outage;
        drop(state);
        shared.1.notify_all();
        if let Some(Outage::Slow(time)) = outage {
            std::thread::sleep(time);
        }
        let response =
            format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{answer}", answer.len());
        stream.get_mut().write_all(response.as_bytes())?;
        stream.get_mut().flush()?;
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    events: Vec<Value>,
}

/// The keys that each part of an event may have. Any other fails the whole batch.
const KEYS: [(&str, &[&str]); 4] = [
    ("", &["schema", "event_id", "occurred_at", "source", "context", "type", "data", "evidence"]),
    ("/source", &["id", "integration", "version"]),
    ("/context", &["project", "run", "task", "actor", "parent_event_id"]),
    ("/context/actor", &["id", "type"]),
];

impl State {
    fn ingest(&mut self, token: Option<&str>, body: &[u8]) -> Result<(u16, Value), (u16, String)> {
        let granted = token.and_then(|token| self.tokens.get(token));
        if granted.is_none() && !self.tokens.is_empty() {
            return Err((401, "unknown token".into()));
        }
        if body.len() > BODY_MAX {
            return Err((400, "request body too large".into()));
        }
        let Request { events } = serde_json::from_slice(body).map_err(|e| (400, e.to_string()))?;
        for (event, (part, known)) in events.iter().flat_map(|event| KEYS.map(|keys| (event, keys)))
        {
            let mut keys =
                event.pointer(part).and_then(Value::as_object).into_iter().flat_map(Map::keys);
            if let Some(key) = keys.find(|key| !known.contains(&key.as_str())) {
                return Err((400, format!("unknown field {key:?}")));
            }
        }
        if !(1..=BATCH_MAX).contains(&events.len()) {
            return Err((422, "a batch has 1 to 100 events".into()));
        }
        if let Some(index) = events.iter().position(|event| !is_valid(event)) {
            return Err((422, format!("events[{index}] is invalid")));
        }
        let may_write = |event: &Value| {
            granted
                .is_none_or(|all| all.iter().any(|p| p == "*" || event["context"]["project"] == *p))
        };
        if !events.iter().all(may_write) {
            return Err((403, "the token may not write this project".into()));
        }
        let results: Vec<Value> = events.into_iter().map(|event| self.store(event)).collect();
        let count = |status| results.iter().filter(|result| result["status"] == status).count();
        let answer = json!({"accepted": count("accepted"), "repeated": count("repeated"), "results": results});
        Ok((if count("rejected") == 0 { 200 } else { 207 }, answer))
    }

    fn store(&mut self, event: Value) -> Value {
        let key = (text(&event, "/source/id").to_owned(), text(&event, "/event_id").to_owned());
        let mut result = json!({"source_id": key.0, "event_id": key.1, "status": "rejected"});
        let is_unstorable = |text: &str| {
            text.contains('\0')
                || self.unstorable.as_ref().is_some_and(|marker| text.contains(marker))
        };
        // The real store keeps microseconds, so a finer time never equals its own repeat.
        let fraction = text(&event, "/occurred_at").split_once('.').map_or("", |(_, rest)| rest);
        let is_exact = fraction.bytes().take_while(u8::is_ascii_digit).count() <= 6;
        match self.by_key.get(&key) {
            _ if any_string(&event["data"], &is_unstorable) => {
                result["error"] = "storage error".into();
            }
            Some(&at) if is_exact && self.events[at] == event => {
                self.repeated += 1;
                result["status"] = "repeated".into();
            }
            Some(_) => result["error"] = "event already exists with different content".into(),
            None => {
                self.by_key.insert(key, self.events.len());
                self.events.push(event);
                result["status"] = "accepted".into();
            }
        }
        result
    }
}

fn is_valid(event: &Value) -> bool {
    let required = ["/event_id", "/source/id", "/source/integration", "/type"];
    event["schema"] == "temporality.event/1"
        && required.iter().all(|key| !text(event, key).trim().is_empty())
        && text(event, "/occurred_at").parse::<jiff::Timestamp>().is_ok()
        && (event["data"].is_null() || event["data"].is_object())
}

fn text<'a>(event: &'a Value, pointer: &str) -> &'a str {
    event.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

fn any_string(value: &Value, holds: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => holds(text),
        Value::Array(items) => items.iter().any(|item| any_string(item, holds)),
        Value::Object(fields) => {
            fields.iter().any(|(key, item)| holds(key) || any_string(item, holds))
        }
        _ => false,
    }
}
