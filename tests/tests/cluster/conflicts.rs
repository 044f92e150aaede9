//! Another host on the segment has an address of a class.

use std::net::IpAddr;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use lodestone_api::address::object_name;
use lodestone_api::condition::READY;
use lodestone_api::{PublicIP, PublicIPPhase};
use lodestone_tests::{Capture, Class, Host, Netns, Scenario, TemporaryChange, eventually};

use crate::steps::{deploy, until_reason};

const RIVAL: Host = Host::Control;

fn give_to_the_rival(address: IpAddr) -> TemporaryChange {
    // The IPv6 address is deprecated, so that the host never picks it as a source.
    let flags = if address.is_ipv4() { "" } else { "nodad preferred_lft 0" };
    let address = format!("{address} dev eth0");
    Netns::from(RIVAL)
        .change(&format!("address add {address} {flags}"), &format!("address del {address}"))
}

async fn until_in_conflict(scenario: &Scenario, address: IpAddr) {
    let (name, mac) = (object_name(address), RIVAL.mac().to_string());
    let says_so = |public_ip: &PublicIP| {
        public_ip.status.as_ref().is_some_and(|status| {
            status.phase == PublicIPPhase::Conflict && status.rival_mac.as_ref() == Some(&mac)
        })
    };
    scenario.until(&name, "names the other host", says_so).await;
    assert!(until_reason(scenario, "web", READY, "Conflict").await.contains(&mac));
    until_an_event_has(scenario, &name, &mac).await;
}

async fn until_an_event_has(scenario: &Scenario, about: &str, text: &str) {
    let selector = format!("involvedObject.name={about},reason=Conflict");
    eventually("an Event tells of the conflict", async || {
        let only_those = kube::api::ListParams::default().fields(&selector);
        let events = Api::<Event>::all(scenario.client()).list(&only_those).await?;
        ensure!(events.iter().flat_map(|event| &event.message).any(|one| one.contains(text)));
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn another_hosts_address_is_not_handed_out_or_announced_and_a_later_rival_is_reported() {
    let scenario = Scenario::shared().await;
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let _first = [ip("203.0.113.28"), ip("2001:db8:113::5:0")].map(give_to_the_rival);
    let ranges = ["203.0.113.28/31", "2001:db8:113::5:0/127"];
    let class = Class::with_ranges(&scenario, &ranges, &scenario.nodes()).await;
    scenario.create(class.claim("web")).await;
    let addresses = scenario.until_bound("web").await;
    assert_eq!(addresses, [ip("203.0.113.29"), ip("2001:db8:113::5:1")]);
    until_an_event_has(&scenario, class.name(), "203.0.113.28").await;

    let rivals = Vec::from_iter(addresses.iter().copied().map(give_to_the_rival));
    let announcements = Capture::of_announcements();
    deploy(&scenario, "web", "web").await;
    for &address in &addresses {
        until_in_conflict(&scenario, address).await;
    }
    let mut frames = announcements.finish();
    frames.retain(|frame| addresses.contains(&frame.source) && frame.sender != Some(RIVAL));
    assert!(frames.is_empty(), "{frames:?}");
    drop(rivals);
    scenario.until_ready("web").await;

    let rivals = Vec::from_iter(addresses.iter().copied().map(give_to_the_rival));
    for &address in &addresses {
        until_in_conflict(&scenario, address).await;
    }
    drop(rivals);
    scenario.until_ready("web").await;
}
