//! A complete provisioner, for PureLB. Its argument is the directory of sockets.

use lodestone_provisioner::contract::{ADDRESSES, Class, KEY, PinRule, SOCKET_DIR};
use lodestone_provisioner::{Backend, marks, parameters, serve};
use tonic::Status;

struct PureLb;

impl Backend for PureLb {
    fn name(&self) -> &'static str {
        "purelb.example.com"
    }

    fn pin(&self, class: &Class) -> Result<PinRule, Status> {
        let options = parameters(class, &["options.group"])?.options;
        let group = options.get("group").map_or("default", String::as_str);
        Ok(PinRule {
            annotations: marks([
                ("purelb.io/addresses", ADDRESSES),
                ("purelb.io/service-group", group),
            ]),
            shared_annotations: marks([("purelb.io/allow-shared-ip", KEY)]),
            ..PinRule::default()
        })
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let dir = std::env::args_os().nth(1).unwrap_or_else(|| SOCKET_DIR.into());
    serve(PureLb, dir.as_ref()).await
}
