//! Standard output, in kubectl's formats.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub struct Output {
    /// The format
    #[arg(short = 'o', long = "output", ignore_case = true)]
    format: Option<Format>,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Format {
    Wide,
    Json,
    Yaml,
}

impl Output {
    pub fn is_wide(self) -> bool {
        self.format == Some(Format::Wide)
    }

    pub fn is_json(self) -> bool {
        self.format == Some(Format::Json)
    }

    pub fn is_for_people(self) -> bool {
        matches!(self.format, None | Some(Format::Wide))
    }

    pub fn print(self, data: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        say(match self.format {
            Some(Format::Json) => serde_json::to_string_pretty(data)?,
            Some(Format::Yaml) => serde_saphyr::to_string(data)?,
            _ => for_people(),
        })
    }
}

pub fn say(text: impl AsRef<str>) -> Result<()> {
    let text = text.as_ref().trim_end();
    Ok(if text.is_empty() { Ok(()) } else { writeln!(io::stdout(), "{text}") }?)
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let cell = |text: &String| if text.is_empty() { "<none>".into() } else { plain(text) };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.iter().copied());
    table.add_rows(
        rows.into_iter().map(|row| Vec::from_iter(row.iter().take(header.len()).map(cell))),
    );
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

/// Replaces control characters, so that text from the cluster or a file cannot drive the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

pub fn age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

#[derive(clap::Args, Clone, Copy)]
pub struct Consent {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    pub fn ask(self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        eprint!("{} [y/N] ", plain(question));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(
            matches!(&*answer.trim().to_lowercase(), "y" | "yes"),
            "nothing was changed. --yes skips the question"
        );
        Ok(())
    }
}
