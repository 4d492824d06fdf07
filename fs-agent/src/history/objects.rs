//! Reads objects, loose or packed.
//!
//! gix-odb is not used because it opens files by path and maps them: a run could point it out of a
//! container, hang it on a FIFO, or kill it by truncating a pack.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::rc::Rc;

use gix_hash::oid;
use gix_object::Kind;
use gix_pack::data::entry::Header;
use gix_zlib::Decompress;
use rustc_hash::FxHashMap;

use super::disk::{CALL, Disk, Tail, file_below, malformed, too_large};
use super::listing::loose_name;
use super::pack::{Pack, patch};
use super::repository::Store;

/// A tree of this size lists about a million files in one folder.
pub(super) const OBJECT_MAX: usize = 64 << 20;
/// Git itself makes no longer chain of deltas.
const CHAIN_MAX: usize = 4095;
const REMEMBERED_MAX: usize = 64 << 20;
/// Each pack takes two descriptors, and a neglected repository has thousands.
const OPEN_PACKS_MAX: usize = 64;

type Object = (Kind, Rc<[u8]>);

pub(super) struct Objects<'a> {
    pub(super) disk: &'a Disk<'a>,
    stores: &'a [Store],
    /// Listed on first use, largest first.
    packs: Option<Vec<Pack>>,
    unpacker: Unpacker,
}

struct Unpacker {
    zlib: Decompress,
    /// The objects that deltas were applied to, by pack and offset.
    bases: FxHashMap<(usize, u64), Object>,
    remembered: usize,
}

impl<'a> Objects<'a> {
    pub(super) fn new(disk: &'a Disk, stores: &'a [Store]) -> Self {
        let unpacker =
            Unpacker { zlib: Decompress::new(), bases: FxHashMap::default(), remembered: 0 };
        Self { disk, stores, packs: None, unpacker }
    }

    /// The object `id`. It is checked against its id, so a verdict on a commit holds for ever.
    pub(super) fn read(&mut self, id: &oid, kind: Kind) -> io::Result<Rc<[u8]>> {
        if kind == Kind::Tree && id.is_empty_tree() {
            return Ok(Rc::default());
        }
        let found = match self.packed(id)? {
            None => self.loose(id)?,
            packed => packed,
        };
        let missing = || io::Error::new(io::ErrorKind::NotFound, format!("object {id} is missing"));
        let (found_kind, bytes) = found.ok_or_else(missing)?;
        self.disk.spend(8 * CALL + bytes.len())?;
        let actual = gix_object::compute_hash(id.kind(), found_kind, &bytes);
        if found_kind != kind || actual.ok().as_deref() != Some(id) {
            return Err(malformed("an object is not what its id says"));
        }
        Ok(bytes)
    }

    /// Whether there is an object `id`.
    pub(super) fn has(&mut self, id: &oid) -> io::Result<bool> {
        for pack in listed(&mut self.packs, self.disk, self.stores)? {
            let offset = pack.offset(self.disk, id)?;
            pack.close();
            if offset.is_some() {
                return Ok(true);
            }
        }
        Ok(self.loose_file(id)?.is_some())
    }

    fn loose_file(&self, id: &oid) -> io::Result<Option<File>> {
        self.disk.spend(4 * CALL * self.stores.len())?;
        let mut files = self.stores.iter().map(|store| file_below(&store.folder, &loose_name(id)));
        files.find_map(Result::transpose).transpose()
    }

    fn loose(&mut self, id: &oid) -> io::Result<Option<Object>> {
        let Some(file) = self.loose_file(id)? else { return Ok(None) };
        let mut loose = Loose::open(file)?;
        let mut bytes = room_for(loose.size)?;
        self.disk.spend(2 * bytes.len())?;
        loose.read_exact(&mut bytes).map_err(|_| malformed("an object has the wrong size"))?;
        Ok(Some((loose.kind, bytes.into())))
    }

    fn packed(&mut self, id: &oid) -> io::Result<Option<Object>> {
        let packs = listed(&mut self.packs, self.disk, self.stores)?;
        for (number, pack) in packs.iter_mut().enumerate() {
            let object = match pack.offset(self.disk, id)? {
                Some(offset) => {
                    Some(self.unpacker.unpack(self.disk, pack, (number, offset), id)?)
                }
                None => None,
            };
            if number >= OPEN_PACKS_MAX {
                pack.close();
            }
            if object.is_some() {
                return Ok(object);
            }
        }
        Ok(None)
    }
}

