//! `turnstile-cni`, a CNI plug-in that gives a pod an SR-IOV virtual function.
//!
//! The function stays bound to vfio-pci, so the host has no interface for it. As in FastIOV (Liu et
//! al., EuroSys 2025, section 5), a dummy carries its settings, and [`join`](crate::join) finds it.
//! Sections are those of the CNI specification, version 1.0.0.

mod commands;
mod config;
mod dummy;
mod environment;
mod error;
mod function;
mod ipam;
mod mac;
mod nic;
mod reservation;
mod result;

use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::{Value, json};

use self::config::{Network, VERSIONS};
use self::environment::{Attachment, variable};
use self::error::{Code, Error};

/// Does what the environment and standard input ask, and answers on standard output (section 2).
pub fn run() -> ExitCode {
    let mut version = "1.0.0".to_owned();
    let (mut answer, status) = match dispatch(&mut version) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(answer)) => (answer, ExitCode::SUCCESS),
        Err(error) => (json!(error), ExitCode::FAILURE),
    };
    answer["cniVersion"] = version.into();
    writeln!(io::stdout(), "{answer}").map_or(ExitCode::FAILURE, |()| status)
}

/// Sets `version` to the caller's as soon as that is known, since errors carry it too.
fn dispatch(version: &mut String) -> Result<Option<Value>, Error> {
    let command = variable("CNI_COMMAND")?;
    let input = io::read_to_string(io::stdin()).map_err(|error| {
        Code::Decoding.because(format!("cannot read the configuration: {error}"))
    })?;
    let text = input.trim_start_matches('\u{feff}');
    if let Ok(Value::Object(mut fields)) = serde_json::from_str(text)
        && let Some(Value::String(given)) = fields.remove("cniVersion")
    {
        *version = given;
    }
    let request = || Ok::<_, Error>((Network::parse(text)?, Attachment::from_environment()?));
    match command.as_str() {
        "VERSION" => Ok(Some(json!({"supportedVersions": VERSIONS}))),
        "ADD" => {
            let (network, attachment) = request()?;
            Ok(Some(json!(commands::add(&network, &attachment)?)))
        }
        "CHECK" => {
            let (network, attachment) = request()?;
            commands::check(&network, &attachment).map(|()| None)
        }
        "DEL" => {
            let (network, attachment) = request()?;
            commands::delete(&network, &attachment).map(|()| None)
        }
        _ => Err(Code::Environment
            .because(format!("CNI_COMMAND is {command:?}, not ADD, CHECK, DEL or VERSION"))),
    }
}
