//! Policies from their text to their rights, with no kernel involved.

mod corpus;
mod fuzz;
mod limits;
mod properties;
mod reading;
mod reference;

use fs_agent::confinement::{Confinement, Terms};
use fs_agent::layout::Layout;
use fs_agent::policy::Policy;
use serde_json::{Value, json};

fn load(policy: &Value) -> Policy {
    Policy::from_json(&policy.to_string(), "test")
        .unwrap_or_else(|error| panic!("{error}: {policy}"))
}

/// The policy as it applies in a container with no links.
fn confine(policy: &Policy) -> Confinement {
    let terms = json!({"policy": policy, "clauses": [], "hosts": []});
    let terms: Terms = serde_json::from_value(terms).unwrap();
    Confinement::new(terms, layout()).unwrap()
}

fn layout() -> Layout {
    Layout::new("/workspace".into(), b"1 1 8:1 / / rw - ext4 /dev/sda rw\n").unwrap()
}
