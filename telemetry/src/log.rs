//! The log, on standard output. `RUST_LOG` filters it.

use std::io::{IsTerminal, stdout};

use tracing_subscriber::EnvFilter;

#[derive(clap::Args)]
#[group(id = "log")]
pub struct LogOptions {
    /// How each record of the log is written.
    #[arg(long, global = true, env = "LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// The target of the records of who had which address. No filter hides them.
pub const AUDIT: &str = "audit";

impl LogOptions {
    pub fn start(&self) {
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
        let filter = filter.add_directive(format!("{AUDIT}=info").parse().expect("it is valid"));
        let log = tracing_subscriber::fmt().with_env_filter(filter);
        match self.log_format {
            Format::Text => log.with_ansi(stdout().is_terminal()).init(),
            Format::Json => log.json().flatten_event(true).init(),
        }
    }
}
