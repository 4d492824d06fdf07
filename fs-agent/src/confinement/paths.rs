//! Absolute paths as bytes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::BString;
use sha2::{Digest, Sha256};

use crate::layout::{Layout, Place, below};
use crate::policy::Pattern;

pub(super) fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(super) fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub(super) fn workspace(layout: &Layout) -> &[u8] {
    bytes(layout.workspace())
}

pub(super) fn join(folder: &[u8], rest: impl AsRef<[u8]>) -> BString {
    [folder.strip_suffix(b"/").unwrap_or(folder), b"/", rest.as_ref()].concat().into()
}

/// Whether `path` is `folder` or lies beneath it.
pub(super) fn holds(folder: &[u8], path: &[u8]) -> bool {
    below(folder, path).is_some()
}

/// The pattern for exactly `place`.
pub(super) fn literal(place: &Place) -> Pattern {
    let (Place::Workspace(path) | Place::Host(path)) = place;
    Pattern::literal(path)
}

/// A file name that stands for `content`: its SHA-256, in hex.
pub(super) fn digest(content: &[u8]) -> String {
    faster_hex::hex_string(&Sha256::digest(content))
}
