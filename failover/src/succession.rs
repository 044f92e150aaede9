//! Which node attracts an address. Every agent and the controller compute the same answer.
//!
//! Each node has an *incarnation*, a number that only rises. A peer that declares the node lost
//! makes it odd. When the node is back, it picks an even number above every incarnation that it
//! knows. Nodes gossip incarnations and keep the highest, so they come to agree with no leader.

use lodestone_proto::agent::L2;

pub const fn is_lost(incarnation: u64) -> bool {
    incarnation % 2 == 1
}

/// Returns the first candidate that has not been lost since it was listed, or else the one that has
/// been back the longest. A node that returns therefore takes nothing from one that is serving.
/// Returns `None` until the controller has named a holder.
pub fn holder(l2: &L2, incarnation_of: impl Fn(&str) -> u64) -> Option<&str> {
    let standbys = l2.standbys.iter().map(|standby| (&*standby.node, standby.incarnation));
    let candidates = std::iter::once((&*l2.holder, l2.holder_incarnation)).chain(standbys);
    let seniority = |&(node, listed): &(&str, u64)| {
        let incarnation = incarnation_of(node).max(listed);
        (is_lost(incarnation), if incarnation == listed { 0 } else { incarnation })
    };
    candidates.min_by_key(seniority).map(|(node, _)| node).filter(|_| !l2.holder.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use lodestone_proto::agent::Standby;

    #[test]
    fn an_address_moves_only_when_its_holder_is_lost() {
        let standbys = ["b", "c"].map(|node| Standby { node: node.into(), incarnation: 0 }).into();
        let l2 = L2 { holder: "a".into(), standbys, ..L2::default() };
        for (incarnations, expected, event) in [
            ([0, 0, 0], "a", "all are well"),
            ([0, 1, 0], "a", "a standby is lost"),
            ([1, 0, 0], "b", "the holder is lost"),
            ([2, 0, 0], "b", "and returns"),
            ([2, 1, 0], "c", "the next is lost"),
            ([2, 4, 0], "c", "and returns"),
            ([2, 4, 1], "a", "the last is lost"),
            ([3, 4, 6], "b", "the first is lost again"),
            ([8, 4, 6], "b", "and returns again"),
        ] {
            let incarnation_of = |node: &str| incarnations[usize::from(node.as_bytes()[0] - b'a')];
            assert_eq!(holder(&l2, incarnation_of), Some(expected), "{event}");
        }
        assert_eq!(holder(&L2 { holder: String::new(), ..l2 }, |_| 0), None);
    }
}
