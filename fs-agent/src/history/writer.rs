//! Writes a new pack from part of an old one, or from loose objects.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use gix_hash::ObjectId;
use gix_object::Kind;
use gix_pack::data::Entry;
use gix_pack::data::entry::Header;
use gix_zlib::Compression;
use gix_zlib::stream::deflate;

use super::disk::{Tail, malformed, too_large};
use super::folder::{Draft, PackFolder};
use super::objects::{Loose, Objects};
use super::pack::SIGNATURE;
use super::progress::Progress;
use super::table::Table;
use crate::events::Label;

const BUFFER: usize = 256 << 10;

/// A pack that is whole and on disk, but that git does not see yet.
pub(super) struct NewPack<'a> {
    folder: &'a PackFolder,
    like: Metadata,
    checksum: ObjectId,
    /// By extension, in the order in which they are published. Git looks for the `.idx` file.
    files: Vec<(&'static str, Draft<'a>)>,
}

impl<'a> NewPack<'a> {
    /// The objects of `table` that are `chosen`, by row. An entry is copied as it is stored, unless
    /// it is a delta against one that is left out.
    pub(super) fn from_pack(
        folder: &'a PackFolder,
        objects: &mut Objects,
        table: &Table,
        chosen: &[bool],
        progress: &mut Progress,
    ) -> io::Result<Self> {
        let like = table.data.metadata()?;
        let draft = folder.draft(&like)?;
        let mut output = Output::new(&draft, chosen.iter().filter(|&&it| it).count())?;
        let mut offsets = vec![0; chosen.len()];
        let ends = table.in_order().skip(1).map(|row| row.offset).chain([table.end]);
        for (&number, end) in table.order.iter().zip(ends).filter(|(n, _)| chosen[**n as usize]) {
            let row = &table.rows[number as usize];
            progress.count("copying git's objects", output.rows.len(), output.count);
            offsets[number as usize] = output.offset;
            if row.base.is_some_and(|base| !chosen[base as usize]) {
                let bytes = objects.read(&row.id, Kind::Blob)?;
                output.blob(row.id, bytes.len() as u64, &mut &bytes[..])?;
                continue;
            }
            let stored = Checked::new(Tail(&table.data, row.offset).take(end - row.offset));
            let room = usize::try_from(end - row.offset).map_or(BUFFER, |size| size.min(BUFFER));
            let mut stored = BufReader::with_capacity(room, stored);
            let entry = Entry::from_read(&mut stored, row.offset, row.id.as_bytes().len())?;
            let header = match (entry.header, row.base) {
                (Header::OfsDelta { .. }, Some(base)) => {
                    Header::OfsDelta { base_distance: output.offset - offsets[base as usize] }
                }
                (header, _) => header,
            };
            output.entry(row.id, header, entry.decompressed_size, |output| {
                std::io::copy(&mut stored, output).map(drop)
            })?;
            if stored.into_inner().crc.finalize() != row.crc {
                return Err(malformed("a pack is damaged"));
            }
        }
        let rows = output.finish()?;
        Self::seal(folder, like, draft, rows)
    }

    /// The loose blobs `ids`, of which there is at least one, of the store `store`.
    pub(super) fn from_loose(
        folder: &'a PackFolder,
        store: &File,
        ids: &[ObjectId],
    ) -> io::Result<Self> {
        let like = super::listing::loose_file(store, &ids[0])?.metadata()?;
        let draft = folder.draft(&like)?;
        let mut output = Output::new(&draft, ids.len())?;
        for id in ids {
            let mut loose = Loose::open(super::listing::loose_file(store, id)?)?;
            output.blob(*id, loose.size, &mut loose)?;
        }
        let rows = output.finish()?;
        Self::seal(folder, like, draft, rows)
    }

    /// Ends the pack with its checksum, and writes its index.
    fn seal(
        folder: &'a PackFolder,
        like: Metadata,
        pack: Draft<'a>,
        mut rows: Vec<(ObjectId, u32, u64)>,
    ) -> io::Result<Self> {
        let hash = rows.first().ok_or_else(|| malformed("a pack is empty"))?.0.kind();
        let checksum = append_checksum(&pack, hash)?;
        rows.sort_unstable();
        let index = folder.draft(&like)?;
        let mut output = BufWriter::with_capacity(BUFFER, &index);
        output.write_all(&SIGNATURE)?;
        for byte in 0..=u8::MAX {
            output.write_all(&be32(rows.partition_point(|row| row.0.first_byte() <= byte))?)?;
        }
        rows.iter().try_for_each(|row| output.write_all(row.0.as_bytes()))?;
        rows.iter().try_for_each(|row| output.write_all(&row.1.to_be_bytes()))?;
        let mut large = Vec::new();
        for &(.., offset) in &rows {
            if let Ok(small) = i32::try_from(offset) {
                output.write_all(&small.to_be_bytes())?;
            } else {
                output.write_all(&be32(1 << 31 | (large.len() / 8))?)?;
                large.extend(offset.to_be_bytes());
            }
        }
        output.write_all(&large)?;
        output.write_all(checksum.as_bytes())?;
        output.into_inner().map_err(io::IntoInnerError::into_error)?;
        append_checksum(&index, hash)?;
        Ok(Self { folder, like, checksum, files: vec![("pack", pack), ("idx", index)] })
    }

    /// Adds a file that goes with the pack.
    pub(super) fn add(&mut self, extension: &'static str, bytes: &[u8]) -> io::Result<()> {
        let draft = self.folder.draft(&self.like)?;
        (&draft).write_all(bytes)?;
        draft.sync()?;
        self.files.insert(0, (extension, draft));
        Ok(())
    }

