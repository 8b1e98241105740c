//! `turnstile stop`: shuts VMs down, and waits until their processes have exited.

use std::time::Duration;

use turnstile_api::control::parse_id;

use crate::args::parse_interval;
use crate::control::{Request, Session};
use crate::detach::LogReader;
use crate::failure::{self, Failure};
use crate::output::{self, say};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The --id of each VM
    #[arg(value_name = "ID", required = true, value_parser = parse_id)]
    ids: Vec<String>,

    /// Kill the COMMAND, or cut the power, after this time; 0 does so at once [default: the VM's --stop-timeout]
    #[arg(short, long, alias = "time", value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<Duration>,
}

/// Prints the ID of each VM that is gone. One that fails does not keep the others running.
pub fn run(options: &Options) -> Result<u8, Failure> {
    turnstile_sys::descriptors::allow_all();
    // All are asked first, so that they shut down side by side.
    let asked: Vec<_> = options.ids.iter().map(|id| ask(id, options.timeout)).collect();
    let mut status = 0;
    for (id, asked) in options.ids.iter().zip(asked) {
        match asked.and_then(|session| session.map_or(Ok(()), Session::wait_for_close)) {
            Ok(()) => _ = output::print(format!("{id}\n"))?,
            Err(failure) => {
                say!("{}", failure.message);
                status = failure.status;
            }
        }
    }
    Ok(status)
}

/// Returns `None` for a detached VM that has ended already, which is no error in Docker either.
fn ask(id: &str, timeout: Option<Duration>) -> Result<Option<Session>, Failure> {
    match Session::open(id) {
        Ok(session) => {
            session.send(&Request::Stop { timeout })?;
            Ok(Some(session))
        }
        Err(failure)
            if failure.status == failure::NO_SUCH_VM
                && matches!(LogReader::open(id), Ok(Some(_))) =>
        {
            Ok(None)
        }
        Err(failure) => Err(failure),
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    if matches!(text, "0" | "0s") { Ok(Duration::ZERO) } else { parse_interval(text) }
}
