//! Shell completions and man pages, made from the definitions that `--help` shows.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context as _;
use clap::CommandFactory;

use super::Arguments;
use super::policy::conclude;
use crate::text::quoted;

#[derive(Debug, clap::Subcommand)]
pub(super) enum ManualCommand {
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(fs-agent completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    #[command(after_help = "Example:\n  fs-agent man ~/.local/share/man/man1")]
    Man {
        /// Where to put them; it is made if need be
        folder: PathBuf,
    },
}

impl ManualCommand {
    pub(super) fn run(self) -> ExitCode {
        conclude(|output| {
            match self {
                Self::Completions { shell } => {
                    let mut script = Vec::new();
                    clap_complete::generate(
                        shell,
                        &mut Arguments::command(),
                        "fs-agent",
                        &mut script,
                    );
                    // clap_complete spells the dash in our name in two ways, and so for bash would
                    // complete nothing after a command.
                    *output = str::from_utf8(&script)?.replace("fs__subcmd__agent", "fs__agent");
                }
                Self::Man { folder } => std::fs::create_dir_all(&folder)
                    .and_then(|()| clap_mangen::generate_to(Arguments::command(), &folder))
                    .with_context(|| {
                        format!("cannot write in {}", quoted(folder.as_os_str().as_encoded_bytes()))
                    })?,
            }
            Ok(true)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use clap::{Command, Parser};

    use super::*;

    /// `command` and all beneath it.
    fn family(command: &Command) -> Vec<&Command> {
        let beneath = command.get_subcommands().filter(|it| it.get_name() != "help");
        beneath.flat_map(family).chain([command]).collect()
    }

    fn built() -> Command {
        let mut command = Arguments::command();
        command.build();
        command
    }

    /// Parses each `fs-agent` command in a line of shell, and counts them.
    fn parse(line: &str) -> usize {
        let plain = line.replace("DIGEST", &"0".repeat(64)).replace("; ", " ; ");
        let plain = match plain.split_once("<(").and_then(|(a, b)| Some((a, b.split_once(')')?))) {
            Some((before, (inner, after))) => format!("{before}FILE{after} ; {inner}"),
            None => plain,
        };
        let words = shlex::split(&plain).unwrap_or_else(|| panic!("{line}"));
        let commands = words.split(|word| ["|", ";", "&&", ">", ">>", "$"].contains(&&**word));
        let ours = commands.filter(|words| words.first().is_some_and(|first| first == "fs-agent"));
        let parsed: Result<Vec<_>, _> = ours.map(Arguments::try_parse_from).collect();
        parsed.unwrap_or_else(|error| panic!("{line}\n{error}")).len()
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        for command in family(&built()) {
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            // The steps of a task make sense only together, in the help of `task`.
            let is_step = command.get_bin_name().is_some_and(|name| name.contains(" task "));
            assert!(examples.lines().map(parse).sum::<usize>() > 0 || is_step, "{command}");
        }
    }

    #[test]
    fn every_report_can_be_json() {
        let no_reports = ["run", "daemon", "revoke", "release", "completions", "man"];
        for command in family(&built()).into_iter().filter(|it| !it.has_subcommands()) {
            let has_json = command.get_arguments().any(|it| it.get_long() == Some("json"));
            assert!(has_json || no_reports.contains(&command.get_name()), "{command}");
        }
    }

    #[test]
    fn every_command_that_the_manual_shows_parses() {
        let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let pages = top.join("docs").read_dir().unwrap().map(|page| page.unwrap().path());
        let mut parsed = 0;
        for page in pages.chain([top.join("README.md")]) {
            let text = std::fs::read_to_string(page).unwrap();
            for (language, block) in text.split("```").filter_map(|it| it.split_once('\n')) {
                let is_typed = |line: &&str| language == "sh" || line.starts_with("$ ");
                parsed += block.lines().filter(is_typed).map(parse).sum::<usize>();
            }
        }
        assert!(parsed > 20, "{parsed}");
    }
}
