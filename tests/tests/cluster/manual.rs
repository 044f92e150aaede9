//! The commands in `docs/tasks.md` work as they are written, and print what the page shows.
//!
//! Every `console` block runs. A line `...` in its output stands for any lines. Addresses of the
//! default class and node names may differ from the page's, but each must keep one meaning.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use lodestone_tests::{Family, Host, Scenario, Server, eventually, unblock};
use tempfile::NamedTempFile;
use xtask::lab::admin_kubeconfig;
use xtask::process::PATIENCE;
use xtask::workspace;

const FIRST: &str = "Get a first address";
const MOVE: &str = "Move an address";
const DRAIN: &str = "Drain a node";

/// The page's names for the reader's namespace, and for a server outside the cluster.
const NAMESPACE: &str = "demo";
const SERVER: &str = "198.51.100.100";

/// These commands change nothing, so they are repeated until the cluster has caught up.
const READ_ONLY: [&str; 3] = ["kubectl get ", "kubectl publicip explain ", "curl "];

#[tokio::test]
async fn the_tasks_print_what_the_page_shows() {
    let scenario = Scenario::shared().await;
    let (mut terminal, server) = (Terminal::open(&scenario).await, Server::outside());
    terminal.names.insert(SERVER.into(), server.at(Family::V4).ip().to_string());
    for task in tasks().iter().filter(|task| task.title != DRAIN) {
        terminal.follow(task).await;
    }
}

#[tokio::test]
async fn draining_a_node_prints_what_the_page_shows() {
    let scenario = Scenario::exclusive().await;
    let (mut terminal, tasks) = (Terminal::open(&scenario).await, tasks());
    let task = |title| tasks.iter().find(|task| task.title == title).expect(title);
    terminal.follow(task(FIRST)).await;
    terminal.follow(task(MOVE)).await;

    // Pods that earlier scenarios left terminating would make the drain wait or refuse.
    let label = format!("drained-by={}", scenario.name());
    scenario.kubectl(&["label", "pods", "--all", &label]).await.unwrap();
    let mut drain = task(DRAIN).clone();
    for step in drain.steps.iter_mut().filter(|step| step.command.starts_with("kubectl drain ")) {
        step.command += &format!(" --pod-selector={label}");
    }
    terminal.follow(&drain).await;
}

#[derive(Clone)]
struct Task {
    title: String,
    steps: Vec<Step>,
}

#[derive(Clone)]
struct Step {
    command: String,
    shown: Vec<String>,
}

fn tasks() -> Vec<Task> {
    let page = fs::read_to_string(workspace::root().join("docs/tasks.md")).unwrap();
    let parse = |section: &str| {
        let title = section.lines().next().unwrap().to_owned();
        let blocks = section.split("```console").skip(1);
        let blocks = blocks.map(|rest| rest.split_once("```").expect("the block ends").0);
        let steps = blocks.flat_map(|block| block.split("\n$ ").skip(1)).map(Step::parse);
        let steps: Vec<_> = steps.collect();
        assert!(!steps.is_empty(), "\"{title}\" has no commands");
        Task { title, steps }
    };
    page.split("\n## ").skip(1).map(parse).collect()
}

impl Step {
    /// A command goes on after a backslash, and to the end of its here-document.
    fn parse(text: &str) -> Self {
        let mut lines = text.lines();
        let mut command = lines.next().unwrap().to_owned();
        while command.ends_with('\\') || command.contains("<<END") && !command.ends_with("\nEND") {
            command = format!("{command}\n{}", lines.next().expect("the command ends"));
        }
        Self { command, shown: lines.map(str::to_owned).collect() }
    }
}

/// The lab's word for each word of the page that has been seen to vary.
type Names = BTreeMap<String, String>;

/// The shell of a reader whose current namespace is the scenario's.
struct Terminal {
    kubeconfig: NamedTempFile,
    names: Names,
}

impl Terminal {
    async fn open(scenario: &Scenario) -> Self {
        let kubeconfig = NamedTempFile::new().unwrap();
        fs::copy(admin_kubeconfig(), &kubeconfig).unwrap();
        let names = Names::from([(NAMESPACE.into(), scenario.name().into())]);
        let terminal = Self { kubeconfig, names };
        let enter = format!("kubectl config set-context --current --namespace={NAMESPACE}");
        terminal.run(&enter).await.unwrap();
        terminal
    }

    async fn follow(&mut self, task: &Task) {
        // Each task picks its own nodes.
        self.names.retain(|word, _| !is_node(word));
        for step in &task.steps {
            let what = format!("`{}` prints what \"{}\" shows", step.command, task.title);
            self.names = if READ_ONLY.iter().any(|start| step.command.starts_with(start)) {
                eventually(&what, async || self.check(step).await).await
            } else {
                self.check(step).await.unwrap_or_else(|error| panic!("expected {what}: {error:#}"))
            };
        }
    }

