//! The mount table of a process, from its `mountinfo`.

use bstr::{BStr, BString, ByteSlice};

use super::{LayoutError, below};

/// One visible mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The filesystem, as `major:minor`.
    pub device: BString,
    /// The folder of that filesystem that is mounted.
    pub root: BString,
    /// Where it is mounted.
    pub point: BString,
    /// The filesystem's type.
    pub kind: BString,
    /// The filesystem's options, still escaped.
    options: BString,
}

impl Mount {
    /// The folders that an overlay is made of; none for another filesystem.
    pub(super) fn layers(&self) -> impl Iterator<Item = BString> {
        let options = self.options.split_str(",").filter(|_| self.kind == "overlay");
        options
            .filter_map(|option| option.split_once_str("="))
            .filter(|(key, _)| matches!(*key, b"lowerdir" | b"lowerdir+" | b"upperdir"))
            .flat_map(|(_, folders)| folders.split_str(":"))
            .map(unescape)
    }

    /// Whether the whole filesystem takes `.ENV` for `.env`.
    pub(super) fn ignores_case(&self) -> bool {
        let mut options = self.options.split_str(",");
        matches!(self.kind.as_bytes(), b"vfat" | b"msdos" | b"exfat" | b"hfs" | b"hfsplus")
            || matches!(self.kind.as_bytes(), b"cifs" | b"smb3" | b"drvfs")
            || options.any(|option| {
                matches!(option, b"nocase" | b"caseinsensitive" | b"casemixed")
                    || option.starts_with(b"aname=drvfs")
            })
    }
}

struct Entry<'a> {
    id: &'a [u8],
    parent: &'a [u8],
    mount: Mount,
}

/// The mounts that a path can reach, deepest mount point first.
pub(crate) fn parse(mountinfo: &[u8]) -> Result<Vec<Mount>, LayoutError> {
    let entries = mountinfo
        .split_str("\n")
        .filter(|line| !line.is_empty())
        .map(|line| entry(line).ok_or_else(|| LayoutError::BadMountLine(line.into())))
        .collect::<Result<Vec<_>, _>>()?;
    let mut children = rustc_hash::FxHashMap::<&[u8], Vec<&Entry>>::default();
    for entry in entries.iter().filter(|entry| entry.id != entry.parent) {
        children.entry(entry.parent).or_default().push(entry);
    }
    let ids: rustc_hash::FxHashSet<&[u8]> = entries.iter().map(|entry| entry.id).collect();
    let is_top = |entry: &&Entry| entry.id == entry.parent || !ids.contains(entry.parent);
    let mut pending: Vec<&Entry> = entries.iter().filter(is_top).collect();
    let mut visible = Vec::new();
    while let Some(entry) = pending.pop() {
        // Taken out, since an id can stand twice in a table that changed while it was read.
        let inside = children.remove(entry.id).unwrap_or_default();
        let points: rustc_hash::FxHashSet<&[u8]> =
            inside.iter().map(|child| child.mount.point.as_bytes()).collect();
        if !points.contains(entry.mount.point.as_bytes()) {
            visible.push(entry.mount.clone());
        }
        // A sibling mounted on a folder above hides a mount and all inside it.
        pending.extend(inside.iter().copied().filter(|child| {
            !super::ancestors(&child.mount.point).any(|above| points.contains(above))
        }));
    }
    visible.sort_by(|a, b| b.point.len().cmp(&a.point.len()).then_with(|| a.point.cmp(&b.point)));
    Ok(visible)
}

/// The mount that holds `path`, and the rest of the path.
pub(super) fn holding<'a, 'b>(
    mounts: &'a [Mount],
    path: &'b [u8],
) -> Option<(&'a Mount, &'b BStr)> {
    mounts.iter().find_map(|mount| Some((mount, below(&mount.point, path)?)))
}

fn entry(line: &[u8]) -> Option<Entry<'_>> {
    let (front, back) = line.split_once_str(" - ")?;
    let (mut front, mut back) = (front.split_str(" "), back.split_str(" "));
    let (id, parent) = (front.next()?, front.next()?);
    let mount = Mount {
        device: front.next()?.into(),
        root: unescape(front.next()?),
        point: unescape(front.next()?),
        kind: unescape(back.next()?),
        options: back.nth(1)?.into(),
    };
    Some(Entry { id, parent, mount })
}

/// Undoes the kernel's `\040` escapes.
fn unescape(field: &[u8]) -> BString {
    let mut parts = field.split_str("\\");
    let mut text = BString::from(parts.next().unwrap_or_default());
    for part in parts {
        let digits = part.get(..3).and_then(|digits| digits.to_str().ok());
        match digits.and_then(|digits| u8::from_str_radix(digits, 8).ok()) {
            Some(byte) => text.extend([byte].iter().chain(&part[3..])),
            None => text.extend(b"\\".iter().chain(part)),
        }
    }
    text
}
