//! One request to Temporality's Journal, and what its answer means.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use serde::Deserialize;
use ureq::http::{HeaderValue, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use super::pace::Pace;
use super::{JournalConfig, PipelineError};

/// The Journal's 1 MiB, less the wrapper and the commas.
pub(super) const BYTES_MAX: usize = (1 << 20) - 256;
const ROUTE: &str = "/v1/observations/events";
/// A request that fails only after this long may have been cut off for its duration.
const SLOW: Duration = Duration::from_secs(1);

/// What became of one event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Stored,
    /// The Journal may take it later.
    PutOff(String),
    /// It will never be taken.
    Rejected(String),
}

pub(super) enum Answer {
    /// A fate for each event, in order.
    Each(Vec<Fate>),
    /// The token is not good for some project of the batch.
    Forbidden(String),
    /// Some event of the batch is called invalid or too large, rightly or not.
    Invalid(String),
}

/// A failure that says nothing about the events, which must all be sent again.
#[derive(Debug, thiserror::Error)]
pub(super) enum Outage {
    #[error(transparent)]
    Transport(#[from] ureq::Error),
    #[error("it answered with status {0}")]
    Status(u16),
    #[error("its answer with status {0} is not the Journal's")]
    Unexpected(u16),
    #[error("cannot read the token in {0:?}: {1}")]
    Token(PathBuf, io::Error),
}

#[derive(Deserialize)]
struct Body {
    #[serde(default)]
    results: Vec<Item>,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Item {
    status: String,
    #[serde(default)]
    error: String,
}

pub(super) struct Journal {
    agent: ureq::Agent,
    url: Uri,
    token_file: Option<PathBuf>,
    authorization: Option<HeaderValue>,
    pace: Pace,
}

impl Journal {
    pub(super) fn new(config: JournalConfig) -> Result<Self, PipelineError> {
        let base = config.url.trim().trim_end_matches('/');
        let url = format!("{}{ROUTE}", base.strip_suffix(ROUTE).unwrap_or(base)).parse::<Uri>();
        let url = url.ok().filter(|url| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.path().ends_with(ROUTE)
        });
        let roots = match config.ca_file {
            Some(path) => roots(&path).map_err(|error| PipelineError::Certificates(path, error))?,
            None => RootCerts::PlatformVerifier,
        };
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(roots);
        // The token goes to the configured address and nowhere else.
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("fs-agent/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build());
        Ok(Self {
            agent: agent.build().into(),
            url: url.ok_or(PipelineError::Url(config.url))?,
            token_file: config.token_file,
            authorization: None,
            pace: Pace::new(Duration::from_secs(config.timeout_seconds.get().into())),
        })
    }

    /// How many events the next request should have at most.
    pub(super) fn events_max(&self) -> usize {
        self.pace.events
    }

    /// Posts `events`, which are JSON and within the limits.
    pub(super) fn post(&mut self, events: &[&[u8]]) -> Result<Answer, Outage> {
        let start = Instant::now();
        let answer = self.exchange(events);
        match &answer {
            Ok(_) => self.pace.answered(start.elapsed()),
            Err(Outage::Transport(ureq::Error::Timeout(_)) | Outage::Status(408 | 504)) => {
                self.pace.slow_down();
            }
            Err(_) if start.elapsed() >= SLOW => self.pace.slow_down(),
            Err(_) => {}
        }
        answer
    }

    fn exchange(&mut self, events: &[&[u8]]) -> Result<Answer, Outage> {
        if let (None, Some(path)) = (&self.authorization, &self.token_file) {
            self.authorization =
                bearer(path).map_err(|error| Outage::Token(path.clone(), error))?;
        }
        let request = self.agent.post(&self.url).config().timeout_global(Some(self.pace.timeout));
        let mut request = request.build().content_type("application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let mut response =
            request.send([br#"{"events":["#, &events.join(&b',')[..], b"]}"].concat())?;
        let status = response.status().as_u16();
        if matches!(status, 401 | 403) {
            self.authorization = None;
        }
        let body = serde_json::from_slice::<Body>(&response.body_mut().read_to_vec()?).ok();
        // A proxy, or TLS on a plain port, gives 400 too, and halving the batch would not help.
        match (status, body) {
            (200 | 207, Some(body)) if body.results.len() == events.len() => {
                Ok(Answer::Each(body.results.into_iter().map(fate).collect()))
            }
            (400 | 422, Some(Body { error: Some(error), .. })) => Ok(Answer::Invalid(error)),
            (403, Some(Body { error: Some(error), .. })) => Ok(Answer::Forbidden(error)),
            (413, _) => Ok(Answer::Invalid("too large for a proxy".into())),
            (200 | 207 | 400 | 403 | 422, _) => Err(Outage::Unexpected(status)),
            _ => Err(Outage::Status(status)),
        }
    }
}

fn fate(item: Item) -> Fate {
    match item.status.as_str() {
        "accepted" | "repeated" => Fate::Stored,
        _ if item.error.contains("already exists with different content") => {
            Fate::Rejected(item.error)
        }
        _ => Fate::PutOff(item.error),
    }
}

/// An empty file stands for a Journal that has no tokens yet.
fn bearer(path: &Path) -> io::Result<Option<HeaderValue>> {
    let text = fs::read_to_string(path)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| io::Error::other("it must be a single line"))?;
    value.set_sensitive(true);
    Ok((!token.is_empty()).then_some(value))
}

fn roots(path: &Path) -> io::Result<RootCerts> {
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(&fs::read(path)?) {
        if let PemItem::Certificate(certificate) = item.map_err(ureq::Error::into_io)? {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() {
        return Err(io::Error::other("it holds no PEM certificate"));
    }
    Ok(certificates.into())
}
