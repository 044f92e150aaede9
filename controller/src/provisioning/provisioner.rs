//! Turns a provisioner's answers into the reason why its class cannot be used.

use lodestone_api::Reason;

use crate::cache::Cache;
use crate::cause::Cause;
use crate::view::ProvisionerError;

/// Fails if the class belongs to another backend whose provisioner is missing or failing.
pub fn check(cache: &Cache, name: &str) -> Result<(), Cause> {
    let Some(class) = cache.inventory.classes.get(name).filter(|class| !class.is_ours()) else {
        return Ok(());
    };
    let provisioner = &class.spec.provisioner;
    let refuse = |reason, text: &str| {
        Err(Cause::new(reason, format!("Class {name} has the provisioner {provisioner}, {text}")))
    };
    let Some(answers) = cache.inventory.provisioners.get(name) else {
        return refuse(Reason::WaitingForProvisioner, "which has yet to answer.");
    };
    match &answers.error {
        Some(ProvisionerError::Absent) => refuse(
            Reason::UnsupportedProvisioner,
            "which does not run beside the controller. An admin adds it in the \
             chart's provisioners.",
        ),
        Some(ProvisionerError::CannotPin) => refuse(
            Reason::CannotPin,
            "whose backend cannot give a Service a chosen address, so none could be kept. Use \
             another class.",
        ),
        Some(ProvisionerError::InvalidClass(why)) => {
            refuse(Reason::InvalidClass, &format!("which refuses it: {why}"))
        }
        Some(ProvisionerError::Failed(why)) => {
            refuse(Reason::ProvisionerFailed, &format!("which fails: {why}"))
        }
        None if !answers.allocates && !class.spec.parameters.addresses.is_empty() => refuse(
            Reason::InvalidClass,
            "which only adopts addresses. Remove parameters.addresses, and create PublicIPs with \
             source.providerRef.",
        ),
        None => Ok(()),
    }
}