    /// Gives the pack what git keeps beside the one whose index is at `old`, and of which it holds
    /// the `chosen` rows. Reverse indexes and bitmaps only save time, and `git gc` makes them again.
    pub(super) fn succeed(
        &mut self,
        objects: &Objects,
        old: &Path,
        chosen: &[bool],
    ) -> io::Result<()> {
        let beside = |extension| objects.disk.read(&old.with_extension(extension));
        // An unreachable object expires by the time of its pack, or by its own in a cruft pack.
        if let Some((_, pack)) = self.files.iter().find(|(extension, _)| *extension == "pack") {
            _ = pack.file.set_modified(self.like.modified()?);
        }
        if let Some(times) = beside("mtimes")? {
            let damaged = || malformed("the times of a cruft pack are damaged");
            let (start, times) = times.split_at_checked(12).ok_or_else(damaged)?;
            let times = times.get(..4 * chosen.len()).ok_or_else(damaged)?.chunks(4);
            let mut bytes = start.to_vec();
            bytes.extend(times.zip(chosen).filter(|(_, kept)| **kept).flat_map(|(time, _)| time));
            bytes.extend(self.checksum.as_bytes());
            let checksum = hash_of(self.checksum.kind(), &[], &mut &bytes[..])?;
            self.add("mtimes", &[&bytes, checksum.as_bytes()].concat())?;
        }
        for extension in ["keep", "promisor"] {
            if let Some(bytes) = beside(extension)? {
                self.add(extension, &bytes)?;
            }
        }
        Ok(())
    }

    /// Lets git see it, under a name between `prefix` and `suffix`. Returns the path of its index.
    pub(super) fn publish(self, prefix: &str, suffix: &str) -> io::Result<PathBuf> {
        // Not the checksum alone, as git has it: an earlier pack may have had the same contents,
        // and a `git gc` that is running may be about to remove that one by its name.
        let salt = Label::random();
        let name =
            hash_of(self.checksum.kind(), salt.as_str().as_bytes(), &mut self.checksum.as_bytes())?;
        let stem = format!("{prefix}{name}{suffix}");
        for (extension, draft) in self.files {
            draft.publish(&format!("{stem}.{extension}"))?;
        }
        self.folder.sync()?;
        Ok(self.folder.path.join(stem + ".idx"))
    }
}

/// The entries of a pack as they are written.
struct Output<'a> {
    file: BufWriter<&'a Draft<'a>>,
    count: usize,
    offset: u64,
    crc: crc32fast::Hasher,
    /// The id, the CRC and the offset of each entry.
    rows: Vec<(ObjectId, u32, u64)>,
}

impl<'a> Output<'a> {
    fn new(draft: &'a Draft<'a>, count: usize) -> io::Result<Self> {
        let (file, crc) = (BufWriter::with_capacity(BUFFER, draft), crc32fast::Hasher::new());
        let mut output = Self { file, count, offset: 0, crc, rows: Vec::with_capacity(count) };
        output.write_all(&[*b"PACK", be32(2)?, be32(count)?].concat())?;
        Ok(output)
    }

    fn entry(
        &mut self,
        id: ObjectId,
        header: Header,
        size: u64,
        body: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let offset = self.offset;
        self.crc.reset();
        header.write_to(size, self)?;
        body(self)?;
        self.rows.push((id, self.crc.clone().finalize(), offset));
        Ok(())
    }

    /// Stores a whole blob, which is checked against its id on the way.
    fn blob(&mut self, id: ObjectId, size: u64, contents: &mut impl Read) -> io::Result<()> {
        self.entry(id, Header::Blob, size, |output| {
            let compressed = deflate::Write::new(output, Compression::DEFAULT);
            let mut hashed = gix_hash::io::Write::new(compressed, id.kind());
            hashed.hash.update(&gix_object::encode::loose_header(Kind::Blob, size));
            io::copy(&mut contents.take(size), &mut hashed)?;
            hashed.flush()?;
            let is_whole = hashed.hash.try_finalize().is_ok_and(|actual| actual == id);
            is_whole.then_some(()).ok_or_else(|| malformed("an object is not what its id says"))
        })
    }

    fn finish(mut self) -> io::Result<Vec<(ObjectId, u32, u64)>> {
        self.file.flush().map(|()| self.rows)
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.crc.update(bytes);
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    /// The end of each compressed stream calls this, and is no reason for a system call.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps the CRC of what is read.
struct Checked<R> {
    input: R,
    crc: crc32fast::Hasher,
}

impl<R> Checked<R> {
    fn new(input: R) -> Self {
        Self { input, crc: crc32fast::Hasher::new() }
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|&count| self.crc.update(&buffer[..count]))
    }
}

/// Ends a file with the hash of all that it holds, and waits for the disk.
fn append_checksum(mut draft: &Draft, hash: gix_hash::Kind) -> io::Result<ObjectId> {
    let checksum = hash_of(hash, &[], &mut BufReader::with_capacity(BUFFER, Tail(&draft.file, 0)))?;
    draft.write_all(checksum.as_bytes())?;
    draft.sync().map(|()| checksum)
}

/// The hash of `start` and then all of `rest`.
pub(super) fn hash_of(
    hash: gix_hash::Kind,
    start: &[u8],
    rest: &mut impl Read,
) -> io::Result<ObjectId> {
    let mut hashed = gix_hash::io::Write::new(io::sink(), hash);
    hashed.hash.update(start);
    io::copy(rest, &mut hashed)?;
    hashed.hash.try_finalize().map_err(|_| malformed("a file is made to collide with another"))
}

fn be32(number: usize) -> io::Result<[u8; 4]> {
    u32::try_from(number).map(u32::to_be_bytes).map_err(|_| too_large("a pack is too large"))
}
