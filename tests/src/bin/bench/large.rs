//! The packet benchmarks again, with thousands of Services in the maps.

use anyhow::Result;

use crate::egress::EgressPods;
use crate::many_services::{self, ManyServices};
use crate::report::Row;
use crate::side_by_side::Testbed;
use crate::{bystander, deliver, idle, steer};

pub async fn run(testbed: &Testbed, many: &ManyServices) -> Result<Vec<Row>> {
    // `react` may have started kube-proxy.
    testbed.scenario.disturb(|lab| lab.stop_kube_proxy()).await;
    let idle = idle::run(testbed).await?;
    let egress = EgressPods::start(testbed).await.in_both_modes(testbed).await?;
    many.leave_only_datapaths(&testbed.scenario).await?;
    let (bystander, connect) = (bystander::packets()?, deliver::connections(testbed)?);
    let spread =
        [steer::with_many_services(many, "")?, deliver::with_many_services(testbed, many)?];
    let mut others = Vec::from_iter([bystander, connect, idle, egress].into_iter().flatten());
    others.iter_mut().for_each(|row| row.name += &format!(", among {}", many.label()));
    Ok(spread.into_iter().flatten().chain(others).collect())
}

pub async fn tunnelled(testbed: &Testbed, services: u16) -> Result<Vec<Row>> {
    let many = ManyServices::create(testbed, services).await?;
    many.leave_only_datapaths(&testbed.scenario).await?;
    steer::with_many_services(&many, "encapsulated, ")
}

pub async fn outbound(testbed: &Testbed, services: u16) -> Result<Vec<Row>> {
    EgressPods::start(testbed).await.measure("", &[(64, many_services::flows(services.into()))], 1)
}
