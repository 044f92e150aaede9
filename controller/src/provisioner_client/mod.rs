//! Calls the provisioners. Each class has a task of its own, so a slow one delays no other.

mod objects;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::Client;
use lodestone_proto::provisioner::{
    self as contract, AdoptRequest, Capability, InfoRequest, request,
};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tonic::{Code, Status};

use self::objects::Objects;
use crate::apiserver::in_time;
use crate::provisioning::ClassRequest;
use crate::view::{ProvisionerError, ProvisionerState};

/// Provisioners are called this often, to repair drift and to notice a lost cloud address.
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A missing socket is checked more often, since a provisioner starts alongside the controller.
const LOOK_FOR_SOCKET_EVERY: Duration = Duration::from_secs(1);

/// One task for each class of another backend. Dropping this ends them all.
pub struct ProvisionerClients {
    client: Client,
    socket_dir: PathBuf,
    reports: mpsc::UnboundedSender<(String, ProvisionerState)>,
    classes: BTreeMap<String, (watch::Sender<ClassRequest>, AbortHandle)>,
    tasks: JoinSet<()>,
}

impl ProvisionerClients {
    pub fn new(
        client: &Client,
        socket_dir: &Path,
    ) -> (Self, mpsc::UnboundedReceiver<(String, ProvisionerState)>) {
        let (reports, inbox) = mpsc::unbounded_channel();
        let (client, socket_dir) = (client.clone(), socket_dir.into());
        (
            Self { client, socket_dir, reports, classes: BTreeMap::new(), tasks: JoinSet::new() },
            inbox,
        )
    }

    pub fn send(&mut self, class: String, wanted: Option<ClassRequest>) {
        if let Some(((requests, _), new)) = self.classes.get(&class).zip(wanted.as_ref())
            && requests.borrow().class_uid == new.class_uid
        {
            requests.send_if_modified(|old| std::mem::replace(old, new.clone()) != *new);
            return;
        }
        self.classes.remove(&class).inspect(|(_, task)| task.abort());
        while self.tasks.try_join_next().is_some() {}
        let Some(wanted) = wanted else { return };
        let caller = Caller {
            socket: contract::socket(&self.socket_dir, &wanted.provisioner),
            objects: Objects::new(self.client.clone()),
            known: ProvisionerState {
                class_uid: wanted.class_uid.clone(),
                ..ProvisionerState::default()
            },
        };
        let requests = watch::Sender::new(wanted);
        let task = self.tasks.spawn(caller.run(requests.subscribe(), self.reports.clone()));
        self.classes.insert(class, (requests, task));
    }
}

struct Caller {
    socket: Option<PathBuf>,
    objects: Objects,
    known: ProvisionerState,
}

impl Caller {
    async fn run(
        mut self,
        mut requests: watch::Receiver<ClassRequest>,
        reports: mpsc::UnboundedSender<(String, ProvisionerState)>,
    ) {
        let mut reported = None;
        loop {
            let wanted = requests.borrow_and_update().clone();
            self.known.error = self.call(&wanted).await.err();
            if reported.as_ref() != Some(&self.known) {
                _ = reports.send((wanted.class.name, reported.insert(self.known.clone()).clone()));
            }
            let is_absent = self.known.error == Some(ProvisionerError::Absent);
            let pause = if is_absent { LOOK_FOR_SOCKET_EVERY } else { CHECK_EVERY };
            if let Ok(Err(_)) = timeout(pause, requests.changed()).await {
                return;
            }
        }
    }

    async fn call(&mut self, wanted: &ClassRequest) -> Result<(), ProvisionerError> {
        let socket = self
            .socket
            .as_ref()
            .filter(|socket| socket.exists())
            .ok_or(ProvisionerError::Absent)?;
        let mut provisioner = contract::connect(socket).await.map_err(|_| {
            ProvisionerError::Failed(
                "nothing listens on its socket. See its container's log.".into(),
            )
        })?;
        let info = provisioner.get_info(request(InfoRequest {})).await?.into_inner();
        if !info.can(Capability::Pin) {
            return Err(ProvisionerError::CannotPin);
        }
        self.known.allocates = info.can(Capability::Allocate);

        let rule = provisioner.pin(request(wanted.class.clone())).await?.into_inner();
        rule.check().map_err(|flaw| ProvisionerError::Failed(flaw.into()))?;
        self.known.pin = Some(rule);

        if self.known.allocates && !wanted.is_faulty {
            let allocation =
                provisioner.allocate(request(wanted.class.clone())).await?.into_inner();
            let written = in_time(self.objects.write(wanted, &allocation.objects)).await;
            written.map_err(|error| ProvisionerError::Failed(format!("{error:#}")))?;
            self.known.cidrs = Some(wanted.class.cidrs.clone());
        }
        if info.can(Capability::Adopt) {
            let asked = AdoptRequest {
                class: Some(wanted.class.clone()),
                ids: wanted.provider_ids.clone(),
            };
            let adoption = provisioner.adopt(request(asked)).await?.into_inner();
            let gone = adoption.gone.into_iter().map(|id| (id, None));
            let found = adoption.found.into_iter().map(|(id, held)| (id, Some(held)));
            self.known.reservations = gone.chain(found).collect();
        }
        Ok(())
    }
}

impl From<Status> for ProvisionerError {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::InvalidArgument => Self::InvalidClass(status.message().into()),
            Code::Cancelled | Code::DeadlineExceeded => {
                Self::Failed("it does not answer in time.".into())
            }
            _ => Self::Failed(status.message().into()),
        }
    }
}
