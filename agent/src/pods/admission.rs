//! Answers the runtime's hook, which asks whether a new pod may start.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use lodestone_cni::{Answer, Request, socket};
use lodestone_proto::agent::classification::Verdict;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::events::{Admission, Event};
use crate::controller::Classifier;
use crate::programmer::PodState;

const MAX_REQUEST_BYTES: u64 = 1 << 16;
/// How long to wait for the entry of a pod that the controller says has an identity.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// How long to wait for something that may never come, such as the address of a pending claim.
const SHORT_WAIT: Duration = Duration::from_secs(2);

pub fn listen(state_dir: &Path) -> Result<UnixListener> {
    let path = socket(state_dir);
    crate::util::files::remove(&path)?;
    UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn serve(listener: UnixListener, classifier: Classifier, events: mpsc::Sender<Event>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(answer(stream, classifier.clone(), events.clone())))
            }
            Err(error) => {
                tracing::warn!("cannot take a call from the runtime's hook: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// If this fails the hook gets no answer, and decides as if no agent ran.
async fn answer(
    mut stream: UnixStream,
    classifier: Classifier,
    events: mpsc::Sender<Event>,
) -> Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line).await?;
    let Request { attachment: pod, guarded } = serde_json::from_str(&line)?;

    let (state, states) = watch::channel(None);
    events.send(Event::Starting(Admission { pod: pod.clone(), state })).await?;
    let verdict = classifier.classify(&pod).await;
    let answer = decide(verdict, guarded, states).await;
    if let Err(refusal) = &answer {
        tracing::info!(namespace = pod.namespace, pod = pod.name, "held back: {refusal}");
    }
    Ok(stream.write_all(format!("{}\n", serde_json::to_string(&answer)?).as_bytes()).await?)
}

async fn decide(
    verdict: Option<Verdict>,
    guarded: bool,
    mut states: watch::Receiver<Option<PodState>>,
) -> Answer {
    let mut reaches = async |limit, condition: fn(&Option<PodState>) -> bool| {
        timeout(limit, states.wait_for(condition)).await.is_ok_and(|state| state.is_ok())
    };
    let (limit, refusal) = match verdict {
        Some(Verdict::HasIdentity) => {
            (LONG_WAIT, "the controller has not sent this pod's identity yet")
        }
        // The agent may know the pod from an earlier sandbox.
        None if guarded => (
            SHORT_WAIT,
            "this pod may have an outbound identity, and the controller cannot be reached to say",
        ),
        Some(Verdict::Gone) if guarded => (SHORT_WAIT, "the API server has no such pod"),
        _ => {
            // An ordinary pod's link is hooked only against forged sources, so it starts even if
            // that fails.
            reaches(SHORT_WAIT, Option::is_some).await;
            return Ok(());
        }
    };
    if !reaches(limit, Option::is_some).await {
        return Err("the agent cannot hook this pod's veth, or add its nftables rules".into());
    }
    if !reaches(limit / 2, |state| state.is_some_and(|state| state != PodState::Ordinary)).await {
        return Err(refusal.into());
    }
    reaches(SHORT_WAIT, |state| *state == Some(PodState::Served)).await;
    Ok(())
}
