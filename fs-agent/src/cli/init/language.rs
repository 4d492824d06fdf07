//! The kinds of project that `init` knows.

use std::collections::BTreeSet;
use std::path::Path;

use super::literal;

#[derive(Debug)]
pub(super) struct Language {
    pub name: &'static str,
    /// Files that show that it is in use.
    marks: &'static [&'static str],
    /// Where other people's code is unpacked, with its test keys and sample settings. A name
    /// that a project might use for its own files starts with `./`, and counts only beside a mark.
    dependencies: &'static [&'static str],
    /// What its tools write.
    pub products: &'static [&'static str],
    pub test: &'static str,
}

/// In a repository of more projects than this, the rest are left to the user, so the policy stays short.
const HOMES_MAX: usize = 32;

const LANGUAGES: &[Language] = &[
    Language {
        name: "Rust",
        marks: &["Cargo.toml"],
        dependencies: &[],
        // Cargo makes `target` under a temporary name.
        products: &["target*/**", "Cargo.lock"],
        test: "cargo test",
    },
    Language {
        name: "Node",
        marks: &["package.json"],
        dependencies: &["node_modules/"],
        products: &["node_modules", "dist", "package-lock.json"],
        test: "npm test",
    },
    Language {
        name: "Python",
        marks: &["pyproject.toml", "setup.py", "requirements.txt", "Pipfile"],
        dependencies: &["{.venv,.tox}/", "./venv/"],
        products: &[".venv", "build", ".pytest_cache", "**/__pycache__", "**/*.egg-info/**"],
        test: "python3 -m venv .venv",
    },
    Language {
        name: "Go",
        marks: &["go.mod"],
        dependencies: &["./vendor/"],
        products: &["vendor", "go.sum"],
        test: "go test ./...",
    },
];

/// The languages in use at the top of `workspace` or one level down, and patterns for the folders
/// of their dependencies.
///
/// No pattern has a `*`, which would keep other folders from moving to another depth.
pub(super) fn find(workspace: &Path) -> (Vec<&'static Language>, BTreeSet<String>) {
    let below = workspace.read_dir().into_iter().flatten().flatten();
    let mut folders = vec![(workspace.to_owned(), "./".to_owned())];
    folders.extend(below.map(|entry| {
        (entry.path(), format!("./{}/", literal(entry.file_name().as_encoded_bytes())))
    }));
    folders.sort_unstable();
    let (mut languages, mut dependencies) = (Vec::new(), BTreeSet::new());
    for language in LANGUAGES {
        let is_home = |folder: &Path| language.marks.iter().any(|mark| folder.join(mark).is_file());
        let homes: Vec<_> = folders.iter().filter(|(folder, _)| is_home(folder)).collect();
        languages.extend((!homes.is_empty()).then_some(language));
        for (_, home) in homes.into_iter().take(HOMES_MAX) {
            dependencies
                .extend(language.dependencies.iter().map(|name| name.replacen("./", home, 1)));
        }
    }
    (languages, dependencies)
}
