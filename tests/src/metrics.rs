//! An agent's metrics.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use crate::{Host, Probe, eventually};

pub(crate) const AGENT_PORT: u16 = 9745;

/// The text of one scrape of an agent.
#[derive(Clone, Debug)]
pub struct Metrics(String);

impl Metrics {
    pub async fn of(node: Host) -> Self {
        let scrape = async || {
            Probe::from(node).get(Ipv4Addr::LOCALHOST.into(), AGENT_PORT, "/metrics").await
        };
        Self(eventually(&format!("the agent on {node} serves metrics"), scrape).await)
    }

    /// The sum of the series of `name` that have all these labels; 0 if there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let samples = self.0.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let has = |line: &str, (key, value): &(&str, &str)| {
            ['{', ','].iter().any(|before| line.contains(&format!("{before}{key}=\"{value}\"")))
        };
        let matching = samples.filter(|line| labels.iter().all(|label| has(line, label)));
        matching.map(|line| value(line).expect("a sample ends with its value")).sum()
    }
}

fn value(sample: &str) -> Result<f64> {
    Ok(sample.rsplit_once(' ').context("no value")?.1.parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_only_the_series_with_that_name_and_those_labels() {
        let metrics = Metrics(
            "# HELP flows Flows.\nflows 7\nflows_limit 100\n\
             drops{reason=\"a\",link=\"eth0\"} 1\ndrops{reason=\"b\",link=\"eth0\"} 2\n\
             drops{reason=\"b\",uplink=\"eth0\"} 4\n"
                .into(),
        );
        assert_eq!(metrics.sum("flows", &[]), 7.0);
        assert_eq!(metrics.sum("drops", &[("link", "eth0")]), 3.0);
        assert_eq!(metrics.sum("drops", &[("link", "eth0"), ("reason", "b")]), 2.0);
        assert_eq!(metrics.sum("drops", &[("reason", "c")]), 0.0);
    }
}
