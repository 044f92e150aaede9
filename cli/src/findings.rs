//! The results of the checks that `explain`, `doctor` and `verify` run.

use anyhow::{Result, bail};
use serde::Serialize;

use crate::output::{Output, has_colour, plain};

#[derive(Serialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum CheckState {
    Ok,
    /// The thing checked works, but needs attention.
    Warning,
    Broken,
    /// The check could not be run.
    Unknown,
}

#[derive(Serialize, Debug)]
pub struct Finding {
    pub check: String,
    pub state: CheckState,
    pub detail: String,
}

#[derive(Serialize, Default, Debug)]
pub struct Findings {
    pub items: Vec<Finding>,
}

impl Findings {
    pub fn add(&mut self, check: impl Into<String>, state: CheckState, detail: impl Into<String>) {
        self.items.push(Finding { check: check.into(), state, detail: detail.into() });
    }

    /// Adds a finding that is ok for `Ok`, and broken for `Err`.
    pub fn add_outcome(&mut self, check: impl Into<String>, outcome: Result<String, String>) {
        match outcome {
            Ok(detail) => self.add(check, CheckState::Ok, detail),
            Err(detail) => self.add(check, CheckState::Broken, detail),
        }
    }

    pub fn first_broken(&self) -> Option<&Finding> {
        self.items.iter().find(|finding| finding.state == CheckState::Broken)
    }

    /// Prints the findings, and then fails with the first broken one, if any.
    pub fn report(&self, output: Output) -> Result<()> {
        let width = self.items.iter().map(|finding| finding.check.len()).max().unwrap_or(0);
        let line = |Finding { check, state, detail }: &Finding| {
            let (word, colour) = match state {
                CheckState::Ok => ("ok     ", 32),
                CheckState::Warning => ("warning", 33),
                CheckState::Broken => ("BROKEN ", 31),
                CheckState::Unknown => ("unknown", 2),
            };
            let word =
                if has_colour() { format!("\x1b[{colour}m{word}\x1b[0m") } else { word.into() };
            format!("{word}  {:width$}  {}\n", plain(check), plain(detail))
        };
        output.print(self, || self.items.iter().map(line).collect())?;
        match self.first_broken() {
            Some(Finding { check, detail, .. }) => bail!("{check}: {detail}"),
            None => Ok(()),
        }
    }
}
