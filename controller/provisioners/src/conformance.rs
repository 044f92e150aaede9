//! Checks a running provisioner for the behaviour that the controller relies on. The suite changes
//! nothing, beyond what the provisioner itself does for a class named `conformance`.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tonic::{Code, Response, Status};

use crate::contract::{
    self, AdoptRequest, Capability, Class, Client, Info, InfoRequest, Range, request,
};

#[derive(clap::Args)]
pub struct Suite {
    /// The provisioner's socket.
    pub socket: PathBuf,
    /// An entry of the class's `parameters.options`. Repeat it for more.
    #[arg(long = "option", value_name = "NAME=VALUE", value_parser = pair)]
    pub options: Vec<(String, String)>,
    /// For a provisioner that adopts: an address that its provider has.
    #[arg(long, value_name = "ID=ADDRESS", value_parser = pair)]
    pub existing: Option<(String, String)>,
    /// For a provisioner that adopts: an ID that its provider does not have.
    #[arg(long, value_name = "ID", default_value = "lodestone-conformance-absent")]
    pub absent: String,
}

fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("it needs an equals sign")?;
    Ok((name.trim().into(), value.trim().into()))
}

impl Suite {
    /// Runs the checks, and returns each one's name and result.
    pub async fn run(&self) -> Result<Vec<(&'static str, Result<()>)>> {
        let client = contract::connect(&self.socket).await;
        let client =
            client.with_context(|| format!("cannot connect to {}", self.socket.display()))?;
        let info = twice(async || client.clone().get_info(request(InfoRequest {})).await)
            .await
            .context("GetInfo")?;
        let mut checks = vec![
            ("its name and capabilities", self.identity(&info)),
            ("what it does not declare is UNIMPLEMENTED", self.undeclared(&client, &info).await),
            ("a mistake in the class is INVALID_ARGUMENT", self.mistake(&client, &info).await),
        ];
        if info.can(Capability::Pin) {
            checks
                .push(("Pin is idempotent, and names the address", self.pin(&client, &info).await));
        }
        if info.can(Capability::Allocate) {
            checks.push((
                "Allocate is idempotent, and accounts for its objects",
                self.allocate(&client).await,
            ));
        }
        if info.can(Capability::Adopt) {
            checks.push((
                "Adopt is idempotent, and tells found from gone",
                self.adopt(&client).await,
            ));
        }
        Ok(checks)
    }

    fn class(&self, cidrs: &[&str]) -> Class {
        let options: Value = self.options.iter().cloned().collect();
        let range = Range { first: "192.0.2.0".into(), last: "192.0.2.3".into() };
        Class {
            name: "conformance".into(),
            parameters: json!({"options": options}).to_string(),
            cidrs: cidrs.iter().map(|cidr| cidr.to_string()).collect(),
            ranges: Vec::from_iter((!cidrs.is_empty()).then_some(range)),
        }
    }

    fn identity(&self, info: &Info) -> Result<()> {
        ensure!(
            self.socket.ends_with(format!("{}.sock", info.name)),
            "its socket must be {}.sock",
            info.name
        );
        ensure!(
            info.can(Capability::Allocate) || info.can(Capability::Adopt),
            "it can neither allocate nor adopt"
        );
        Ok(())
    }

    async fn undeclared(&self, client: &Client, info: &Info) -> Result<()> {
        for capability in ALL.into_iter().filter(|capability| !info.can(*capability)) {
            let code = code_of(client, capability, self.class(&[])).await;
            ensure!(code == Code::Unimplemented, "{capability:?} answers {code:?}");
        }
        Ok(())
    }

    async fn mistake(&self, client: &Client, info: &Info) -> Result<()> {
        let parameters = json!({"options": {"no-such-option": "x"}}).to_string();
        let mut codes = Vec::new();
        for capability in ALL.into_iter().filter(|capability| info.can(*capability)) {
            codes.push(
                code_of(
                    client,
                    capability,
                    Class { parameters: parameters.clone(), ..self.class(&[]) },
                )
                .await,
            );
        }
        ensure!(
            codes.contains(&Code::InvalidArgument),
            "for an unknown option, its calls answer {codes:?}"
        );
        Ok(())
    }

    async fn pin(&self, client: &Client, info: &Info) -> Result<()> {
        let rule = twice(async || client.clone().pin(request(self.class(&[]))).await).await?;
        rule.check().map_err(anyhow::Error::msg)?;
        let uses_ids = rule.annotations.values().any(|value| value.contains(contract::IDS));
        ensure!(
            !(uses_ids && info.can(Capability::Allocate)),
            "allocated addresses have no IDs to pin by"
        );
        ensure!(
            !rule.reports_hostname || info.can(Capability::Adopt),
            "only Adopt can confirm a hostname's address"
        );
        Ok(())
    }

    /// Every answer must list the same objects, because the controller would never delete one that
    /// a later answer leaves out.
    async fn allocate(&self, client: &Client) -> Result<()> {
        let mut names = BTreeSet::new();
        for cidrs in [&["192.0.2.0/30"][..], &["192.0.2.0/31", "192.0.2.3/32"], &[]] {
            let objects = twice(async || client.clone().allocate(request(self.class(cidrs))).await)
                .await?
                .objects;
            for object in &objects {
                let fields = [&object.api_version, &object.kind, &object.plural, &object.name];
                ensure!(fields.iter().all(|field| !field.is_empty()), "{object:?} lacks a field");
                let spec = object.spec.as_deref().map(serde_json::from_str::<Value>).transpose()?;
                ensure!(
                    spec.is_none_or(|spec| spec.is_object()),
                    "the spec of {} is no object",
                    object.name
                );
            }
            names.insert(BTreeSet::from_iter(
                objects.into_iter().map(|o| (o.kind, o.namespace, o.name)),
            ));
        }
        ensure!(
            names.len() == 1,
            "its objects come and go, and must be listed with no spec: {names:?}"
        );
        Ok(())
    }

    async fn adopt(&self, client: &Client) -> Result<()> {
        let Some((id, address)) = &self.existing else { bail!("name an address with --existing") };
        let asked = AdoptRequest {
            class: Some(self.class(&[])),
            ids: vec![id.clone(), self.absent.clone()],
        };
        let adoption = twice(async || client.clone().adopt(request(asked.clone())).await).await?;
        let found: Vec<_> =
            adoption.found.iter().map(|(id, held)| (id, held.address.parse().ok())).collect();
        ensure!(found == [(id, Some(address.parse::<IpAddr>()?))], "it found {found:?}");
        ensure!(
            adoption.gone == [self.absent.clone()],
            "it says that {:?} are gone",
            adoption.gone
        );
        Ok(())
    }
}

const ALL: [Capability; 3] = [Capability::Allocate, Capability::Adopt, Capability::Pin];

async fn code_of(client: &Client, capability: Capability, class: Class) -> Code {
    let mut client = client.clone();
    let error = match capability {
        Capability::Allocate => client.allocate(request(class)).await.err(),
        Capability::Adopt => {
            client.adopt(request(AdoptRequest { class: Some(class), ids: vec![] })).await.err()
        }
        _ => client.pin(request(class)).await.err(),
    };
    error.map_or(Code::Ok, |status| status.code())
}

/// Makes a call twice at once, as an old and a new leader might, and requires equal answers.
async fn twice<T: PartialEq + Debug>(
    call: impl AsyncFn() -> Result<Response<T>, Status>,
) -> Result<T> {
    let (first, second) = tokio::try_join!(call(), call())?;
    let (first, second) = (first.into_inner(), second.into_inner());
    ensure!(first == second, "it answers {first:?}, and then {second:?}");
    Ok(first)
}
