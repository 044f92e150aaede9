//! `cargo xtask demo`: the life of one address, and an outbound identity, told with the commands
//! that a user would type.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::lab::{Family, Host, Lab, Options};
use crate::process::{PATIENCE, Run, command, wait_until};
use crate::session::{LabGuard, lab_command};
use crate::{image, progress, setup, workspace};

const EXAMPLES: &str = "deploy/examples";
/// curl's exit statuses for "cannot connect" and "timed out".
const NO_ANSWER: [i32; 2] = [7, 28];

pub fn run() -> Result<()> {
    Lab::ensure_none_is_running()?;
    setup::run()?;
    let options = Options::default();
    let build = image::build(options.images(), options.profile(), &[])?;
    let (lab, xtask) = (LabGuard::with_lab(&[])?, lab_command()?);
    let words = |more: &[&str]| {
        let own = [xtask.get_program()].into_iter().chain(xtask.get_args()).map(OsString::from);
        own.chain(more.iter().map(OsString::from)).collect::<Vec<_>>()
    };
    let demo = Demo::new(words(&["kubectl", "--"]), words(&["exec", "client", "--"]));
    demo.main_story()?;
    demo.show_outbound_identity(build.binary("lodestone-toolbox")?)?;
    println!();
    progress::step("Removing the lab. To explore one yourself: cargo xtask lab up");
    drop(lab);
    Ok(())
}

/// The demo's view of a cluster: how to run kubectl, and how to run a command outside it.
pub struct Demo {
    kubectl: Vec<OsString>,
    on_client: Vec<OsString>,
}

impl Demo {
    pub fn new(
        kubectl: impl IntoIterator<Item: Into<OsString>>,
        on_client: impl IntoIterator<Item: Into<OsString>>,
    ) -> Self {
        Self {
            kubectl: kubectl.into_iter().map(Into::into).collect(),
            on_client: on_client.into_iter().map(Into::into).collect(),
        }
    }

    pub fn main_story(&self) -> Result<()> {
        say(
            "Claim an address in each family. The claim holds them, whatever happens to workloads.",
        );
        self.apply("claim.yaml")?;
        self.wait_for("web", "--for=condition=Bound")?;
        self.kubectl(&["get", "publicipclaim", "web"])?;
        let addresses = self.held_addresses("web")?;

        say("Attach them: a LoadBalancer Service names the claim, never an address.");
        self.attach("blue")?;

        say("Fetch a page from outside. The pod sees the client's own address.");
        addresses.iter().try_for_each(|address| self.fetch(*address, "blue"))?;

        say("Delete the workload. The addresses stay with the claim, and go silent.");
        self.kubectl(&["delete", "-f", &format!("{EXAMPLES}/blue.yaml")])?;
        self.wait_for("web", "--for=condition=Attached=false")?;
        self.kubectl(&["get", "publicipclaim", "web"])?;
        addresses.iter().try_for_each(|address| self.expect_silence(*address))?;

        say("Attach a different workload. The same addresses answer.");
        self.attach("green")?;
        ensure!(self.held_addresses("web")? == addresses, "the claim's addresses changed");
        addresses.iter().try_for_each(|address| self.fetch(*address, "green"))
    }

    fn show_outbound_identity(&self, toolbox: &Path) -> Result<()> {
        say(
            "Now the other way: an EgressIdentity makes a group of pods leave as a claim's address.",
        );
        self.apply("outbound.yaml")?;
        self.kubectl(&["rollout", "status", "deployment/mailer"])?;
        self.wait_for("mail", "--for=condition=Ready")?;
        self.kubectl(&["publicip", "list"])?;

        say("Call a server beyond the router. It sees that address, and not the node's.");
        // The server is killed when the lab is removed.
        let mut server = start(&self.on_client).arg(toolbox).stdout(Stdio::piped()).spawn()?;
        let mut started = BufReader::new(server.stdout.take().context("the server has no output")?);
        ensure!(started.read_line(&mut String::new())? > 0, "the server did not start");
        for address in self.held_addresses("mail")? {
            let url = format!(
                "http://{}",
                SocketAddr::new(Host::Client.address(Family::of(address)), 8080)
            );
            let wget = ["exec", "deployment/mailer", "--", "wget", "-qO-", &url];
            show(&format!("kubectl {}", wget.join(" ")));
            let page = start(&self.kubectl).args(wget).read()?;
            print!("{page}");
            ensure!(
                page.trim() == format!("client {address}"),
                "the pod did not leave as {address}"
            );
        }
        Ok(())
    }

