//! What the controller keeps of a ResourceQuota.

use lodestone_api::CLAIM_QUOTA;
use serde_json::Value;

use super::json::items;

/// The hard limit of a ResourceQuota on claims. A quota with scopes has none, because scopes apply
/// only to pods and volumes.
pub fn claim_quota(quota: &Value) -> Option<usize> {
    if items(&quota["spec"]["scopes"]).next().is_some()
        || quota["spec"]["scopeSelector"].is_object()
    {
        return None;
    }
    // The API server writes a quantity in its canonical form, so 2000 is "2k".
    let quantity = quota["spec"]["hard"][CLAIM_QUOTA].as_str()?;
    Some(parse_size::parse_size(quantity).map_or(usize::MAX, |count| count as usize))
}
