//! Runs the conformance suite against each provisioner in a process of its own. The cloud
//! provisioners are checked in the lab instead.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use lodestone_provisioner::contract::{Class, Object, PinRule};
use lodestone_provisioner::{Backend, marks, serve};
use tonic::Status;

const PROGRAM: &str = env!("CARGO_BIN_EXE_lodestone-provisioner");

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn check(dir: &Path, name: &str) -> Output {
    let (socket, start) = (dir.join(format!("{name}.sock")), Instant::now());
    while UnixStream::connect(&socket).is_err() {
        assert!(start.elapsed() < Duration::from_secs(180), "{name} does not listen");
        std::thread::sleep(Duration::from_millis(10));
    }
    Command::new(PROGRAM).arg("check").arg(socket).output().unwrap()
}

#[test]
fn the_built_in_provisioners_and_the_example_conform() {
    let dir = tempfile::tempdir().unwrap();
    let mut example = Command::new(Path::new(PROGRAM).with_file_name("examples/purelb"));
    let mut running =
        vec![("purelb.example.com".to_owned(), Running(example.arg(dir.path()).spawn().unwrap()))];
    for name in ["metallb", "cilium", "kube-vip", "openelb"] {
        let child = Command::new(PROGRAM).arg(name).arg("--socket-dir").arg(dir.path()).spawn();
        running.push((format!("{name}.cozystack.io"), Running(child.unwrap())));
    }
    for (name, _) in &running {
        let output = check(dir.path(), name);
        assert!(output.status.success(), "{name}: {output:?}");
    }
}

/// A faulty backend: its pin changes on each call, it accepts any option, and it lists its object
/// only sometimes.
struct Careless(AtomicU32);

impl Backend for Careless {
    fn name(&self) -> &'static str {
        "careless"
    }

    fn pin(&self, _: &Class) -> Result<PinRule, Status> {
        let value = format!("{{addresses}} {}", self.0.fetch_add(1, Ordering::Relaxed));
        Ok(PinRule { annotations: marks([("pin", &value)]), ..PinRule::default() })
    }

    fn objects(&self, class: &Class) -> Result<Vec<Object>, Status> {
        let [api_version, kind, plural, name] = ["v1", "Pool", "pools", "pool"].map(String::from);
        let pool = Object { api_version, kind, plural, name, ..Object::default() };
        Ok(Vec::from_iter((!class.cidrs.is_empty()).then_some(pool)))
    }
}

#[tokio::test]
async fn a_careless_provisioner_fails_each_check_that_it_breaks() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().to_owned();
    let output = tokio::select! {
        end = serve(Careless(0.into()), dir.path()) => panic!("{end:?}"),
        output = tokio::task::spawn_blocking(move || check(&path, "careless")) => output.unwrap(),
    };
    let report = String::from_utf8(output.stdout).unwrap();
    let verdicts: Vec<_> = report.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(
        (verdicts, output.status.code()),
        (vec!["ok", "ok", "FAILED", "FAILED", "FAILED"], Some(1)),
        "{report}"
    );
}
