//! Sends a [`Write`] to the API server, and classifies the answer.

use anyhow::Result;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::Status;
use serde::Deserialize;

use super::{FIELD_MANAGER, in_time, untyped};
use crate::write::{Op, Outcome, Write};

pub async fn perform(client: &Client, write: &Write) -> Outcome {
    in_time(send(client, write)).await.unwrap_or_else(|error| match error.downcast_ref() {
        Some(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Outcome::Stale,
        Some(kube::Error::Api(status)) if is_namespace_terminating(status) => Outcome::Stale,
        Some(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
            Outcome::Refused(status.message.clone())
        }
        _ => Outcome::Failed(format!("{error:#}")),
    })
}

fn is_namespace_terminating(status: &Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| cause.reason == "NamespaceTerminating")
}

async fn send(client: &Client, write: &Write) -> Result<Outcome> {
    for absence in &write.provided {
        let api = untyped(client, absence.kind, &absence.key.namespace);
        if !absence.holds(api.get_opt(&absence.key.name).await?.map(|object| object.json).as_ref())
        {
            return Ok(Outcome::Stale);
        }
    }
    let (api, name) = (untyped(client, write.kind, &write.key.namespace), &write.key.name);
    let field_manager = Some(FIELD_MANAGER.into());
    let patching = PatchParams { field_manager: field_manager.clone(), ..PatchParams::default() };
    let stored = match &write.op {
        Op::Create(object) => {
            let params = PostParams { field_manager, dry_run: false };
            Some(api.create(&params, &Deserialize::deserialize(object)?).await?)
        }
        Op::Patch(patch) => Some(api.patch(name, &patching, &Patch::Merge(patch)).await?),
        Op::PatchStatus(patch) => {
            Some(api.patch_status(name, &patching, &Patch::Merge(patch)).await?)
        }
        Op::Delete { version } => {
            let unchanged = Preconditions { resource_version: version.clone(), uid: None };
            api.delete(name, &DeleteParams::default().preconditions(unchanged)).await?.left()
        }
    };
    Ok(Outcome::Done(stored.map(|object| object.json)))
}
