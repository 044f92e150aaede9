//! Parses the selectors and address lists in a spec, and keeps the first error.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};
use lodestone_api::address::parse_ranges;

use super::json::Labels;
use crate::collections::AddressSet;

/// A label selector, or `None` to match nothing.
pub struct LabelMatcher(pub(super) Option<Selector>);

impl LabelMatcher {
    pub fn is_readable(&self) -> bool {
        self.0.is_some()
    }

    /// The selector's expressions. A selector that could not be parsed has none.
    pub fn expressions(&self) -> impl Iterator<Item = Expression> {
        self.0.clone().into_iter().flatten()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

/// Collects the first error while the fields of a spec are parsed.
#[derive(Default)]
pub struct FirstError(pub Option<String>);

impl FirstError {
    pub fn note<T>(&mut self, field: &str, read: Result<T, impl std::fmt::Display>) -> Option<T> {
        read.map_err(|error| self.0.get_or_insert(format!("spec.{field}: {error}"))).ok()
    }

    pub fn ranges(&mut self, field: &str, entries: &[String]) -> AddressSet {
        let mut set = AddressSet::default();
        let ranges = entries.iter().flat_map(|entry| parse_ranges(entry));
        ranges.filter_map(|range| self.note(field, range)).for_each(|range| set.insert(range));
        set
    }

    pub fn selector(&mut self, field: &str, selector: &Option<LabelSelector>) -> LabelMatcher {
        LabelMatcher(self.note(field, Selector::try_from(selector.clone().unwrap_or_default())))
    }
}

/// Parses exactly one CIDR or address.
pub fn one_network(text: &str) -> Result<IpNet, String> {
    let ranges: Result<Vec<_>, _> = parse_ranges(text).collect();
    let ranges = ranges.map_err(|error| error.to_string())?;
    let networks = |range: &std::ops::RangeInclusive<IpAddr>| {
        lodestone_api::address::networks(*range.start(), *range.end())
    };
    match ranges.iter().flat_map(networks).collect::<Vec<_>>()[..] {
        [network] => Ok(network),
        _ => Err(format!("{text:?} is not one CIDR")),
    }
}
