//! The agent's BGP and BFD against BIRD, FRR and GoBGP, judged from the routers' own tables.

/// A test for each of these kinds of router, from a function that takes the kind.
macro_rules! against {
    ($makes:tt: $($test:ident),+ $(,)?) => { $(against!(@one $makes $test);)+ };
    (@one [$($name:ident $kind:ident),+] $test:ident) => {
        mod $test {
            $(#[test]
            fn $name() -> anyhow::Result<()> {
                super::$test(lodestone_tests::routers::RouterKind::$kind)
            })+
        }
    };
}

mod bfd;
mod guide;
mod session_errors;
mod sessions;

use lodestone_tests::routers::{Router, RoutingNode, Table};

const ADDRESSES: [&str; 2] = ["203.0.113.130", "2001:db8:113::130"];
const PREFIXES: [&str; 2] = ["203.0.113.130/32", "2001:db8:113::130/128"];

/// Waits until the router has these routes and no others.
fn until_routes(node: &mut RoutingNode, router: &Router, prefixes: &[&str]) -> Table {
    let has_all = |table: &Table| prefixes.iter().all(|prefix| table.contains_key(*prefix));
    node.until(|_| router.table(), |table| table.len() == prefixes.len() && has_all(table))
}
