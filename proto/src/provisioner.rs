//! Controller to provisioner: see `provisioner.proto`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

tonic::include_proto!("lodestone.provisioner.v1");

pub const DEADLINE: Duration = Duration::from_secs(10);
/// Where the chart mounts the directory of sockets, in the controller and in each provisioner.
pub const SOCKET_DIR: &str = "/run/provisioners";

pub const ADDRESSES: &str = "{addresses}";
pub const IDS: &str = "{ids}";
pub const KEY: &str = "{key}";

pub type Client = provisioner_client::ProvisionerClient<Channel>;

/// The path of a provisioner's socket, or `None` if its name has a slash.
pub fn socket(dir: &Path, provisioner: &str) -> Option<PathBuf> {
    (!provisioner.contains('/')).then(|| dir.join(format!("{provisioner}.sock")))
}

pub async fn connect(socket: &Path) -> Result<Client, tonic::transport::Error> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
    Ok(Client::new(endpoint.connect_timeout(DEADLINE).connect().await?))
}

/// Builds a request that carries the deadline, so that both ends give up at the same time.
pub fn request<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.set_timeout(DEADLINE);
    request
}

impl Info {
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities().any(|declared| declared == capability)
    }
}

impl PinRule {
    /// Bounds the keys' total length, as the controller records them in a condition's message.
    const MAX_KEY_BYTES: usize = 768;

    pub fn check(&self) -> Result<(), &'static str> {
        let mut values = self.annotations.values().chain(self.labels.values());
        let keys = || self.annotations.keys().chain(self.shared_annotations.keys());
        let all_keys = || keys().chain(self.labels.keys());
        if !values.any(|value| value.contains(ADDRESSES) || value.contains(IDS)) {
            Err("its pin has neither {addresses} nor {ids}")
        } else if all_keys().any(|key| key.is_empty() || key.contains([' ', ','])) {
            Err("its pin has a key that Kubernetes would refuse")
        } else if all_keys().map(|key| key.len() + 16).sum::<usize>() > Self::MAX_KEY_BYTES {
            Err("its pin has too many keys")
        } else if keys().any(|key| self.rival_annotations.contains(key)) {
            Err("its pin sets an annotation that it also removes")
        } else {
            Ok(())
        }
    }
}
