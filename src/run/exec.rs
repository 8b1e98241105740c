//! `turnstile exec`: runs a command in a VM of another process's.
//!
//! That process starts the command and hands over its sockets. From there on it is attended to
//! here, as the COMMAND of a run is.

use std::time::Duration;

use turnstile::Error;
use turnstile_api::control::parse_id;
use turnstile_sys::Context;

use super::process::{RunError, attend};
use super::streams;
use super::watch::{AbortReason, Watch};
use crate::args::CommandArgs;
use crate::control::{Exec, Request, Session};
use crate::failure::{self, Failure};
use crate::output::say;
use crate::sandbox::{self, SandboxArgs};
use crate::signals::Signals;
use crate::terminal::{self, Purpose, Stdin};

/// How long the guest has to report the end of a command that was killed, and to deliver its output.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, clap::Args)]
#[command(mut_args(|arg| arg.help_heading(None)))]
#[command(mut_arg("interactive", |arg| arg.hide(false).help("Give it this input; otherwise it has none")))]
#[command(mut_arg("workdir", |arg| arg.help("Where it starts [default: where the VM's COMMAND did, else /]")))]
#[command(mut_arg("user", |arg| arg.help("Whom it runs as [default: as the VM's COMMAND, else root]")))]
// As in Docker, the `--` may be left out.
#[command(mut_arg("words", |arg| arg.last(false).trailing_var_arg(true).required(true)))]
pub struct Options {
    /// The VM's --id
    #[arg(value_parser = parse_id)]
    id: String,

    #[command(flatten)]
    command: CommandArgs,
}

/// Returns the exit status.
pub fn run(options: Options) -> Result<u8, Failure> {
    let Options { id, command: mut args } = options;
    args.fill_in_defaults(None);
    let session = Session::open(&id)?;
    SandboxArgs::default().prepare(failure::HOST_FAILED)?;
    let signals = Signals::take_over()?;
    let purpose = if args.interactive { args.terminal_purpose() } else { Purpose::Lines };
    let stdin = Stdin::open(purpose, &signals).context("set up the input")?;
    let input = stdin.reader().context("set up the input")?;
    let sizes = if args.tty { Some(terminal::sizes().context("follow the window")?) } else { None };

    let size = sizes.as_ref().map(|sizes| sizes.recv().unwrap_or_default());
    let timeout = args.timeout;
    let request = Request::Exec(Exec { args, size, merges_output: streams::are_merged() });
    let outcome = signals.listen(|signals| {
        let mut watch = Watch::new(signals, sizes, STOP_TIMEOUT).map_err(Failure::from)?;
        let process = watch.wait_for(move || {
            session.send(&request)?;
            session.receive::<()>()?;
            session.receive_process()
        })??;
        // The threads that read what the guest sends are all started from here on.
        sandbox::enter().map_err(Failure::from)?;
        attend(&mut watch, process, input, timeout, |_| {})
    });
    drop(stdin);
    let failure = match outcome {
        Ok(outcome) => {
            outcome.print_notices();
            return Ok(outcome.exit_status());
        }
        Err(error) => explain(error, &id),
    };
    say!("{}", failure.message);
    Ok(failure.status)
}

fn explain(error: RunError, id: &str) -> Failure {
    let (status, message) = match error {
        RunError::Host(failure) => return failure,
        RunError::Guest(Error::Agent { problem, .. }) => (
            failure::HOST_FAILED,
            format!("the VM {id} has ended, or its agent has failed: {problem}"),
        ),
        RunError::Guest(error) => (failure::HOST_FAILED, error.to_string()),
        RunError::Aborted(AbortReason::Signal(signal)) => {
            (128 + signal, format!("gave up waiting for the VM {id}"))
        }
        RunError::Aborted(AbortReason::Timeout | AbortReason::SlowBoot) => {
            (super::outcome::KILLED, "the --timeout ran out".into())
        }
        RunError::Aborted(AbortReason::NoThread) => {
            (failure::HOST_FAILED, "cannot start a thread".into())
        }
    };
    Failure { status, message }
}
