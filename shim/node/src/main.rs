//! `turnstile-node`: installs Turnstile on a Kubernetes node, and serves its pods' counters.
//!
//! `daemon` is the life of the DaemonSet's pod. `node` changes the node itself, through `files` and
//! `containerd`, and `cluster` talks to the API server.

mod cluster;
mod containerd;
mod daemon;
mod files;
mod metrics;
mod node;
mod runtime_table;

use std::env;
use std::process::ExitCode;

use anyhow::anyhow;

const USAGE: &str = "usage: turnstile-node run|remove|--version
  run     In the pod of turnstile.yaml: install Turnstile on the node, and serve /metrics
  remove  On a node, as root: undo that, if the pod could not";

fn main() -> ExitCode {
    turnstile_sys::child_log::log_to_stderr("turnstile-node", log::LevelFilter::Info);
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let command = if let [command] = &arguments[..] { command.to_str() } else { None };
    let outcome = match command {
        Some("run") => daemon::run(),
        Some("remove") => node::remove(),
        Some("--version") => {
            println!("turnstile-node {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ => Err(anyhow!(USAGE)),
    };
    if let Err(error) = outcome {
        eprintln!("{error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
