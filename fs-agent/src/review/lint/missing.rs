//! What the policy that `init` writes today has, and an existing one lacks.

use fs_common::automaton::Rights;

use super::{Finding, Lint, Severity};
use crate::confinement::Confinement;
use crate::policy::rulebook::{Bar, Rulebook};
use crate::policy::{Automaton, CompileError, Policy, Rule};
use crate::text::quoted;

/// The folders in which agents keep their logins, by the name of their preset.
const AGENTS: [(&str, &[u8]); 3] =
    [("claude", b"~/.claude/**"), ("codex", b"~/.codex/**"), ("gemini", b"~/.gemini/**")];

impl Lint {
    /// Adds findings for what `new` guards and the policy of `confinement` does not.
    ///
    /// # Errors
    /// If some rules are too complex to compare.
    pub fn compare_with_new(
        &mut self,
        confinement: &Confinement,
        new: &Policy,
    ) -> Result<(), CompileError> {
        let policy = confinement.terms().policy();
        let lists = [
            ("deny", new.written_deny(), policy.deny(), Rights::READ),
            ("protect", new.protect(), policy.protect(), Rights::WRITE),
        ];
        for (list, wanted, present, right) in lists {
            let mut missing = Vec::new();
            // One with other exceptions is the user's own choice.
            for rule in wanted.iter().filter(|it| present.iter().all(|p| p.pattern != it.pattern)) {
                if takes_more(rule, right, confinement.inside())? {
                    missing.push(as_in_toml(rule));
                }
            }
            if !missing.is_empty() {
                let message = format!(
                    "a new policy would also {list} {}; `fs-agent init --print` has the lines",
                    missing.join(" ")
                );
                self.add(Severity::Note, "missing", None, message);
            }
        }
        if !policy.denies_editor_copies() {
            let message = "a new policy would also deny editors' copies of denied files, such as \
                           .env~; add `deny_editor_copies = true` before the first table";
            self.add(Severity::Note, "missing", None, message.into());
        }
        if let Some(rule) =
            policy.protect().iter().find(|it| it.pattern.as_bstr() == "**/fs-agent.toml")
        {
            let message = "fs-agent.toml needs no protection, since an edit that allows more waits \
                           for approval; this rule only makes checkouts fail";
            self.add(Severity::Note, "obsolete", Some(rule), message.into());
        }
        for (agent, state) in AGENTS.iter().filter(|it| !policy.profiles().contains_key(it.0)) {
            if let Some(rule) = policy.host().grants().find(|it| it.pattern.as_bstr() == state) {
                let message = format!(
                    "every command can read the login and transcripts of {agent}; replace its grants \
                     with the profile that `fs-agent init --agent {agent} --print` shows"
                );
                self.add(Severity::Warning, "agent-login", Some(rule), message);
            }
        }
        if let Some(message) = package_hooks(confinement) {
            self.add(Severity::Note, "package-hooks", None, message);
        }
        self.findings.sort_by_key(|finding| finding.severity);
        Ok(())
    }

    fn add(
        &mut self,
        severity: Severity,
        code: &'static str,
        rule: Option<&Rule>,
        message: String,
    ) {
        let (rule, source) = rule.map(|it| (it.pattern.to_string(), it.source.clone())).unzip();
        self.findings.push(Finding { severity, code, rule, source, message });
    }
}

/// What to tell the user if a run can change hook commands in the workspace's `package.json`.
pub(crate) fn package_hooks(confinement: &Confinement) -> Option<String> {
    let file =
        Some(confinement.layout().workspace().join("package.json")).filter(|it| it.is_file())?;
    if !confinement.inside().rights_of(b"package.json").contains(Rights::WRITE) {
        return None;
    }
    let text = std::fs::read_to_string(file).ok()?;
    let package: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    let keys = ["lint-staged", "simple-git-hooks", "husky"].into_iter();
    let keys: Vec<_> = keys.filter(|key| package.get(key).is_some()).collect();
    (!keys.is_empty()).then(|| format!(
        "package.json holds hook commands ({}), which a run can change and your next commit can run \
         outside the sandbox; move them to that tool's own settings file, or protect package.json",
        keys.join(", ")
    ))
}

/// Whether `rule` takes `right` from some path that has it under `whole`.
fn takes_more(rule: &Rule, right: Rights, whole: &Automaton) -> Result<bool, CompileError> {
    let own = Automaton::new(&Rulebook { layers: Vec::new(), bars: vec![Bar::of(rule, right)] })?;
    Ok(own.witness(whole, |own, whole| !own.contains(right) && whole.contains(right))?.is_some())
}

fn as_in_toml(rule: &Rule) -> String {
    let text = rule.pattern.as_bstr();
    match text.strip_prefix(b"**/") {
        Some(name) => quoted(name).to_string(),
        None => format!("./{}", quoted(text)),
    }
}
