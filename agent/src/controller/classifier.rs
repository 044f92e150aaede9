//! Asking the controller whether a pod has an outbound identity.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lodestone_cni::Attachment;
use lodestone_proto::agent::PodName;
use lodestone_proto::agent::classification::Verdict;
use lodestone_proto::agent::controller_client::ControllerClient;
use tokio::sync::watch;
use tonic::transport::Channel;

use super::connection::{authorized, connect, discover};

const CLASSIFY_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest that a standby replica takes to become the leader.
const CHANGE_OF_LEADER: Duration = Duration::from_secs(30);

/// The channel to the leader, or the time since which there has been none.
pub type LeaderChannel = Result<Channel, Instant>;

#[derive(Clone)]
pub struct Classifier {
    pub(super) discovery_dir: PathBuf,
    pub(super) token_file: PathBuf,
    pub(super) leader: watch::Receiver<LeaderChannel>,
}

impl Classifier {
    /// Returns `None` if no replica answers.
    pub async fn classify(&self, pod: &Attachment) -> Option<Verdict> {
        let log_error = |error: &_| tracing::warn!(pod = pod.name, "cannot classify: {error:#}");
        let leader = self.leader.borrow().clone();
        let verdict = match leader {
            Ok(leader) => self.ask(leader, pod).await.inspect_err(log_error).ok(),
            // The outage is more than a change of leader, so pods should not wait for time-outs.
            Err(since) if since.elapsed() > CHANGE_OF_LEADER => return None,
            Err(_) => None,
        };
        match verdict {
            None => self.ask_every_replica(pod).await.inspect_err(log_error).ok(),
            verdict => verdict,
        }
    }

    /// The answer comes from the API server, so a standby can give it while the leader changes.
    async fn ask_every_replica(&self, pod: &Attachment) -> Result<Verdict> {
        let (ca, addresses) = discover(&self.discovery_dir)?;
        ensure!(!addresses.is_empty(), "no controller is listed");
        let ask = async |address| self.ask(connect(address, ca.clone()).await?, pod).await;
        let mut asking = Vec::new();
        for address in addresses {
            asking.push(Box::pin(ask(address)));
        }
        Ok(futures::future::select_ok(asking).await?.0)
    }

    async fn ask(&self, channel: Channel, pod: &Attachment) -> Result<Verdict> {
        let Attachment { namespace, name, uid, .. } = pod.clone();
        let request = authorized(PodName { namespace, name, uid }, &self.token_file)?;
        let mut client = ControllerClient::new(channel);
        let answer = tokio::time::timeout(CLASSIFY_TIMEOUT, client.classify(request)).await??;
        Ok(answer.get_ref().verdict())
    }
}
