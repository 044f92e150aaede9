//! The pod selectors of a namespace, for nodes to use while they cannot reach the controller.
//!
//! Such a node keeps the selected pods from starting. Selecting too many is safe and too few is
//! not, so every doubt here widens the selection.

use kube::core::Expression;
use lodestone_proto::agent::{Requirement, Selector, Selectors};
use prost::Message;

use crate::cache::Cache;
use crate::object::Key;
use crate::view::IdentityView;

/// A namespace with more selectors, requirements and values than this is sent as one selector of
/// all pods, because tenants write selectors and every node stores them.
const MAX_TERMS: usize = 256;
/// The same limit in bytes, since the schema limits the length of neither keys nor values.
const MAX_BYTES: usize = 16 * 1024;

pub fn for_agents(cache: &Cache, namespace: &str) -> Selectors {
    let (mut selectors, mut terms, mut bytes) = (Vec::new(), 0, 0);
    for (_, identity) in cache.workloads.identities.range(Key::all_in(namespace)) {
        let selector = selectors.push_mut(selector(identity));
        terms += 1 + selector.requirements.iter().map(|one| 1 + one.values.len()).sum::<usize>();
        bytes += selector.encoded_len();
        if terms > MAX_TERMS || bytes > MAX_BYTES {
            selectors = vec![Selector::default()];
            break;
        }
    }
    Selectors { namespace: namespace.into(), selectors }
}

/// An invalid selector yields no requirements, so it selects every pod that it could have meant.
fn selector(identity: &IdentityView) -> Selector {
    Selector { requirements: identity.selector.expressions().filter_map(requirement).collect() }
}

fn requirement(expression: Expression) -> Option<Requirement> {
    let (key, values, negated) = match expression {
        // Agents would read an empty set as "any value", so the requirement is left out.
        Expression::In(_, values) | Expression::NotIn(_, values) if values.is_empty() => {
            return None;
        }
        Expression::In(key, values) => (key, Vec::from_iter(values), false),
        Expression::NotIn(key, values) => (key, Vec::from_iter(values), true),
        Expression::Equal(key, value) => (key, vec![value], false),
        Expression::NotEqual(key, value) => (key, vec![value], true),
        Expression::Exists(key) => (key, Vec::new(), false),
        Expression::DoesNotExist(key) => (key, Vec::new(), true),
    };
    Some(Requirement { key, values, negated })
}
