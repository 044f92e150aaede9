//! Lives on the wire. News needs no guard against replay: lives only rise, so old news is no news.

use lodestone_ebpf::ProbeKey;

use crate::plan::buckets::NodeId;

const KIND: u64 = u64::from_le_bytes(*b"LODEv1 :");
/// Fits the smallest MTU that IPv6 allows.
const LIVES_PER_FRAME: usize = 76;

/// Words: the kind, the sender's digest, the number of lives, each node and life, the signature.
pub fn encode<'a>(
    key: &'a ProbeKey,
    incarnations: &'a [(NodeId, u64)],
    digest: u64,
) -> impl Iterator<Item = Vec<u8>> {
    incarnations.chunks(LIVES_PER_FRAME).map(move |incarnations| {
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
    // A short frame is padded.
    let end = 3 + 2 * usize::try_from(count).ok().filter(|count| *count <= LIVES_PER_FRAME)?;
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
    fn many_lives_go_in_several_frames_and_come_back() {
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
