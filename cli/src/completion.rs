//! kubectl completes a plugin by running `kubectl_complete-publicip`, a link to this program, with
//! the words typed so far.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use kube::ResourceExt;
use lodestone_api::PublicIPClaim;

use crate::CommandLine;
use crate::cluster::ConnectionFlags;
use crate::output::say;

/// kubectl's directive that keeps the shell from offering file names. It must be the last line.
const NO_FILES: &str = ":4";
const TAKE_A_CLAIM: [&str; 8] =
    ["attach", "detach", "explain", "flows", "keep", "move", "release", "switch"];

/// Returns the whole command line if the program was called to complete it.
pub fn request() -> Option<Vec<OsString>> {
    let mut words: Vec<_> = env::args_os().collect();
    let name = Path::new(words.first()?).file_name()?.to_string_lossy().into_owned();
    words.resize(words.len().max(2), OsString::new());
    name.starts_with("kubectl_complete-").then_some(words)
}

pub async fn answer(words: Vec<OsString>) -> Result<()> {
    let last = words.len() - 1;
    let (typed, mut lines) = (words[last].to_string_lossy(), Vec::new());
    if words[last - 1] == "-f" || words[last - 1] == "--filename" {
        return Ok(());
    }
    for candidate in
        clap_complete::engine::complete(&mut CommandLine::command(), words.clone(), last, None)?
    {
        let (value, help) = (candidate.get_value().to_string_lossy(), candidate.get_help());
        if value.starts_with('-') == typed.starts_with('-') {
            lines.push(format!("{value}\t{}", help.map(ToString::to_string).unwrap_or_default()));
        }
    }
    // If the cluster cannot be reached, no claims are offered.
    let claims = claims(&words[..last]).await.unwrap_or_default();
    lines.extend(claims.into_iter().filter(|name| name.starts_with(&*typed)));
    lines.push(NO_FILES.into());
    say(lines.join("\n"))
}

/// Returns the names of the namespace's claims, if the next argument is a claim.
async fn claims(words: &[OsString]) -> Result<Vec<String>> {
    let matches = CommandLine::command().ignore_errors(true).try_get_matches_from(words)?;
    let is_next = matches
        .subcommand()
        .is_some_and(|(verb, given)| TAKE_A_CLAIM.contains(&verb) && !given.contains_id("subject"));
    if !is_next || words.last().is_some_and(|word| word.to_string_lossy().starts_with('-')) {
        return Ok(Vec::new());
    }
    let cluster = ConnectionFlags::from_arg_matches(&matches)?.open().await?;
    Ok(cluster
        .api::<PublicIPClaim>()
        .list_metadata(&Default::default())
        .await?
        .iter()
        .map(ResourceExt::name_any)
        .collect())
}
