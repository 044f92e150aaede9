//! Waiting for the cluster, with progress on standard error.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lodestone_api::condition::READY;
use lodestone_api::{PublicIPClaim, Reason};

use crate::cluster::Cluster;
use crate::output::plain;

/// The result of one poll. `Err` says what is still missing.
pub type Progress<T = ()> = Result<T, String>;

const NO_CONTROLLER: &str = "The controller has not looked at it yet. If this lasts, ask an admin to run kubectl \
    publicip doctor.";

impl Cluster {
    /// Polls `look` until it succeeds or the timeout passes. `what` completes "Waiting until …".
    pub async fn until<T>(
        &self,
        what: &str,
        mut look: impl AsyncFnMut() -> Result<Progress<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        let spinner = ProgressBar::new_spinner()
            .with_style(ProgressStyle::with_template("{spinner} {wide_msg}")?)
            .with_finish(ProgressFinish::AndClear);
        let mut shown = String::new();
        loop {
            let state = match look().await? {
                Ok(result) => return Ok(result),
                Err(state) => plain(&state),
            };
            if start.elapsed() > self.timeout {
                bail!("gave up waiting until {what}: {state}");
            }
            let line = format!("Waiting until {what}. {state}");
            if spinner.is_hidden() && start.elapsed() > Duration::from_secs(2) && shown != line {
                eprintln!("{line}");
                shown.clone_from(&line);
            }
            spinner.set_message(line);
            tokio::time::sleep(
                (start.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(500)),
            )
            .await;
        }
    }

    pub async fn until_claim(
        &self,
        name: &str,
        what: &str,
        look: impl Fn(&PublicIPClaim) -> Result<Progress>,
    ) -> Result<PublicIPClaim> {
        self.until(&format!("claim {name} {what}"), async || {
            let claim = self.api().get(name).await?;
            Ok(look(&claim)?.map(|()| claim))
        })
        .await
    }
}

pub fn condition(claim: &PublicIPClaim, type_: &str) -> Progress {
    if claim.is(type_) { Ok(()) } else { Err(message(claim, type_)) }
}

pub fn message(claim: &PublicIPClaim, type_: &str) -> String {
    claim.condition(type_).map_or(NO_CONTROLLER.into(), |condition| condition.message.clone())
}

/// Succeeds if the claim is Ready, or would be if it had a ready pod.
pub fn routed(claim: &PublicIPClaim) -> Progress {
    let lacks_only_pods =
        claim.condition(READY).is_some_and(|ready| ready.reason == Reason::NoReadyEndpoints);
    if lacks_only_pods { Ok(()) } else { condition(claim, READY) }
}

pub fn unless(holds: bool, state: impl Into<String>) -> Progress {
    if holds { Ok(()) } else { Err(state.into()) }
}
