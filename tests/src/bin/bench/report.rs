//! Results: as a table, as JSON, and in the docs.

use std::fs;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use xtask::workspace;

use crate::chart;

/// One result beside its baseline. Lower is better.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    unit: &'static str,
    pub ours: f64,
    pub baseline: f64,
    pub baseline_name: &'static str,
    /// The lowest and highest samples.
    ours_range: [f64; 2],
    baseline_range: [f64; 2],
}

impl Row {
    /// Takes the median of each side's samples.
    pub fn new(
        name: String,
        unit: &'static str,
        ours: Vec<f64>,
        baseline_name: &'static str,
        baseline: Vec<f64>,
    ) -> Self {
        let [(ours, ours_range), (baseline, baseline_range)] =
            [ours, baseline].map(|mut samples| {
                samples.sort_by(f64::total_cmp);
                let at = |index: usize| rounded(samples[index]);
                (at(samples.len() / 2), [at(0), at(samples.len() - 1)])
            });
        // Print each row at once, because the full table comes minutes later.
        xtask::progress::step(format_args!("{name}: {ours} against {baseline} {unit}"));
        Self { name, unit, ours, baseline, baseline_name, ours_range, baseline_range }
    }

    pub fn against_target(name: &str, unit: &'static str, ours: f64, target: f64) -> Self {
        Self::new(name.into(), unit, vec![ours], "the target", vec![target])
    }

    fn line(&self) -> String {
        let figure = |median: f64, [low, high]: [f64; 2]| match low == high {
            true => median.to_string(),
            false => format!("{median} ({low}–{high})"),
        };
        let ours = figure(self.ours, self.ours_range);
        let baseline = figure(self.baseline, self.baseline_range);
        let Self { name, unit, baseline_name, .. } = self;
        let ratio = Some(self.baseline / self.ours).filter(|ratio| ratio.is_finite());
        let ratio = ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        format!("| {name} | {unit} | {ours} | {baseline_name}: {baseline} | {ratio} |\n")
    }
}

fn rounded(value: f64) -> f64 {
    if value >= 100.0 { value.round() } else { (value * 10.0).round() / 10.0 }
}

fn table(rows: &[Row]) -> String {
    let heading = "| Case | Unit | Lodestone | Baseline | Baseline ÷ Lodestone |\n\
                   | --- | --- | --- | --- | --- |\n";
    rows.iter().map(Row::line).fold(heading.into(), |table, line| table + &line)
}

pub struct Report {
    rows: Vec<Row>,
    records: bool,
}

impl Report {
    pub fn new(records: bool) -> Self {
        Self { rows: Vec::new(), records }
    }

    pub fn add(&mut self, benchmark: impl ValueEnum, rows: Vec<Row>) -> Result<()> {
        if self.records {
            record(benchmark.to_possible_value().context("it has no name")?.get_name(), &rows)?;
        }
        self.rows.extend(rows);
        Ok(())
    }

    pub fn print(&self, json: bool) -> Result<()> {
        let rows = &self.rows;
        println!("{}", if json { serde_json::to_string_pretty(rows)? } else { table(rows) });
        Ok(())
    }
}

/// Replaces what is between the page's two markers of this name.
fn record(name: &str, rows: &[Row]) -> Result<()> {
    let (docs, marker) = (workspace::root().join("docs"), format!("<!-- {name} -->"));
    let (file, picture) = (docs.join("performance.md"), format!("charts/{name}.svg"));
    let page = fs::read_to_string(&file)?;
    let [before, _, after] = page.split(&marker).collect::<Vec<_>>()[..] else {
        anyhow::bail!("{} must have {marker} twice", file.display());
    };
    workspace::write(&docs.join(&picture), chart::draw(rows))?;
    let section = format!("\n{}\n![The table as bars]({picture})\n", table(rows));
    workspace::write(&file, [before, &section, after].join(&marker))
}
