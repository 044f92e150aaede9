//! The wire format of gossip. Replay is harmless: incarnations only rise, so old frames are
//! ignored.

use lodestone_ebpf::{ProbeKey, mix};

use crate::plan::{Incarnations, NodeId};

const KIND: u64 = u64::from_le_bytes(*b"LODEv1 :");
/// Keeps a frame within the smallest MTU that IPv6 allows.
const ENTRIES_PER_FRAME: usize = 76;

/// A hash of all that a node knows, by which its peers tell whether they know the same.
pub fn digest(incarnations: &Incarnations) -> u64 {
    let raised = incarnations.iter().filter(|(_, incarnation)| **incarnation > 0);
    raised.fold(0, |hash, (node, incarnation)| mix(mix(hash, node.0), *incarnation))
}

/// Each frame is little-endian 64-bit words: the kind, the sender's [`digest`], the number of
/// entries, a node and an incarnation for each entry, and the signature.
pub fn encode<'a>(
    key: &'a ProbeKey,
    incarnations: &'a [(NodeId, u64)],
    digest: u64,
) -> impl Iterator<Item = Vec<u8>> {
    incarnations.chunks(ENTRIES_PER_FRAME).map(move |incarnations| {
        let mut words = vec![KIND, digest, incarnations.len() as u64];
        words.extend(incarnations.iter().flat_map(|(node, incarnation)| [node.0, *incarnation]));
        words.push(key.sign(&words));
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    })
}

pub fn decode(key: &ProbeKey, payload: &[u8]) -> Option<(Vec<(NodeId, u64)>, u64)> {
    let words: Vec<_> =
        payload.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)).collect();
    let [KIND, digest, count, ..] = words[..] else { return None };
    // The count marks the end, as Ethernet pads short frames.
    let end = 3 + 2 * usize::try_from(count).ok().filter(|count| *count <= ENTRIES_PER_FRAME)?;
    let incarnations = words
        .get(3..end)?
        .as_chunks()
        .0
        .iter()
        .map(|[node, incarnation]| (NodeId(*node), *incarnation));
    (*words.get(end)? == key.sign(&words[..end])).then(|| (incarnations.collect(), digest))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: ProbeKey = ProbeKey([1, 2]);

    #[test]
    fn many_incarnations_go_in_several_frames_and_come_back() {
        let incarnations: Vec<_> = (0..200).map(|n| (NodeId(n), n + 1)).collect();
        let frames: Vec<_> = encode(&KEY, &incarnations, 7).collect();
        assert!(frames.iter().all(|frame| frame.len() <= 1280));
        let padded = |frame: &Vec<u8>| decode(&KEY, &[frame, &[0; 11][..]].concat()).unwrap().0;
        assert_eq!(frames.iter().flat_map(padded).collect::<Vec<_>>(), incarnations);
    }

    #[test]
    fn any_change_and_any_other_key_is_refused() {
        let frame = encode(&KEY, &[(NodeId(5), 3)], 7).next().unwrap();
        assert_eq!(decode(&ProbeKey([1, 3]), &frame), None);
        for bit in 0..frame.len() * 8 {
            let mut changed = frame.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&KEY, &changed), None);
            assert_eq!(decode(&KEY, &frame[..bit / 8]), None);
        }
    }
}
