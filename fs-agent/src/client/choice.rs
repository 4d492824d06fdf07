//! What `--backend auto` does when the daemon does not confine a run.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

use super::confined::SILENCE_MAX;
use super::enclosing::is_in_daemons_cgroup;
use super::{ClientError, Confined, ask_briefly};
use crate::confinement::Terms;
use crate::events::Context;
use crate::launch::describe;
use crate::layout::Layout;
use crate::observation::Backend;
use crate::protocol::{self, CONFIG_PATH, Code, Failure, Request, Status};

/// How long a run that can do without the daemon waits for a silent one.
pub(super) const BRIEF_SILENCE: Duration = Duration::from_millis(1500);

/// Whether the operator has set `require_bpf`, for the daemon that last ran or in its settings.
pub fn is_bpf_required() -> bool {
    #[derive(Deserialize)]
    struct Settings {
        require_bpf: bool,
    }
    let in_settings = || {
        let text = std::fs::read_to_string(CONFIG_PATH).unwrap_or_default();
        toml::from_str(&text).is_ok_and(|Settings { require_bpf }| require_bpf)
    };
    // The settings are closed to a run, which would be refused.
    is_marked() || Path::new(CONFIG_PATH).exists() && !is_in_daemons_cgroup() && in_settings()
}

fn is_marked() -> bool {
    protocol::bpf_marker(&protocol::socket()).exists()
}

impl Confined {
    /// As [`Self::enter`], if there is a daemon. `None` means that Landlock is
    /// to enforce. Unless that is the host's usual backend, the user has been told why.
    ///
    /// # Errors
    /// If the daemon does not confine this process and the operator requires BPF-LSM.
    pub fn try_enter(
        terms: &Terms,
        layout: &Layout,
        context: &Context,
        changes: bool,
    ) -> Result<Option<Self>, ClientError> {
        if !protocol::socket().exists() && !is_bpf_required() {
            return Ok(None);
        }
        let silence = if is_marked() { SILENCE_MAX } else { BRIEF_SILENCE };
        match Self::enter_within(terms, layout, context, changes, silence) {
            Ok(confined) => Ok(Some(confined)),
            Err(error) if is_bpf_required() => Err(ClientError::Required(error.into())),
            Err(ClientError::Refused(Failure { code: Code::Unsupported, .. })) => Ok(None),
            Err(error) => {
                announce_landlock(&error);
                Ok(None)
            }
        }
    }
}

/// Whether there is a daemon that enforces with BPF-LSM. If one fails to say, the user is told.
pub fn offers_bpf() -> bool {
    let socket = protocol::socket();
    socket.exists()
        && ask_briefly::<Status>(&socket, &Request::Status)
            .inspect_err(announce_landlock)
            .is_ok_and(|status| status.backend == Backend::Bpf)
}

fn announce_landlock(error: &ClientError) {
    eprintln!(
        "fs-agent: using Landlock: {}; check the daemon with `fs-agent doctor`, or pass \
         --backend landlock",
        describe(error)
    );
}
