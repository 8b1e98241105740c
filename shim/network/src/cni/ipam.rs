//! Asks another plug-in for addresses (section 4).

use std::env;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use turnstile_sys::Context;

use super::config::Network;
use super::environment::variable;
use super::error::{Code, Error};
use super::result::CniResult;

/// The lease is empty if the network has no IPAM.
pub(super) fn lease(network: &Network) -> Result<CniResult, Error> {
    let Some(answer) = delegate(network, "ADD")? else { return Ok(CniResult::default()) };
    serde_json::from_slice(&answer)
        .map_err(|error| Code::Decoding.because(format!("in the IPAM plug-in's answer: {error}")))
}

pub(super) fn check(network: &Network) -> Result<(), Error> {
    delegate(network, "CHECK").map(drop)
}

pub(super) fn release(network: &Network) -> Result<(), Error> {
    delegate(network, "DEL").map(drop)
}

fn delegate(network: &Network, command: &str) -> Result<Option<Vec<u8>>, Error> {
    let Some(plugin) = &network.ipam.plugin else { return Ok(None) };
    let mut child = Command::new(find(plugin)?)
        .env("CNI_COMMAND", command)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context(format_args!("run {plugin}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A plug-in that stops reading has failed, and its answer says why.
        let _ = stdin.write_all(network.text.as_bytes());
    }
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(Some(output.stdout));
    }
    let mut error = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| Code::Io.because(output.status.to_string()));
    error.msg = format!("{plugin}: {}", error.msg);
    Err(error)
}

fn find(plugin: &str) -> Result<PathBuf, Error> {
    let search_path = variable("CNI_PATH")?;
    let mut candidates = env::split_paths(&search_path).map(|directory| directory.join(plugin));
    candidates.find(|path| !plugin.contains('/') && path.is_file()).ok_or_else(|| {
        Code::InvalidConfig
            .because(format!("ipam.type, {plugin:?}, is no plug-in in {search_path}"))
    })
}
