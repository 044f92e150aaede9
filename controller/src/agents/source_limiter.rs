//! Limits concurrent work by source address, so that a source which never stops asking cannot
//! starve the others.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};

const AT_ONCE: usize = 16;
const AT_ONCE_FOR_A_SOURCE: usize = 2;
/// A source's slot stays taken this long after a failure, which slows down repeated bad requests.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

pub struct SourceLimiter {
    all: Semaphore,
    by_source: Mutex<BTreeMap<Option<IpAddr>, Weak<Semaphore>>>,
}

impl Default for SourceLimiter {
    fn default() -> Self {
        Self { all: Semaphore::new(AT_ONCE), by_source: Mutex::default() }
    }
}

impl SourceLimiter {
    /// Runs `work` once `source` has a free slot. The slot stays taken until the work ends, even if
    /// the caller has gone away.
    pub async fn run<T: Send + 'static, E: Send + 'static>(
        self: &Arc<Self>,
        source: Option<IpAddr>,
        work: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> anyhow::Result<Result<T, E>> {
        let (own, this) = (self.of(source).await.acquire_owned().await?, self.clone());
        let (answer, answered) = tokio::sync::oneshot::channel();
        tokio::spawn(async move {
            let slot = this.all.acquire().await;
            let outcome = work.await;
            drop(slot);
            let has_failed = outcome.is_err();
            _ = answer.send(outcome);
            if has_failed {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
            drop(own);
        });
        Ok(answered.await?)
    }

    async fn of(&self, source: Option<IpAddr>) -> Arc<Semaphore> {
        let mut by_source = self.by_source.lock().await;
        by_source.get(&source).and_then(Weak::upgrade).unwrap_or_else(|| {
            let new = Arc::new(Semaphore::new(AT_ONCE_FOR_A_SOURCE));
            by_source.retain(|_, other| other.strong_count() > 0);
            by_source.insert(source, Arc::downgrade(&new));
            new
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn a_source_that_never_stops_asking_leaves_room_for_another() {
        let limiter = Arc::new(SourceLimiter::default());
        let [tenant, node] = [[10, 0, 0, 1], [10, 0, 0, 2]].map(|ip| Some(IpAddr::from(ip)));
        for _ in 0..10 * AT_ONCE {
            let limiter = limiter.clone();
            tokio::spawn(async move { limiter.run(tenant, pending::<Result<(), ()>>()).await });
        }
        while limiter.all.available_permits() == AT_ONCE {
            tokio::task::yield_now().await;
        }
        let answer = limiter.run(node, ready(Ok::<_, ()>("node2")));
        let answer = tokio::time::timeout(Duration::from_mins(1), answer).await;
        assert_eq!(answer.unwrap().unwrap(), Ok("node2"));
    }
}
