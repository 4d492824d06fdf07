//! Lists all that a pack holds.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use gix_hash::ObjectId;
use gix_object::Kind;
use gix_pack::data::Entry;
use gix_pack::data::entry::Header;

use super::disk::{Disk, Tail, malformed, take, too_large};
use super::pack::SIGNATURE;

/// Each takes 60 bytes of memory. Linux has 11 million.
const OBJECTS_MAX: usize = 30_000_000;
/// The signature, the version and the count of objects.
pub(super) const PACK_HEADER: u64 = 12;

/// One object of a pack.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) id: ObjectId,
    /// Of the entry as it is stored.
    pub(super) crc: u32,
    pub(super) offset: u64,
    /// The row that it is a delta against.
    pub(super) base: Option<u32>,
    pub(super) kind: Option<Kind>,
}

pub(super) struct Table {
    /// Held so that no other file can take its inode number.
    _index: File,
    pub(super) data: File,
    /// Sorted by id, as in the index.
    pub(super) rows: Vec<Row>,
    /// The rows' numbers in the order of the pack.
    pub(super) order: Vec<u32>,
    /// Where the last entry ends.
    pub(super) end: u64,
}

/// A device and an inode.
type Identity = [u64; 2];

/// Keeps the largest table that has been read, since a pack that is rewritten is needed again.
#[derive(Default)]
pub(super) struct Tables(RefCell<Option<([Identity; 2], Rc<Table>)>>);

impl Tables {
    /// The table of the pack with these `files`: its index and its data.
    pub(super) fn get(
        &self,
        disk: &Disk,
        files: [File; 2],
        hash: gix_hash::Kind,
    ) -> io::Result<Rc<Table>> {
        let (mark, mut kept) = ([identity(&files[0])?, identity(&files[1])?], self.0.borrow_mut());
        if let Some((_, table)) = kept.as_ref().filter(|(known, _)| *known == mark) {
            return Ok(Rc::clone(table));
        }
        let table = Rc::new(Table::read(disk, files, hash)?);
        if kept.as_ref().is_none_or(|(_, known)| known.rows.len() <= table.rows.len()) {
            *kept = Some((mark, Rc::clone(&table)));
        }
        Ok(table)
    }
}

impl Table {
    fn read(disk: &Disk, [index, data]: [File; 2], hash: gix_hash::Kind) -> io::Result<Self> {
        let (rows, checksum) = read_index(&index, hash)?;
        disk.allow_for(rows.len());
        let end = data.metadata()?.len().saturating_sub(hash.len_in_bytes() as u64);
        let start: [u8; 12] = take(&mut Tail(&data, 0))?;
        let count = u32::from_be_bytes(take(&mut &start[8..])?);
        if read_id(&mut Tail(&data, end), hash)? != checksum || count as usize != rows.len() {
            return Err(malformed("a pack does not match its index"));
        }
        let mut places: Vec<(u64, u32)> = rows.iter().map(|row| row.offset).zip(0..).collect();
        places.sort_unstable();
        let order = places.iter().map(|&(_, row)| row).collect();
        let mut table = Self { _index: index, data, rows, order, end };
        table.read_headers(&places, hash)?;
        table.inherit_kinds()?;
        Ok(table)
    }

    /// The rows in the order of the pack.
    pub(super) fn in_order(&self) -> impl Iterator<Item = &Row> {
        self.order.iter().map(|&row| &self.rows[row as usize])
    }

    pub(super) fn find(&self, id: &ObjectId) -> Option<usize> {
        self.rows.binary_search_by(|row| row.id.cmp(id)).ok()
    }

