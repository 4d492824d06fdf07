//! Giving up whatever could lift a policy.

use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_no_new_privs,
};

use super::LaunchError;

/// Sets `no_new_privs` and drops every capability of the calling thread, for good. Root keeps its
/// user id, and with it only the rights of an owner.
///
/// # Errors
/// If the kernel refuses either.
pub fn drop_privileges() -> Result<(), LaunchError> {
    drop_all().map_err(|error| LaunchError::Privileges(error.into()))
}

fn drop_all() -> Result<(), Errno> {
    if capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        for bit in 0..u64::BITS {
            match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
                Err(Errno::INVAL) => break,
                other => other?,
            }
        }
    }
    drop_capabilities()
}

/// The same for a thread that will run no program, whose bounding set may stay.
pub(crate) fn drop_capabilities() -> Result<(), Errno> {
    // This alone keeps `execve` from handing root its capabilities back.
    set_no_new_privs(true)?;
    // The ambient set empties along with the permitted one.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}
