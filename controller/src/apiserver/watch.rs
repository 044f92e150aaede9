//! Watches that reconnect by themselves.

use std::fmt::Debug;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Error, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json_object::JsonObject;
use crate::object::Kind;

/// Watches are short, because only a watch's end shows that its connection has silently died. That
/// happens when the API server's machine is lost, or a NAT forgets the connection.
const WATCH_SECONDS: u32 = 20;

/// Pages are small, because one page of every kind is in memory at once.
const PAGE_SIZE: u32 = 250;

/// Lists and then watches, for ever.
pub fn events<K>(api: Api<K>, config: Config) -> impl Stream<Item = Event<K>> + Send
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let path = api.resource_url().to_owned();
    // Kubernetes has ServiceCIDRs only from 1.33.
    let is_optional = path.ends_with("/servicecidrs");
    watcher(api, config.timeout(WATCH_SECONDS).page_size(PAGE_SIZE)).default_backoff().flat_map(
        move |event| {
            stream::iter(match event {
                Ok(event) => vec![event],
                Err(Error::InitialListFailed(kube::Error::Api(status)))
                    if is_optional && status.code == 404 =>
                {
                    vec![Event::Init, Event::InitDone]
                }
                Err(error) => {
                    tracing::warn!(path, %error, "a watch failed");
                    vec![]
                }
            })
        },
    )
}

/// Watches every object of `kind`. Secrets are watched only in the controller's own namespace.
pub fn all(client: &Client, kind: Kind) -> BoxStream<'static, (Kind, Event<Value>)> {
    let untyped = move |event: Event<JsonObject>| match event {
        Event::Init => Event::Init,
        Event::InitApply(object) => Event::InitApply(object.json),
        Event::InitDone => Event::InitDone,
        Event::Apply(object) => Event::Apply(object.json),
        Event::Delete(object) => Event::Delete(object.json),
    };
    let (namespace, config) = match kind {
        // Helm's release Secrets are large, and hold no BGP password.
        Kind::Secret => {
            (client.default_namespace(), Config::default().fields("type!=helm.sh/release.v1"))
        }
        _ => ("", Config::default()),
    };
    let events = events(super::untyped(client, kind, namespace), config);
    events.map(move |event| (kind, untyped(event))).boxed()
}
