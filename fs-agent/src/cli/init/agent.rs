//! What each coding agent's CLI needs.
//!
//! Its state is readable, and only the parts that are listed are writable: the rest holds hooks,
//! servers and plugins, which a later, unconfined session would run. All of it is granted in a
//! profile, so that no other command can read the login.

use std::env;
use std::path::{Path, PathBuf};

use super::literal;
use crate::confinement::{Confinement, User};
use crate::review::answer::{Answer, Question};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Agent {
    /// Claude Code
    Claude,
    /// The Codex CLI
    Codex,
    /// The Gemini CLI
    Gemini,
}

#[derive(Debug)]
pub(super) struct Preset {
    pub program: &'static str,
    /// How to start it with its own sandbox off.
    pub command: &'static str,
    pub advice: &'static str,
    /// The variable that moves its state, and the usual place.
    state: (Option<&'static str>, &'static str),
    /// What it reads besides.
    read: &'static [&'static str],
    /// What it may write within its state.
    write: &'static [&'static str],
    /// What it has kept there of every project, each with the parts that stay open.
    deny: &'static [(&'static str, &'static [&'static str])],
}

const CLAUDE: Preset = Preset {
    program: "claude",
    command: r#"claude --settings '{"sandbox":{"enabled":false}}'"#,
    advice: "That setting turns off Claude Code's own sandbox; a run refuses the mounts that it needs.",
    state: (Some("CLAUDE_CONFIG_DIR"), "~/.claude"),
    read: &["~/.claude.json", "~/.local/share/claude"],
    write: &[
        "{projects/{claude-project},sessions,todos,tasks,plans,statsig,telemetry}",
        "{.credentials.json*,.oauth_refresh.lock,.storage-write.lock}",
    ],
    deny: &[
        ("projects/*", &["projects/{claude-project}/"]),
        ("{history.jsonl*,file-history,paste-cache,debug}", &[]),
    ],
};

const CODEX: Preset = Preset {
    program: "codex",
    command: "codex --sandbox danger-full-access --disable shell_snapshot",
    advice: "The first option turns off Codex's own sandbox; a run refuses the mounts that it needs.",
    state: (Some("CODEX_HOME"), "~/.codex"),
    read: &[],
    write: &[
        "{sessions,thread-writer-locks,log,installation_id}",
        "{auth.json,version.json,models_cache.json,session_index.jsonl,*.sqlite*}",
    ],
    deny: &[("{history.jsonl,archived_sessions/*,sessions/*/*/*/{codex-others}}", &[])],
};

const GEMINI: Preset = Preset {
    program: "gemini",
    command: "env GEMINI_SANDBOX=false gemini",
    advice: "That variable turns off Gemini's own sandbox; a run cannot reach a container engine.",
    state: (None, "~/.gemini"),
    read: &[],
    write: &[
        "{{tmp,history}/{gemini-project},installation_id,projects.json.lock}",
        "{projects,state,oauth_creds,google_accounts,gemini-credentials}.json*",
    ],
    deny: &[(
        "{tmp,history}/*/*",
        &["{tmp,history}/{gemini-project}/", "{tmp,history}/*/.project_root", "tmp/bin/"],
    )],
};

/// A preset, with the paths that it comes to on this machine.
#[derive(Debug)]
pub(super) struct Needs {
    pub preset: &'static Preset,
    pub read: Vec<String>,
    pub write: Vec<String>,
    /// Each pattern with its exceptions.
    pub deny: Vec<(String, Vec<String>)>,
}

impl Agent {
    /// `defaults` is what a run is allowed with no policy.
    pub fn needs(self, user: &User, defaults: &Confinement) -> Needs {
        let preset = match self {
            Self::Claude => &CLAUDE,
            Self::Codex => &CODEX,
            Self::Gemini => &GEMINI,
        };
        let spell = |path: PathBuf| literal(&user.abbreviate(path.as_os_str().as_encoded_bytes()));
        let (variable, usual) = preset.state;
        let moved = variable.and_then(env::var_os).map(PathBuf::from).filter(|it| it.is_absolute());
        let state = moved.map_or_else(|| usual.into(), |it| spell(it.components().collect()));
        let within = |part: &&str| format!("{state}/{part}");
        let write = preset.write.iter().map(within).collect();
        let deny = preset.deny.iter();
        let deny = deny.map(|(path, except)| (within(path), except.iter().map(within).collect()));
        let deny = deny.collect();
        let mut read = vec![state];
        read.extend(preset.read.iter().map(ToString::to_string));
        let is_closed = |path: &PathBuf| {
            let answer = Answer::new(defaults, Question::Read, Path::new("/"), path);
            answer.is_ok_and(|answer| !answer.decision.allowed)
        };
        read.extend(installation(preset.program).filter(is_closed).map(spell));
        Needs { preset, read, write, deny }
    }
}

/// The file that `program` on `PATH` really is, or the `node_modules` that holds it.
fn installation(program: &str) -> Option<PathBuf> {
    let folders = env::var_os("PATH")?;
    let file = env::split_paths(&folders).find_map(|it| it.join(program).canonicalize().ok())?;
    let modules = file.ancestors().filter(|folder| folder.ends_with("node_modules")).last();
    Some(modules.unwrap_or(&file).into())
}
