//! Asking the agent whether a pod may start, and deciding without it if it is away.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow, bail};
use aya::maps::{Map, MapData};
use lodestone_cni::guard::{self, Labels};
use lodestone_cni::{ANSWER_TIMEOUT, Answer, Attachment, Interface, Request, Settings, socket};
use lodestone_ebpf::{AddressEntry, Ip};

pub struct StartingPod {
    pub sandbox: String,
    pub attachment: Attachment,
    /// The labels and annotations are `None` if the runtime has not passed them.
    pub labels: Option<Labels>,
    pub annotations: Option<Labels>,
}

impl StartingPod {
    pub fn admit(self, by: Interface, settings: &Settings) -> Result<()> {
        let Self { sandbox, attachment, labels, annotations } = self;
        // If the mark cannot be written, the agent reports that the pod started without the hook.
        let _ = File::create(by.mark(&settings.state_dir, &sandbox));
        let guarded = guard::may_have_an_identity(
            &settings.state_dir,
            &attachment.namespace,
            labels.as_ref(),
            annotations.as_ref(),
        );
        let request = Request { attachment, guarded };
        match ask(settings, &request) {
            Ok(answer) => answer.map_err(|refusal| anyhow!(refusal)),
            Err(error) if guarded => bail!(
                "this pod may have an outbound identity, so it waits for the agent on its node: \
                 {error}"
            ),
            Err(_) => remove_previous_pod(settings, &request.attachment),
        }
    }
}

fn ask(settings: &Settings, request: &Request) -> Result<Answer> {
    let mut stream = UnixStream::connect(socket(&settings.state_dir))?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    writeln!(stream, "{}", serde_json::to_string(request)?)?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// Removes the entries of any earlier pod that had this pod's address. With no agent running to do
/// so, the new pod would get the earlier one's traffic.
fn remove_previous_pod(settings: &Settings, attachment: &Attachment) -> Result<()> {
    // No map means no programs, as after a reboot.
    let Ok(map) = MapData::from_pin(settings.maps_dir.join("ADDRESSES")) else { return Ok(()) };
    let mut addresses = aya::maps::HashMap::<_, Ip, AddressEntry>::try_from(Map::HashMap(map))?;
    for ip in &attachment.addresses {
        let key = Ip::from(*ip);
        if addresses.get(&key, 0).is_ok_and(|address| address.pod().is_some()) {
            // This fails harmlessly if the earlier pod had no identity.
            let _ = lodestone_netfilter::table::forget_pod(*ip);
            addresses.remove(&key)?;
        }
    }
    Ok(())
}
