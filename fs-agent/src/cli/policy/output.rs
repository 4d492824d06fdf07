//! How reports reach the user.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anstream::{AutoStream, ColorChoice};
use anyhow::Result;
use serde::Serialize;

const ERROR: u8 = 2;

/// Text or JSON.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Format {
    /// Print JSON, one value to a line
    #[arg(long, global = true)]
    pub json: bool,
}

impl Format {
    pub fn write(self, output: &mut String, report: &(impl Display + Serialize)) -> Result<()> {
        self.either(output, report, report)
    }

    pub fn either(
        self,
        output: &mut String,
        text: impl Display,
        json: &impl Serialize,
    ) -> Result<()> {
        if self.json {
            writeln!(output, "{}", terminal_safe(&serde_json::to_string(json)?))?;
        } else if AutoStream::choice(&io::stdout()) == ColorChoice::Never {
            write!(output, "{text}")?;
        } else {
            write!(output, "{text:#}")?;
        }
        Ok(())
    }
}

/// The same JSON, with escapes for the characters that JSON allows but a terminal acts on.
pub fn terminal_safe(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for char in json.chars() {
        let is_plain = char < '\u{7f}'
            || !crate::text::escaped(&*char.encode_utf8(&mut [0; 4])).to_string().starts_with('\\');
        if is_plain {
            safe.push(char);
        } else {
            for unit in char.encode_utf16(&mut [0; 2]) {
                _ = write!(safe, "\\u{unit:04x}");
            }
        }
    }
    safe
}

/// Runs a command whose answer is yes, no or an error, and prints what it wrote.
pub fn conclude(command: impl FnOnce(&mut String) -> Result<bool>) -> ExitCode {
    let mut output = String::new();
    let answer =
        command(&mut output).and_then(|answer| match io::stdout().write_all(output.as_bytes()) {
            // A reader that has seen enough, such as `head`, changes nothing.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(answer),
        });
    answer.map_or_else(
        |error| {
            _ = writeln!(io::stderr(), "fs-agent: {error:#}");
            ExitCode::from(ERROR)
        },
        |answer| ExitCode::from(u8::from(!answer)),
    )
}

/// A count on the terminal, for scans that take long enough to wonder.
pub struct Progress {
    /// When to show it next. `None` if stderr is not a terminal.
    due: Option<Instant>,
    is_shown: bool,
}

impl Progress {
    pub fn new() -> Self {
        let due = io::stderr().is_terminal().then(|| Instant::now() + Duration::from_millis(500));
        Self { due, is_shown: false }
    }

    pub fn show(&mut self, names: usize) {
        if self.due.is_some_and(|due| Instant::now() >= due) {
            _ = write!(io::stderr(), "\rlisted {names} names");
            (self.due, self.is_shown) = (Some(Instant::now() + Duration::from_millis(100)), true);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