    fn attach(&self, workload: &str) -> Result<()> {
        self.apply(&format!("{workload}.yaml"))?;
        self.wait_for("web", "--for=condition=Ready")?;
        self.kubectl(&["get", "service", workload])?;
        self.kubectl(&["get", "publicips"])
    }

    fn apply(&self, example: &str) -> Result<()> {
        let path = format!("{EXAMPLES}/{example}");
        show(&format!("cat {path}"));
        print!("{}", fs::read_to_string(workspace::root().join(&path))?);
        self.kubectl(&["apply", "-f", &path])
    }

    fn wait_for(&self, claim: &str, condition: &str) -> Result<()> {
        let timeout = format!("--timeout={}s", PATIENCE.as_secs());
        self.kubectl(&["wait", &format!("publicipclaim/{claim}"), condition, &timeout])
    }

    fn held_addresses(&self, claim: &str) -> Result<Vec<IpAddr>> {
        let query = "--output=jsonpath={.status.publicIPs[*].address}";
        let addresses = start(&self.kubectl).args(["get", "publicipclaim", claim, query]).read()?;
        ensure!(!addresses.is_empty(), "the claim holds no address");
        addresses.split_whitespace().map(|address| Ok(address.parse()?)).collect()
    }

    fn kubectl(&self, args: &[&str]) -> Result<()> {
        show(&format!("kubectl {}", args.join(" ")));
        start(&self.kubectl).args(args).read().map(|output| print!("{output}"))
    }

    fn fetch(&self, address: IpAddr, workload: &str) -> Result<()> {
        let output =
            start(&self.on_client).args(curl(address, 30)).args(["-w", "%{local_ip}"]).read()?;
        let (page, client) = output.split_once('\n').context("the page is not the toolbox's")?;
        println!("{page}");
        let (pod, seen) = page.split_once(' ').context("the page is not the toolbox's")?;
        ensure!(pod.starts_with(workload), "{pod} answered, not a pod of {workload}");
        ensure!(seen == client, "the pod saw {seen}, not the client's {client}");
        Ok(())
    }

    fn expect_silence(&self, address: IpAddr) -> Result<()> {
        let curl = curl(address, 2);
        // Retry, because the claim may say that it is detached before the last node has heard.
        wait_until(&format!("{address} is silent"), || {
            let output = start(&self.on_client).args(&curl).output()?;
            let silent = output.status.code().is_some_and(|code| NO_ANSWER.contains(&code));
            if silent {
                print!("{}", String::from_utf8_lossy(&output.stderr));
            }
            Ok(silent)
        })
    }
}

/// A command that begins with these words.
fn start(words: &[OsString]) -> Command {
    let mut env = command("env");
    env.current_dir(workspace::root()).args(words);
    env
}

/// Prints a curl command for `address`, and returns its words.
fn curl(address: IpAddr, seconds: u8) -> [String; 5] {
    let url = match address {
        IpAddr::V4(address) => format!("http://{address}"),
        IpAddr::V6(address) => format!("http://[{address}]"),
    };
    let words = ["curl".into(), "-sS".into(), "-m".into(), seconds.to_string(), url];
    show(&format!("{}    # on the client, outside the cluster", words.join(" ")));
    words
}

fn say(text: &str) {
    // The pause gives a person time to read what came before.
    if io::stdout().is_terminal() {
        thread::sleep(Duration::from_secs(2));
    }
    println!("\n{}", styled("1;36", &format!("# {text}")));
}

fn show(command: &str) {
    println!("{}", styled("1", &format!("$ {command}")));
}

fn styled(style: &str, text: &str) -> String {
    let plain = !io::stdout().is_terminal() || env::var_os("NO_COLOR").is_some();
    if plain { text.to_owned() } else { format!("\x1b[{style}m{text}\x1b[0m") }
}
