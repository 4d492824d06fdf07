//! Loose objects that take the place of closed blobs for some git commands in a run.
//!
//! Git gives up at a blob that it cannot read, so one old secret would end `git log -p`. It looks in
//! an alternate store only after the real one, and does not check what it finds there against its id.
//! Git outside a run is never led to these stores, so nothing depends on them.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use gix_hash::ObjectId;
use gix_object::Kind;
use gix_zlib::Compression;
use gix_zlib::stream::deflate;

use super::disk::file_below;
use super::folder::{create_below, make_folders};
use super::listing::loose_name;

const TEXT: &[u8] = b"(fs-agent: this run may not read this file)\n";
/// Beyond these, git fails at the blob as it would without any.
const BLOBS_MAX: usize = 2000;

/// What git finds in place of a closed blob.
#[derive(Clone, Copy, Debug)]
pub enum Placeholders {
    /// A line of text, for commands that only show things.
    Text,
    /// An empty file, for commands that write. Git takes the blob to exist, as a new tree needs it
    /// to, but can never copy anything false into a file or a pack.
    Empty,
}

impl Placeholders {
    /// Their store, relative to the `objects` folder.
    pub fn folder(self) -> &'static Path {
        Path::new(match self {
            Self::Text => "info/fs-agent/text",
            Self::Empty => "info/fs-agent/empty",
        })
    }
}

/// Makes both kinds for those of `ids` that have none in `store`.
pub(super) fn make<'a>(store: &File, ids: impl Iterator<Item = &'a ObjectId>) -> io::Result<()> {
    let mut text = deflate::Write::new(Vec::new(), Compression::DEFAULT);
    text.write_all(&gix_object::encode::loose_header(Kind::Blob, TEXT.len() as u64))?;
    text.write_all(TEXT)?;
    text.flush()?;
    let text = text.into_inner();
    for id in ids.take(BLOBS_MAX) {
        for (kind, bytes) in [(Placeholders::Text, &text[..]), (Placeholders::Empty, &[])] {
            let path = kind.folder().join(loose_name(id));
            let size = file_below(store, &path)?.map(|file| file.metadata()).transpose()?;
            if size.is_none_or(|stat| stat.len() != bytes.len() as u64) {
                make_folders(store, path.parent().unwrap_or(&path))?;
                create_below(store, &path, bytes)?;
            }
        }
    }
    Ok(())
}
