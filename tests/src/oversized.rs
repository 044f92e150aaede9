//! The parts of objects that are as large as the limits allow, or larger.

use serde_json::{Value, json};

use crate::Family;

/// Ports 1 to `count`, which all lead to `target`.
pub fn tcp_ports(count: usize, target: u16) -> Value {
    (1..=count).map(|n| json!({"name": format!("p{n}"), "port": n, "targetPort": target})).collect()
}

/// Returns `count` source ranges, none of which contains a host of the lab.
pub fn source_ranges(family: Family, count: usize) -> Vec<String> {
    let range = |n: usize| match family {
        Family::V4 => format!("100.{}.{}.0/25", 64 + n / 256, n % 256),
        Family::V6 => format!("2001:db8:ffff:{n:x}::/65"),
    };
    (0..count).map(range).collect()
}

/// Returns `count` address ranges, each of which splits into 150 CIDRs.
pub fn wide_ranges(count: usize) -> Vec<String> {
    let range = |n| format!("3fff:0:{n:x}:1:1:1:1:1-3fff:0:{n:x}:fffe:fffe:fffe:fffe:fffe");
    (0..count).map(range).collect()
}
