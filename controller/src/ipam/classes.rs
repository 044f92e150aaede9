//! Which class is the default, and whether a class hands out addresses.

use std::net::IpAddr;

use lodestone_api::{DEFAULT_CLASS_ANNOTATION, PublicIPClass, Reason};

use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::object::MetaExt;
use crate::provisioning::provisioner;

pub fn is_default(class: &PublicIPClass) -> bool {
    let value = class.metadata.annotation(DEFAULT_CLASS_ANNOTATION);
    value.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

/// The default class. Two defaults are an error and are not ranked, because a claim would keep an
/// address from the wrong class for good.
pub fn default(cache: &Cache) -> Result<&String, Cause> {
    let classes = cache.inventory.classes.iter();
    let defaults =
        classes.filter(|(_, class)| is_default(class) && !class.metadata.is_terminating());
    match defaults.map(|(name, _)| name).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(Cause::new(
            Reason::NoDefaultClass,
            format!(
                "No class is the default. Set spec.className, or ask an admin to annotate a class \
                 with {DEFAULT_CLASS_ANNOTATION}=true."
            ),
        )),
        ref several => Err(Cause::new(
            Reason::SeveralDefaultClasses,
            format!(
                "Classes {} are all the default. Set spec.className, or ask an admin to keep one.",
                list(several)
            ),
        )),
    }
}

pub fn check_open(cache: &Cache, name: &str) -> Result<(), Cause> {
    let refuse = |reason, text: &str| Err(Cause::new(reason, format!("Class {name} {text}")));
    let Some(class) = cache.inventory.classes.get(name) else {
        return refuse(
            Reason::ClassNotFound,
            "does not exist. Ask an admin to create it, or name another.",
        );
    };
    provisioner::check(cache, name)?;
    if class.metadata.is_terminating() {
        refuse(Reason::ClassTerminating, "is being deleted, and goes with its last PublicIP.")
    } else if let Some(error) = &cache.inventory.pools[name].error {
        refuse(Reason::InvalidClass, &format!("hands out nothing until an admin fixes {error}."))
    } else if cache.settings.paused {
        refuse(
            Reason::Paused,
            "hands out nothing until an admin unsets the chart's pauseAllocation.",
        )
    } else if class.spec.paused {
        refuse(Reason::Paused, "hands out nothing until an admin unsets its spec.paused.")
    } else if cache.nodes.links.is_empty() && class.is_ours() {
        refuse(
            Reason::WaitingForAgents,
            "waits for an agent to report which addresses the network itself uses. Check that the \
             lodestone-agent pods run.",
        )
    } else {
        Ok(())
    }
}

pub fn recently_freed(class: &PublicIPClass) -> impl Iterator<Item = IpAddr> {
    class.status.iter().flat_map(|status| &status.recently_freed).flat_map(|ip| ip.parse())
}