impl Unpacker {
    fn unpack(
        &mut self,
        disk: &Disk,
        pack: &mut Pack,
        (number, mut offset): (usize, u64),
        id: &oid,
    ) -> io::Result<Object> {
        let mut deltas = Vec::new();
        let mut held = 0;
        let mut object = loop {
            if let Some(base) = self.bases.get(&(number, offset)) {
                break base.clone();
            }
            let (header, bytes) = self.entry(disk, pack.data(disk)?, offset, id)?;
            let base = match header {
                Header::OfsDelta { base_distance } => offset.checked_sub(base_distance),
                Header::RefDelta { base_id } => pack.offset(disk, &base_id)?,
                whole => break (whole.as_kind().unwrap_or(Kind::Blob), bytes.into()),
            };
            held += bytes.len();
            offset = base.ok_or_else(|| malformed("a delta has no base"))?;
            deltas.push((offset, bytes));
            if deltas.len() > CHAIN_MAX || held > OBJECT_MAX {
                return Err(too_large("a chain of deltas is too long"));
            }
        };
        for (base_offset, delta) in deltas.into_iter().rev() {
            let patched = patch(&object.1, &delta)?;
            disk.spend(patched.len())?;
            self.remembered += CALL + object.1.len();
            if self.remembered > REMEMBERED_MAX {
                self.bases.clear();
                self.remembered = 0;
            }
            self.bases.insert((number, base_offset), object.clone());
            object.1 = patched.into();
        }
        Ok(object)
    }

    fn entry(
        &mut self,
        disk: &Disk,
        pack: &File,
        offset: u64,
        id: &oid,
    ) -> io::Result<(Header, Vec<u8>)> {
        let mut input = BufReader::with_capacity(2048, Tail(pack, offset));
        let hash_length = id.kind().len_in_bytes();
        let entry = gix_pack::data::Entry::from_read(&mut input, offset, hash_length)?;
        self.zlib.reset();
        let mut bytes = room_for(entry.decompressed_size)?;
        disk.spend(2 * bytes.len() + 2 * CALL)?;
        if !bytes.is_empty() && inflate_some(&mut input, &mut self.zlib, &mut bytes)? < bytes.len()
        {
            return Err(malformed("an object has the wrong size"));
        }
        Ok((entry.header, bytes))
    }
}

fn listed<'a>(
    packs: &'a mut Option<Vec<Pack>>,
    disk: &Disk,
    stores: &[Store],
) -> io::Result<&'a mut Vec<Pack>> {
    Ok(match packs {
        Some(packs) => packs,
        unlisted => unlisted.insert(Pack::list(disk, stores)?),
    })
}

/// The contents of a loose object, of any size.
pub(super) struct Loose {
    pub(super) kind: Kind,
    pub(super) size: u64,
    /// What was inflated together with the header.
    start: io::Cursor<Vec<u8>>,
    input: BufReader<File>,
    zlib: Decompress,
}

impl Loose {
    pub(super) fn open(file: File) -> io::Result<Self> {
        // This fails on a FIFO, which must not be taken for an empty file.
        Tail(&file, 0).read(&mut [0]).map(drop)?;
        let (mut input, mut zlib, mut start) = (BufReader::new(file), Decompress::new(), [0; 32]);
        let count = inflate_some(&mut input, &mut zlib, &mut start)?;
        let header = gix_object::decode::loose_header(&start[..count]);
        let (kind, size, skip) = header.map_err(|_| malformed("an object is damaged"))?;
        Ok(Self { kind, size, start: io::Cursor::new(start[skip..count].into()), input, zlib })
    }

    /// `None` for an empty file, which a crash can leave and which holds nothing.
    pub(super) fn kind_of(file: File) -> io::Result<Option<Kind>> {
        let is_empty = file.metadata()?.len() == 0;
        (!is_empty).then(|| Ok(Self::open(file)?.kind)).transpose()
    }
}

impl Read for Loose {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.start.read(buffer)? {
            0 if !buffer.is_empty() => inflate_some(&mut self.input, &mut self.zlib, buffer),
            count => Ok(count),
        }
    }
}

fn room_for(size: u64) -> io::Result<Vec<u8>> {
    let size = usize::try_from(size).ok().filter(|&size| size <= OBJECT_MAX);
    Ok(vec![0; size.ok_or_else(|| too_large("an object is larger than 64 MiB"))?])
}

fn inflate_some(
    input: &mut impl BufRead,
    zlib: &mut Decompress,
    output: &mut [u8],
) -> io::Result<usize> {
    // Without a limit, endless empty blocks would never fill the output.
    let limit = 2 * output.len() + 2 * CALL;
    gix_zlib::stream::inflate::read(&mut input.take(limit as u64), zlib, output)
}
