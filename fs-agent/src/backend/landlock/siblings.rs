//! The commands that the drop-in launcher has started in one container. They belong to one run, so
//! each may signal the others' processes, though each has a broker of its own.

use std::ffi::CString;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use rustix::process::Pid;

use super::call::Call;
use crate::confinement::Confinement;
use crate::sys::process::lock_limit;

/// The process name by which the brokers of a container's workspace know each other.
pub(super) fn broker_name(confinement: &Confinement) -> Option<CString> {
    if confinement.terms().governs_host() {
        return None;
    }
    let workspace = FxBuildHasher.hash_one(confinement.layout().workspace()) >> 32;
    CString::new(format!("broker-{workspace:08x}")).ok()
}

/// Whether `other` descends from such a broker. No broker or launcher does, except a nested run's
/// launcher, which its mark gives away.
pub(super) fn includes(call: &Call, other: Pid) -> bool {
    let ([mark], [ward]) = (&call.layer.marks[..], &call.layer.wards[..]) else { return false };
    let Some(name) = broker_name(ward.confinement()) else { return false };
    let procfs = &call.broker.procfs;
    let is_broker = |it| procfs.profile(it).is_ok_and(|it| it.program == name.as_bytes());
    lock_limit(other, None) == Ok(*mark) && procfs.has_ancestor(other, is_broker) == Ok(true)
}