    fn read_headers(&mut self, places: &[(u64, u32)], hash: gix_hash::Kind) -> io::Result<()> {
        let mut input = BufReader::with_capacity(16 << 10, self.data.try_clone()?);
        let mut at = 0;
        for (place, &(offset, row)) in places.iter().enumerate() {
            let row = row as usize;
            if offset < at.max(PACK_HEADER) || offset >= self.end {
                return Err(damaged());
            }
            input.seek_relative((offset - at).cast_signed())?;
            let entry = Entry::from_read(&mut input, offset, hash.len_in_bytes())?;
            at = entry.data_offset;
            let base = match entry.header {
                Header::OfsDelta { base_distance } => {
                    let base = offset.checked_sub(base_distance).ok_or_else(damaged)?;
                    let found = places[..place].binary_search_by_key(&base, |&(offset, _)| offset);
                    found.ok().map(|place| places[place].1)
                }
                Header::RefDelta { base_id } => self.find(&base_id).and_then(|n| n.try_into().ok()),
                _ => None,
            };
            self.rows[row] = Row { base, kind: entry.header.as_kind(), ..self.rows[row] };
        }
        Ok(())
    }

    /// A delta has the kind of its base.
    fn inherit_kinds(&mut self) -> io::Result<()> {
        let mut chain = Vec::new();
        for mut row in 0..self.rows.len() {
            while self.rows[row].kind.is_none() {
                chain.push(row);
                let base = self.rows[row].base.filter(|_| chain.len() <= self.rows.len());
                row = base.ok_or_else(|| malformed("a delta has no base"))? as usize;
            }
            let kind = self.rows[row].kind;
            chain.drain(..).for_each(|delta| self.rows[delta].kind = kind);
        }
        Ok(())
    }
}

/// The rows of an index, and the checksum of its pack.
fn read_index(index: &File, hash: gix_hash::Kind) -> io::Result<(Vec<Row>, ObjectId)> {
    let input = &mut BufReader::with_capacity(64 << 10, index);
    if take(input)? != SIGNATURE {
        return Err(malformed("a pack's index is damaged, or of version 1; run `git repack -ad`"));
    }
    let fan: [u8; 1024] = take(input)?;
    let count = u32::from_be_bytes(take(&mut &fan[1020..])?) as usize;
    if count > OBJECTS_MAX {
        return Err(too_large("a pack has more than 30 million objects"));
    }
    // The count is not trusted with memory until its rows have been read.
    let mut rows = Vec::<Row>::new();
    for _ in 0..count {
        let id = read_id(input, hash)?;
        if rows.last().is_some_and(|last| last.id >= id) {
            return Err(damaged());
        }
        rows.push(Row { id, crc: 0, offset: 0, base: None, kind: None });
    }
    // Objects are looked up through the fan-out table, which must therefore hide none.
    for (byte, listed) in (0..=u8::MAX).zip(fan.as_chunks().0) {
        let actual = rows.partition_point(|row| row.id.first_byte() <= byte);
        if u32::from_be_bytes(*listed) as usize != actual {
            return Err(damaged());
        }
    }
    for row in &mut rows {
        row.crc = u32::from_be_bytes(take(input)?);
    }
    for row in &mut rows {
        row.offset = u32::from_be_bytes(take(input)?).into();
    }
    let large = rows.iter().filter(|row| row.offset >> 31 == 1);
    let large = large.map(|_| take(input).map(u64::from_be_bytes));
    let large = large.collect::<io::Result<Vec<_>>>()?;
    for row in rows.iter_mut().filter(|row| row.offset >> 31 == 1) {
        row.offset = *large.get((row.offset & 0x7fff_ffff) as usize).ok_or_else(damaged)?;
    }
    Ok((rows, read_id(input, hash)?))
}

fn identity(file: &File) -> io::Result<Identity> {
    file.metadata().map(|stat| [stat.dev(), stat.ino()])
}

fn read_id(input: &mut impl Read, hash: gix_hash::Kind) -> io::Result<ObjectId> {
    let mut id = hash.null();
    input.read_exact(id.as_mut_slice()).map(|()| id)
}

fn damaged() -> io::Error {
    malformed("a pack's index is damaged")
}
