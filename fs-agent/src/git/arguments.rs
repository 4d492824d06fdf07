//! The words after a git command's name, sorted as git sorts them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;

/// Options and operands. What is not understood is left for git to refuse.
#[derive(Debug, Default)]
pub(super) struct Arguments<'a> {
    /// Each with its dashes, and its value if it has one.
    options: Vec<(Vec<u8>, Option<&'a OsStr>)>,
    /// The operands before any `--`.
    pub operands: Vec<&'a OsStr>,
    /// Those after it, if there is one.
    pub paths: Option<Vec<&'a OsStr>>,
}

impl<'a> Arguments<'a> {
    /// `valued` lists the options that need a value, with blanks between them.
    pub fn parse(words: &'a [OsString], valued: &str) -> Self {
        let (mut parsed, mut words) = (Self::default(), words.iter().map(OsString::as_os_str));
        let is_valued = |name: &[u8]| valued.split(' ').any(|option| option.as_bytes() == name);
        while let Some(word) = words.next() {
            match word.as_bytes() {
                b"--" => parsed.paths = Some(words.by_ref().collect()),
                long @ [b'-', b'-', ..] => parsed.options.push(match long.split_once_str("=") {
                    Some((name, value)) => (name.into(), Some(OsStr::from_bytes(value))),
                    None => (long.into(), is_valued(long).then(|| words.next()).flatten()),
                }),
                [b'-', letters @ ..] if !letters.is_empty() => {
                    for (index, &letter) in letters.iter().enumerate() {
                        let (name, rest) = (vec![b'-', letter], &letters[index + 1..]);
                        if is_valued(&name) {
                            let attached = (!rest.is_empty()).then(|| OsStr::from_bytes(rest));
                            parsed.options.push((name, attached.or_else(|| words.next())));
                            break;
                        }
                        parsed.options.push((name, None));
                    }
                }
                _ => parsed.operands.push(word),
            }
        }
        parsed
    }

    fn find(&self, names: &str) -> Option<&(Vec<u8>, Option<&'a OsStr>)> {
        self.options.iter().rfind(|(name, _)| names.split(' ').any(|it| it.as_bytes() == name))
    }

    /// Whether one of `names`, which have blanks between them, is given.
    pub fn has(&self, names: &str) -> bool {
        self.find(names).is_some()
    }

    /// The value of the last of `names` that is given.
    pub fn value(&self, names: &str) -> Option<&'a OsStr> {
        self.find(names)?.1
    }

    /// The operands from the index `first` on, and all after `--`.
    pub fn paths_from(&self, first: usize) -> Vec<&'a OsStr> {
        self.operands.iter().skip(first).chain(self.paths.iter().flatten()).copied().collect()
    }
}
