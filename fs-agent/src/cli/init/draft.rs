//! The text of a first policy. Every rule that `init` adds is in it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use super::agent::Needs;
use super::language::Language;
use crate::policy::secrets::SECRET_NAMES;

const PROTECTED: &str = r#"  # Git runs what these hold, outside the sandbox. Commits, branches, merges and stashes work.
  ".git/{hooks,config,config.worktree,commondir,modules}",
  ".git/worktrees/*/{hooks,config,config.worktree,commondir,gitdir,modules,rebase-merge}",
  ".git/rebase-merge", # A rebase's plan can hold commands. Remove this line to let a run rebase.
  # The settings of hook runners.
  "./{.husky*,husky.config.*,.githooks,.git-hooks,{,.,.config/}lefthook*,{,.}simple-git-hooks.*}",
  "./{.overcommit.yml,.cargo-husky,{,.}rusty-hook.toml,hk.pkl,captainhook.json,grumphp.yml}",
  # What a shell, an editor or an agent runs when it enters or opens the project.
  "./{.direnv,.mise*,mise.*,.config/mise*,.autoenv*,.devcontainer*,*.code-workspace}",
  "./{.zed,.helix,.cursor,.agents,.exrc,.nvimrc,.{nvim,lazy}.lua,.{,l}vimrc,.dir-locals*}",
  # A nested repository, bare or not, would bring hooks and settings of its own.
  { path = ".git", except = ["./.git/*"] },
  { path = "HEAD", except = ["./.git/"] },"#;

/// Settings that name commands to run, and that count in a subfolder too.
const PROTECTED_ANYWHERE: &[&str] = &[
    "{.pre-commit-config.{yaml,yml},prek.toml}",
    "{.lintstagedrc{,.json,.yaml,.yml},{.lintstagedrc,lint-staged.config}.{js,cjs,mjs,ts}}",
    "{.envrc,mise.toml,.vscode,.idea,.claude,.mcp.json,.codex,.gemini}",
];

#[derive(Debug)]
pub(super) struct Draft {
    pub languages: Vec<&'static Language>,
    /// Patterns for the folders that hold other people's code.
    pub dependencies: BTreeSet<String>,
    /// Patterns for the other files that this repository runs or includes.
    pub git_files: BTreeSet<String>,
    /// Patterns for tracked files that have the name of a secret and hold none, by their rule.
    pub harmless: BTreeMap<&'static str, BTreeSet<String>>,
    pub agents: Vec<Needs>,
}

impl Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# What `fs-agent run` allows here. `fs-agent policy show` draws the result.")?;
        writeln!(f, "# An edit that allows more waits for `fs-agent policy approve`.")?;

        writeln!(
            f,
            "\n# Neither readable nor writable. A bare name applies at any depth.\ndeny = ["
        )?;
        for secret in SECRET_NAMES {
            let tracked = self.harmless.get(secret.names).into_iter().flatten().map(String::as_str);
            self.rule(f, secret.names, secret.except.iter().copied().chain(tracked))?;
        }
        writeln!(f, "]\n# So are the backup, swap and undo copies that editors make of those.")?;
        writeln!(f, "deny_editor_copies = true")?;

        writeln!(f, "\n# Never writable, except under `fs-agent run --unprotect REASON`.")?;
        writeln!(f, "protect = [\n{PROTECTED}")?;
        writeln!(f, "  # More such settings, which count in any folder.")?;
        PROTECTED_ANYWHERE.iter().try_for_each(|names| self.rule(f, names, []))?;
        if !self.git_files.is_empty() {
            writeln!(f, "  # This repository runs or includes these too.")?;
            self.git_files.iter().try_for_each(|file| writeln!(f, "  {},", string(file)))?;
        }

        let products = self.languages.iter().flat_map(|language| language.products);
        let writable = list(["src", "tests", ".git"].iter().chain(products));
        writeln!(f, "]\n\n# The rest of the project is writable. To narrow that, start from:")?;
        writeln!(f, "# write = {writable}")?;

        writeln!(f, "\n# Outside it, a run can read system folders and toolchains, and write")?;
        writeln!(f, "# temporary folders and package caches of its own. All else needs a grant.")?;
        writeln!(f, "# [host]\n# read = [\"~/datasets\"]")?;
        self.agents.iter().try_for_each(|agent| profile(f, agent))
    }
}

impl Draft {
    /// A rule that spares `except`, and the project's dependencies.
    fn rule<'a>(
        &'a self,
        f: &mut fmt::Formatter<'_>,
        path: &str,
        except: impl IntoIterator<Item = &'a str>,
    ) -> fmt::Result {
        let dependencies = self.dependencies.iter().map(String::as_str);
        let except: Vec<_> = except.into_iter().chain(dependencies).collect();
        entry(f, path, &except)
    }
}

fn profile(f: &mut fmt::Formatter<'_>, agent: &Needs) -> fmt::Result {
    let name = agent.preset.program;
    writeln!(f, "\n# Only when the command is `{name}`, or with `--profile {name}`.")?;
    writeln!(f, "[profile.{name}.host]\nread = {}", list(&agent.read))?;
    writeln!(f, "# Its history and login, but not its settings, hooks or plugins.\nwrite = [")?;
    agent.write.iter().try_for_each(|part| writeln!(f, "  {},", string(part)))?;
    writeln!(f, "]\n# What it has kept of other projects.\ndeny = [")?;
    for (path, except) in &agent.deny {
        entry(f, path, except)?;
    }
    writeln!(f, "]")
}

/// One line of a `deny` or `protect` list.
fn entry(f: &mut fmt::Formatter<'_>, path: &str, except: &[impl AsRef<str>]) -> fmt::Result {
    if except.is_empty() {
        writeln!(f, "  {},", string(path))
    } else {
        writeln!(f, "  {{ path = {}, except = {} }},", string(path), list(except))
    }
}

/// `text` as a TOML string.
fn string(text: &str) -> toml::Value {
    text.into()
}

fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> toml::Value {
    toml::Value::Array(items.into_iter().map(|item| string(item.as_ref())).collect())
}
