//! Finds an object in a pack, and applies a delta.

use std::cmp::{Ordering, Reverse};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gix_hash::oid;

use super::disk::{CALL, Disk, Tail, malformed, take, too_large};
use super::objects::OBJECT_MAX;
use super::repository::Store;

pub(super) const SIGNATURE: [u8; 8] = *b"\xfftOc\0\0\0\x02";
/// The signature and the fan-out table come before the sorted ids.
const IDS_AT: u64 = 8 + 4 * 256;
const PACKS_MAX: usize = 20_000;
/// Once a search is down to this many ids, one read fetches them all.
const IDS_PER_READ: u32 = 128;

pub(super) struct Pack {
    index_path: PathBuf,
    /// For each byte, how many ids start with it or a lower one.
    fan: Box<[u32; 256]>,
    index: Option<File>,
    data: Option<File>,
}

impl Pack {
    /// The packs of `stores`, largest first.
    pub(super) fn list(disk: &Disk, stores: &[Store]) -> io::Result<Vec<Self>> {
        let mut packs = Vec::new();
        for folder in stores.iter().map(|store| store.path.join("pack")) {
            for name in disk.list(&folder, ".idx")? {
                packs.extend(Self::open(disk, folder.join(name))?);
                if packs.len() > PACKS_MAX {
                    return Err(too_large("it has more than 20,000 packs"));
                }
            }
        }
        packs.sort_by_key(|pack| Reverse(pack.fan[255]));
        Ok(packs)
    }

    /// The pack whose index is at `index_path`. Git skips an index that it cannot use, and so does
    /// this: what is only there turns up as missing.
    pub(super) fn open(disk: &Disk, index_path: PathBuf) -> io::Result<Option<Self>> {
        let Some(index) = disk.file(&index_path)? else { return Ok(None) };
        let mut fan = Box::new([0_u32; 256]);
        let is_usable = take(&mut &index).ok() == Some(SIGNATURE)
            && (&index).read_exact(bytemuck::cast_slice_mut(&mut fan[..])).is_ok()
            && disk.find(&index_path.with_extension("pack"))?.is_some();
        fan.iter_mut().for_each(|count| *count = u32::from_be(*count));
        Ok(is_usable.then_some(Self { index_path, fan, index: None, data: None }))
    }

    /// Where the object `id` starts in the pack.
    pub(super) fn offset(&mut self, disk: &Disk, id: &oid) -> io::Result<Option<u64>> {
        let first = usize::from(id.first_byte());
        let (mut low, mut high) =
            (first.checked_sub(1).map_or(0, |b| self.fan[b]), self.fan[first]);
        disk.spend(16)?;
        if low >= high {
            return Ok(None);
        }
        let (id, count) = (id.as_bytes(), u64::from(self.fan[255]));
        let index = opened(disk, &mut self.index, || self.index_path.clone())?;
        let ids = |from: u32, count: u32| {
            disk.spend(CALL)?;
            let mut ids = vec![0; count as usize * id.len()];
            Tail(index, IDS_AT + u64::from(from) * id.len() as u64).read_exact(&mut ids)?;
            io::Result::Ok(ids)
        };
        while high - low > IDS_PER_READ {
            let middle = low.midpoint(high);
            match id.cmp(&ids(middle, 1)?) {
                Ordering::Less => high = middle,
                _ => low = middle,
            }
        }
        let near = ids(low, high - low)?;
        let Some(at) = near.chunks(id.len()).position(|other| other == id) else { return Ok(None) };
        // A checksum for each object lies between the ids and the offsets.
        let offsets_at = IDS_AT + count * (id.len() as u64 + 4);
        let slot = offsets_at + 4 * (u64::from(low) + at as u64);
        let offset = u64::from(u32::from_be_bytes(take(&mut Tail(index, slot))?));
        let Some(large) = offset.checked_sub(1 << 31) else { return Ok(Some(offset)) };
        Ok(Some(u64::from_be_bytes(take(&mut Tail(index, offsets_at + 4 * count + 8 * large))?)))
    }

    pub(super) fn data(&mut self, disk: &Disk) -> io::Result<&File> {
        opened(disk, &mut self.data, || Path::with_extension(&self.index_path, "pack"))
    }

    /// Gives the descriptors back until they are needed again.
    pub(super) fn close(&mut self) {
        (self.index, self.data) = (None, None);
    }
}

fn opened<'a>(
    disk: &Disk,
    slot: &'a mut Option<File>,
    path: impl FnOnce() -> PathBuf,
) -> io::Result<&'a File> {
    Ok(match slot {
        Some(file) => file,
        closed => closed.insert(disk.file(&path())?.ok_or(io::ErrorKind::NotFound)?),
    })
}

/// The object that `delta` makes of `base`.
pub(super) fn patch(base: &[u8], mut delta: &[u8]) -> io::Result<Vec<u8>> {
    // The two sizes that open a delta add nothing to the check of the result's id.
    for _ in 0..2 {
        while take::<1>(&mut delta)?[0] & 0x80 != 0 {}
    }
    let mut result = Vec::with_capacity(base.len());
    while let Some(&command) = delta.split_off_first() {
        let piece = if command & 0x80 == 0 {
            delta.split_off(..usize::from(command))
        } else {
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| command >> bit & 1 == 1) {
                [fields[bit]] = take(&mut delta)?;
            }
            let from = u32::from_le_bytes(take(&mut &fields[..4])?) as usize;
            let length = u32::from_le_bytes(take(&mut &fields[4..])?) as usize;
            base.get(from..from + if length == 0 { 0x1_0000 } else { length })
        };
        let piece = piece.filter(|piece| result.len() + piece.len() <= OBJECT_MAX);
        result.extend_from_slice(piece.ok_or_else(|| malformed("a delta is damaged"))?);
    }
    Ok(result)
}
