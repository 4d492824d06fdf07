//! The usual names of secret files, and the names that editors give to their copies of a file.

use std::sync::LazyLock;

use super::pattern::{GLOBSTAR, match_name};
use super::spelling::{self, Dialect, Role};
use super::{Pattern, Rule};

/// Some names of secret files, spelt as in a TOML policy.
#[derive(Debug)]
pub(crate) struct SecretNames {
    pub names: &'static str,
    /// The names among them that hold no secret.
    pub except: &'static [&'static str],
    /// Whether many projects commit such a file, with only harmless settings in it.
    pub is_often_tracked: bool,
}

/// `init` denies these, and they stay closed under a `host` grant that does not name them.
///
/// Each launch compiles them. A `*` that is not first in its name repeats the states of all the
/// names that start with one, so there are few of those.
pub(crate) const SECRET_NAMES: &[SecretNames] = &[
    SecretNames { names: ".env", except: &[], is_often_tracked: false },
    SecretNames {
        names: ".env.*",
        except: &[".env*.{example,sample,template,dist}"],
        is_often_tracked: false,
    },
    SecretNames { names: "*.pem", except: &["cacert.pem"], is_often_tracked: false },
    SecretNames {
        names: "{*.key,*.p12,*.pfx,*.ppk,id_rsa,id_dsa,id_ecdsa,id_ed25519}",
        except: &[],
        is_often_tracked: false,
    },
    SecretNames {
        names: "{.netrc,.pypirc,.git-credentials,.pgpass,.my.cnf,.s3cfg,.vault-token,.vault_pass}",
        except: &[],
        is_often_tracked: false,
    },
    SecretNames { names: "*.env", except: &["{example,sample,go}.env"], is_often_tracked: true },
    SecretNames {
        names: "{.envrc{,.local},.dev.vars{,.local,.staging,.production},.htpasswd,.secrets}",
        except: &[],
        is_often_tracked: true,
    },
    SecretNames {
        names: "{*.tfstate{,.backup},*.tfvars,*.jks,*.keystore}",
        except: &[],
        is_often_tracked: true,
    },
];

/// What editors, `patch` and people put before and after a file's name, to name a copy of it. A `?`
/// would cost far more states than these classes, since it takes characters of several bytes.
const COPIES: &[(&str, &str)] = &[
    ("", "~"),
    ("", ".~[1-9]~"),
    ("", ".bak"),
    ("", ".old"),
    ("", ".orig"),
    ("", ".save"),
    // Vim adds no second dot to the swap file of a hidden file.
    ("", ".sw[m-p]"),
    (".", ".sw[m-p]"),
    (".", ".un~"),
    (".", ".kate-swp"),
    ("#", "#"),
];

/// The patterns for editors' copies of the files that `pattern` matches.
pub(super) fn copies(pattern: &Pattern) -> Vec<Pattern> {
    let text = pattern.as_bstr();
    let Some(name) = pattern.segments().next_back().filter(|&name| name != GLOBSTAR) else {
        return Vec::new();
    };
    let folder = &text[..text.len() - name.len()];
    let spell = |&(before, after): &(&str, &str)| {
        // A `*` at either end matches the addition already.
        let before = if name.starts_with(b"*") { "" } else { before };
        let is_new = !(before.is_empty() && name.ends_with(b"*"));
        let text = || [folder, before.as_bytes(), name, after.as_bytes()].concat();
        is_new.then(text).and_then(|text| Pattern::new(text.into()).ok())
    };
    let mut copies: Vec<_> = COPIES.iter().filter_map(spell).collect();
    copies.dedup();
    copies
}

/// The rules for editors' copies of what `rule` denies.
pub(super) fn copy_rules(rule: &Rule) -> impl Iterator<Item = Rule> {
    // An exception for one name says nothing of its copies. Without those, more rules share states.
    let except = rule.except.iter().filter(|exception| exception.as_bstr().ends_with(b"*"));
    let rule = Rule { except: except.cloned().collect(), ..rule.clone() };
    copies(&rule.pattern).into_iter().map(move |pattern| Rule { pattern, ..rule.clone() })
}

/// Rules for secret names and for their copies. Every pattern is `**` and one name.
#[derive(Debug)]
pub(crate) struct SecretPatterns {
    pub rules: Vec<Rule>,
}

impl SecretNames {
    pub fn patterns(&self) -> SecretPatterns {
        let kind = Role { bars: true, host: false };
        let lower = |text: &str| {
            spelling::lower(text, Dialect::Sugar, kind).expect("the table holds valid patterns")
        };
        let except: Vec<_> = self.except.iter().flat_map(|text| lower(text)).collect();
        let rule = |pattern| Rule {
            pattern,
            except: except.clone(),
            source: "init".into(),
            is_verbatim: false,
        };
        let mut rules: Vec<_> = lower(self.names).into_iter().map(rule).collect();
        rules.extend(rules.iter().flat_map(copy_rules).collect::<Vec<_>>());
        SecretPatterns { rules }
    }
}

impl SecretPatterns {
    /// Those of all [`SECRET_NAMES`].
    pub fn get() -> &'static Self {
        static ALL: LazyLock<SecretPatterns> = LazyLock::new(|| SecretPatterns {
            rules: SECRET_NAMES.iter().flat_map(|names| names.patterns().rules).collect(),
        });
        &ALL
    }

    /// Whether `name`, one name of a path, is that of a secret.
    pub fn matches(&self, name: &[u8]) -> bool {
        let matches = |pattern: &Pattern| match_name(&pattern.as_bstr()["**/".len()..], name);
        self.rules.iter().any(|rule| matches(&rule.pattern) && !rule.except.iter().any(matches))
    }
}
