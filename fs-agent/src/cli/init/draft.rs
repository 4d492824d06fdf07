//! The text of a first policy. Every rule that `init` adds is in it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use super::agent::Needs;
use super::language::Language;

const PROTECTED: &str = r#"  # Git runs what these hold, outside the sandbox. Commits, branches, merges and stashes work.
  ".git/{hooks,config,config.worktree,commondir,modules}",
  ".git/worktrees/*/{hooks,config,config.worktree,commondir,gitdir,modules,rebase-merge}",
  ".git/rebase-merge", # A rebase's plan can hold commands. Remove this line to let a run rebase.
  "./{.husky,.githooks,.pre-commit-config.yaml,lefthook*.yml}",
  # A nested repository, bare or not, would bring hooks and settings of its own.
  { path = ".git", except = ["./.git/*"] },
  { path = "HEAD", except = ["./.git/"] },
  "fs-agent.toml", # One in a subfolder would govern the runs that start there."#;

#[derive(Debug)]
pub(super) struct Draft {
    pub languages: Vec<&'static Language>,
    /// Patterns for the folders that hold other people's code.
    pub dependencies: BTreeSet<String>,
    /// Patterns for the other files that this repository runs or includes.
    pub git_files: BTreeSet<String>,
    pub agents: Vec<Needs>,
}

impl Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# What `fs-agent run` allows here. `fs-agent policy show` draws the result.")?;
        writeln!(
            f,
            "# A run cannot change this file. Its network and environment are not restricted."
        )?;

        writeln!(
            f,
            "\n# Neither readable nor writable. A bare name applies at any depth.\ndeny = ["
        )?;
        self.rule(f, ".env", &[])?;
        self.rule(f, ".env.*", &[".env*.{example,sample,template,dist}"])?;
        self.rule(f, "*.pem", &["cacert.pem"])?;
        self.rule(f, "{*.key,*.p12,*.pfx,id_rsa,id_ecdsa,id_ed25519}", &[])?;
        writeln!(f, r#"  "{{.netrc,.pypirc,.git-credentials}}","#)?;

        writeln!(f, "]\n\n# Never writable, except under `fs-agent run --unprotect REASON`.")?;
        writeln!(f, "protect = [\n{PROTECTED}")?;
        if !self.git_files.is_empty() {
            writeln!(f, "  # This repository runs or includes these too.")?;
            self.git_files.iter().try_for_each(|file| writeln!(f, "  {},", string(file)))?;
        }
        for Needs { preset, .. } in &self.agents {
            writeln!(f, "  # The hooks and servers that {} would start.", preset.program)?;
            self.rule(f, preset.settings, &[])?;
        }

        let products = self.languages.iter().flat_map(|language| language.products);
        let writable = list(["src", "tests", ".git"].iter().chain(products));
        writeln!(f, "]\n\n# The rest of the project is writable. To narrow that, start from:")?;
        writeln!(f, "# write = {writable}")?;

        writeln!(f, "\n# Outside it, a run can read system folders and toolchains, and write")?;
        writeln!(f, "# temporary folders and package caches of its own. All else needs a grant.")?;
        self.host(f)
    }
}

impl Draft {
    /// A rule that spares `except`, and the project's dependencies.
    fn rule(&self, f: &mut fmt::Formatter<'_>, path: &str, except: &[&str]) -> fmt::Result {
        let dependencies = self.dependencies.iter().map(String::as_str);
        let except: Vec<_> = except.iter().copied().chain(dependencies).collect();
        if except.is_empty() {
            writeln!(f, "  {},", string(path))
        } else {
            writeln!(f, "  {{ path = {}, except = {} }},", string(path), list(except))
        }
    }

    fn host(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.agents.is_empty() {
            return writeln!(f, "# [host]\n# read = [\"~/datasets\"]");
        }
        writeln!(f, "[host]\nread = {}", list(self.agents.iter().flat_map(|agent| &agent.read)))?;
        writeln!(f, "# An agent's history and login, but not its settings, hooks or plugins.")?;
        writeln!(f, "write = [")?;
        let mut parts = self.agents.iter().flat_map(|agent| &agent.write);
        parts.try_for_each(|part| writeln!(f, "  {},", string(part)))?;
        writeln!(f, "]")
    }
}

/// `text` as a TOML string.
fn string(text: &str) -> toml::Value {
    text.into()
}

fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> toml::Value {
    toml::Value::Array(items.into_iter().map(|item| string(item.as_ref())).collect())
}