    /// Runs the step, and returns the names with those that its output has added.
    async fn check(&self, step: &Step) -> Result<Names> {
        let (succeeded, output) = self.run(&step.command).await?;
        // Commands report their progress only when the machine is slow.
        let printed: Vec<_> = output.lines().filter(|line| !line.starts_with("Waiting ")).collect();
        let mut names = self.names.clone();
        ensure!(
            lines_match(&step.shown, &printed, &mut names),
            "the page shows\n{}\nbut, with {:?}, it printed\n{output}",
            step.shown.join("\n"),
            self.names
        );
        let is_fault = |line: &String| line.starts_with("error:") || line.starts_with("BROKEN");
        let should_succeed = !step.shown.iter().any(is_fault);
        ensure!(succeeded == should_succeed, "its exit status does not fit its output:\n{output}");
        Ok(names)
    }

    /// Returns whether the command succeeded, and all that it printed.
    async fn run(&self, command: &str) -> Result<(bool, String)> {
        let translate = |piece: &str| {
            let word = piece.trim_end_matches(is_separator);
            self.names.get(word).map_or(piece.into(), |name| piece.replacen(word, name, 1))
        };
        let command: String = command.split_inclusive(is_separator).map(translate).collect();
        let host = if command.starts_with("curl ") { Host::Client } else { Host::Control };
        let mut shell = host.command("timeout");
        shell.args([&PATIENCE.as_secs().to_string(), "sh", "-c"]);
        shell.arg(format!("exec 2>&1\n{command}"));
        shell.env("KUBECONFIG", self.kubeconfig.path()).env("REGISTRY", "lodestone.test");
        let output = unblock(move || shell.output()).await?;
        Ok((output.status.success(), String::from_utf8(output.stdout)?))
    }
}

fn lines_match(shown: &[String], printed: &[&str], names: &mut Names) -> bool {
    let (head, tail) = match shown.iter().position(|line| line == "...") {
        Some(gap) => (&shown[..gap], &shown[gap + 1..]),
        None if shown.len() == printed.len() => (shown, &[][..]),
        None => return false,
    };
    let ends = head.iter().zip(printed).chain(tail.iter().rev().zip(printed.iter().rev()));
    printed.len() >= head.len() + tail.len()
        && ends.into_iter().all(|(shown, printed)| line_matches(shown, printed, names))
}

/// Lines are compared word by word, since the widths of columns vary.
fn line_matches(shown: &str, printed: &str, names: &mut Names) -> bool {
    let [shown, printed] = [shown, printed].map(|line| {
        let words = line.split(is_separator).map(|word| word.trim_end_matches('.'));
        words.filter(|word| !word.is_empty()).collect::<Vec<_>>()
    });
    shown.len() == printed.len()
        && shown.iter().zip(printed).all(|(shown, printed)| word_matches(shown, printed, names))
}

fn word_matches(shown: &str, printed: &str, names: &mut Names) -> bool {
    if let Some(name) = names.get(shown) {
        return name == printed;
    }
    let both = |is: fn(&str) -> bool| is(shown) && is(printed);
    if both(is_node) || both(is_in_default_class) {
        let is_new = names.values().all(|name| name != printed);
        names.insert(shown.into(), printed.into());
        return is_new;
    }
    shown == printed
        || both(is_age)
        || both(is_source_port)
        || deployment_of(shown).is_some_and(|name| deployment_of(printed) == Some(name))
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || ",:/=".contains(character)
}

fn is_node(word: &str) -> bool {
    matches!(word.parse(), Ok(Host::Node(_)))
}

fn is_in_default_class(word: &str) -> bool {
    word.strip_prefix("203.0.113.").is_some_and(|last| matches!(last.parse::<u8>(), Ok(128..)))
}

/// As kubectl prints one, such as `9s` or `2m5s`.
fn is_age(word: &str) -> bool {
    word.ends_with(['m', 's']) && word.split_terminator(['m', 's']).all(|n| n.parse::<u8>().is_ok())
}

/// In the range that Linux picks from.
fn is_source_port(word: &str) -> bool {
    matches!(word.parse::<u16>(), Ok(32768..))
}

/// The Deployment in a generated pod name, such as `blue-7c9d8f6b54-x2k4q`.
fn deployment_of(word: &str) -> Option<&str> {
    match word.split('-').collect::<Vec<_>>()[..] {
        [name, hash, tail] if hash.len() > 5 && tail.len() == 5 => Some(name),
        _ => None,
    }
}
