//! Reads and writes the syntax of git's settings files.

use bstr::{BString, ByteSlice};

/// One `key = value`, with the section that it stands in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Setting {
    /// In lower case, as is the key.
    pub section: BString,
    pub subsection: Option<BString>,
    pub key: BString,
    /// `None` for a key that stands alone, which means true.
    pub value: Option<BString>,
}

impl Setting {
    /// The file that it includes, under any condition.
    pub fn included(&self) -> Option<&[u8]> {
        let is_include = self.key == "path" && matches!(&**self.section, b"include" | b"includeif");
        self.value.as_ref().filter(|_| is_include).map(|value| &value[..])
    }

    /// Appends it to `text`, under a heading of its own.
    pub fn write(&self, text: &mut Vec<u8>) {
        let quoted = |raw: &BString| {
            let escaped = raw.replace("\\", "\\\\").replace("\"", "\\\"").replace("\n", "\\n");
            [b" \"", &escaped[..], b"\""].concat()
        };
        let subsection = self.subsection.as_ref().map(quoted).unwrap_or_default();
        text.extend([b"[", &self.section[..], &subsection, b"]\n\t", &self.key].concat());
        text.extend(self.value.iter().flat_map(|value| [b" =", &quoted(value)[..]].concat()));
        text.push(b'\n');
    }
}

/// The settings in `text`. Git stops at a malformed line, but this goes on after it.
pub(super) fn parse(text: &[u8]) -> Vec<Setting> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).replace("\r\n", "\n");
    let (mut rest, mut settings) = (&text[..], Vec::new());
    let (mut section, mut subsection) = (BString::default(), None);
    loop {
        rest = rest.trim_ascii_start();
        match rest.first() {
            None => return settings,
            Some(b'[') => {
                rest = &rest[1..];
                section = name(&mut rest);
                subsection = quoted_name(&mut rest);
                rest = rest.strip_prefix(b"]").unwrap_or(rest);
            }
            Some(first) if first.is_ascii_alphabetic() => {
                let key = name(&mut rest);
                let value = skip(&mut rest, b'=').then(|| value(&mut rest));
                let (section, subsection) = (section.clone(), subsection.clone());
                settings.push(Setting { section, subsection, key, value });
            }
            Some(_) => skip_line(&mut rest),
        }
    }
}

fn skip_line(rest: &mut &[u8]) {
    *rest = &rest[rest.find_byte(b'\n').unwrap_or(rest.len())..];
}

/// Passes over blanks, and then over `wanted` if that is next.
fn skip(rest: &mut &[u8], wanted: u8) -> bool {
    *rest = &rest[rest.find_not_byteset(b" \t").unwrap_or(rest.len())..];
    rest.strip_prefix(&[wanted]).map(|after| *rest = after).is_some()
}

fn name(rest: &mut &[u8]) -> BString {
    let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-.".contains(byte);
    let (name, after) = rest.split_at(rest.iter().take_while(is_part).count());
    *rest = after;
    name.to_ascii_lowercase().into()
}

fn quoted_name(rest: &mut &[u8]) -> Option<BString> {
    skip(rest, b'"').then(|| {
        let mut name = BString::default();
        while let Some(&byte) = rest.split_off_first() {
            match byte {
                b'"' | b'\n' => break,
                b'\\' => name.extend(rest.split_off_first()),
                _ => name.push(byte),
            }
        }
        name
    })
}

fn value(rest: &mut &[u8]) -> BString {
    // Blanks at the end count only in quotes, so `kept` stays before them.
    let (mut value, mut kept, mut is_quoted) = (BString::default(), 0, false);
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'\n' => break,
            b'#' | b';' if !is_quoted => skip_line(rest),
            b' ' | b'\t' | b'\r' if !is_quoted => value.extend((kept > 0).then_some(byte)),
            _ => {
                match byte {
                    b'"' => is_quoted = !is_quoted,
                    b'\\' => value.extend(rest.split_off_first().copied().and_then(unescaped)),
                    _ => value.push(byte),
                }
                kept = value.len();
            }
        }
    }
    value.truncate(kept);
    value
}

fn unescaped(byte: u8) -> Option<u8> {
    match byte {
        b'\n' => None,
        b'n' => Some(b'\n'),
        b't' => Some(b'\t'),
        b'b' => Some(8),
        _ => Some(byte),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn written(settings: &[Setting]) -> Vec<u8> {
        let mut text = Vec::new();
        for setting in settings {
            setting.write(&mut text);
        }
        text
    }

    #[test]
    fn git_reads_a_rewritten_file_as_it_reads_the_original() {
        let original = "\u{feff}# note\r\n[Core] bare\r\n\tEditor = vi  -n ; why\n[a.B]\nk=\n\
            [remote \"o\\\"r\\\\\"]\n url = \" x#y\" z\\\n  w\\t\\n\\\"  \n[e \"\"]\nk = 1";
        let listed = |text: &[u8]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            let git = Command::new("git").args(["config", "-lz", "-f"]).arg(file.path()).output();
            BString::from(git.unwrap().stdout)
        };
        assert_eq!(listed(original.as_bytes()).split_str("\0").count(), 6);
        assert_eq!(listed(&written(&parse(original.as_bytes()))), listed(original.as_bytes()));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn any_text_is_read_and_written_back(text in r#"[\[\]"\\=#; \t\na-c.é]{0,60}"#) {
            let mut settings = parse(text.as_bytes());
            settings.retain(|it| !it.subsection.as_ref().is_some_and(|name| name.contains(&b'\n')));
            prop_assert_eq!(parse(&written(&settings)), settings);
        }
    }
}
