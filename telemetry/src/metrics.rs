//! Metrics whose values are read at each scrape.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// One time series: its labels and its value.
pub type Series = (Vec<(&'static str, String)>, u64);

/// One metric: its name, its type, its line of help and its series.
pub type MetricFamily = (&'static str, MetricType, &'static str, Vec<Series>);

pub fn encode_family(
    encoder: &mut DescriptorEncoder<'_>,
    (name, kind, help, series): &MetricFamily,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
    for (labels, value) in series {
        let metric = family.encode_family(labels)?;
        match kind {
            MetricType::Counter => ConstCounter::new(*value).encode(metric)?,
            _ => ConstGauge::new(i64::try_from(*value).unwrap_or(i64::MAX)).encode(metric)?,
        }
    }
    Ok(())
}
