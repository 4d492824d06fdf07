//! Tells the passwords in git's files from the rest.

use std::ops::Range;

use bstr::{BString, ByteSlice};

use super::config::Setting;

/// No user's name is this long, and most tokens are.
const TOKEN_LENGTH: usize = 20;
const SECRET_KEYS: [&str; 6] = ["extraheader", "password", "pass", "token", "secret", "apikey"];

/// Where `text` has the `user:password@` or `token@` of a URL.
pub(super) fn logins(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    text.find_iter("://").filter_map(|scheme| {
        let (start, rest) = (scheme + 3, &text[scheme + 3..]);
        let authority = &rest[..rest.find_byteset(b"/ \t\n\"").unwrap_or(rest.len())];
        let login = &authority[..authority.rfind_byte(b'@')?];
        let is_secret = match login.split_once_str(":") {
            Some((_, password)) if !password.is_empty() => !is_variable(password),
            _ => {
                let is_http =
                    [&b"http"[..], b"https"].iter().any(|it| text[..scheme].ends_with(it));
                let is_token = login.len() >= TOKEN_LENGTH || login.iter().any(u8::is_ascii_digit);
                is_http && is_token && !is_variable(login)
            }
        };
        is_secret.then(|| start..start + login.len() + 1)
    })
}

/// Whether `text` starts with what a shell would replace: `${NAME}`, `$(command)` or `$NAME`.
fn is_variable(text: &[u8]) -> bool {
    let Some(rest) = text.strip_prefix(b"$") else { return false };
    let name = &rest[..rest.find_byteset(b" \"';\\").unwrap_or(rest.len())];
    let is_capital = |byte: &u8| byte.is_ascii_uppercase() || *byte == b'_';
    matches!(rest, [b'{' | b'(', ..]) || name.iter().all(is_capital)
}

fn without_logins(text: &[u8]) -> BString {
    let (mut clean, mut done) = (BString::default(), 0);
    for login in logins(text) {
        clean.extend_from_slice(&text[done..login.start]);
        done = login.end;
    }
    clean.extend_from_slice(&text[done..]);
    clean
}

/// `setting` as a run may see it. An address stays, so that git still knows its remotes.
pub(super) fn cleaned(setting: &Setting) -> Option<Setting> {
    let (key, value) = (&setting.key, setting.value.as_ref().map_or(&[][..], |it| it));
    let is_switch = matches!(value, b"" | b"true" | b"false");
    let is_named_secret =
        setting.section != "alias" && SECRET_KEYS.iter().any(|ending| key.ends_with_str(ending));
    if is_named_secret && !is_switch || spells_out_a_password(value) {
        return None;
    }
    // A proxy needs no scheme.
    let is_bare_proxy = key.ends_with(b"proxy") && !value.contains_str("://");
    let value = match value.rsplit_once_str("@") {
        Some((login, host)) if is_bare_proxy && login.contains(&b':') => Some(host.into()),
        _ => setting.value.as_ref().map(|value| without_logins(value)),
    };
    let subsection = setting.subsection.as_ref().map(|name| without_logins(name));
    Some(Setting { subsection, value, ..setting.clone() })
}

/// Whether a command, such as an inline credential helper, or a comment has a password in it.
pub(super) fn spells_out_a_password(text: &[u8]) -> bool {
    let text = text.to_ascii_uppercase();
    ["PASSWORD=", "--PASSWORD ", "TOKEN=", "AUTHORIZATION: "].iter().any(|mark| {
        text.find_iter(mark).any(|at| {
            let rest = &text[at + mark.len()..];
            !is_variable(&rest[rest.find_not_byteset(b"\"\\").unwrap_or(0)..])
        })
    })
}

#[cfg(test)]
mod tests {
    use super::super::config::parse;
    use super::*;

    fn clean(text: &str) -> String {
        let mut clean = Vec::new();
        parse(text.as_bytes()).iter().filter_map(cleaned).for_each(|it| it.write(&mut clean));
        String::from_utf8(clean).unwrap()
    }

    #[test]
    fn passwords_go_and_addresses_stay() {
        for (text, left) in [
            ("[remote \"o\"]url=https://bot:pw@h/r", "[remote \"o\"]url=https://h/r"),
            ("[remote \"o\"]url=https://bot:p@w@h/r@1", "[remote \"o\"]url=https://h/r@1"),
            ("[remote \"o\"]url=https://bot:\"p\"\\\nw@h", "[remote \"o\"]url=https://h"),
            ("[remote \"o\"]pushurl=https://ghp_a1@h", "[remote \"o\"]pushurl=https://h"),
            ("[url \"https://a:pw@h/\"]insteadOf=h:", "[url \"https://h/\"]insteadOf=h:"),
            ("[http]proxy=me:pw@h:3128", "[http]proxy=h:3128"),
            ("[http]proxy=socks5://me:$ecret1@h", "[http]proxy=socks5://h"),
            ("[http \"https://h/\"]extraHeader=X-Key: pw", ""),
            ("[credential]helper=\"!f() { echo password=pw; }; f\"", ""),
            ("[sendemail]smtpPass=pw\n[github]token=pw", ""),
        ] {
            assert_eq!(clean(text), clean(left), "{text}");
            assert_eq!(parse(clean(text).as_bytes()), parse(left.as_bytes()), "{text}");
        }
    }

    #[test]
    fn names_and_variables_are_no_passwords() {
        let text = "[remote \"o\"]url=ssh://git2@h/r\nurl=git@h:r\nurl=https://alice@h/r\n\
            [credential]helper=!gh auth git-credential\nhelper=!echo password=$GH_TOKEN\n\
            [http]extraHeader=\n[user]email=a@h\n[alias]pass=log";
        assert_eq!(parse(clean(text).as_bytes()), parse(text.as_bytes()));
    }
}
