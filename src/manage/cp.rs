//! `turnstile cp`: copies files between the host and a guest, whose PID 1 runs the other end.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, BufWriter, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use turnstile::Process;
use turnstile_api::control::parse_id;
use turnstile_init::copy::{self, Trust};
use turnstile_init::layout::OWN_EXECUTABLE;

use crate::args::CommandArgs;
use crate::control::{Exec, Request, Session};
use crate::failure::{self, Failure};
use crate::{output, signals};

/// The most of the guest's error message that is shown.
const MAX_ERROR_BYTES: u64 = 8 << 10;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// ID:PATH in a guest, or a path here. DIR/. stands for a directory's contents
    source: OsString,

    /// The other of the two. The copy goes inside it if it is a directory
    destination: OsString,

    /// If the source is a link, copy what it leads to
    #[arg(short = 'L', long)]
    follow_link: bool,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let Options { source, destination, follow_link } = options;
    if source == "-" || destination == "-" {
        return Err(Failure::configuration("for a stream, run tar with `turnstile exec -i`"));
    }
    signals::ignore_file_size_limit();
    let copied = match (in_guest(source), in_guest(destination)) {
        (Some((id, path)), None) => copy_out(&id, path, destination.as_ref(), *follow_link),
        (None, Some((id, path))) => copy_in(source.as_ref(), &id, path, *follow_link),
        _ => return Err(Failure::configuration("exactly one of the two paths must be ID:PATH")),
    };
    copied.map(|()| 0).map_err(|failure| Failure { status: failure::FAILED, ..failure })
}

/// A path of the host's that looks like `ID:PATH` can start with `./`.
fn in_guest(argument: &OsStr) -> Option<(String, &OsStr)> {
    let mut parts = argument.as_bytes().splitn(2, |byte| *byte == b':');
    let id = parse_id(str::from_utf8(parts.next()?).ok()?).ok()?;
    Some((id, OsStr::from_bytes(parts.next()?)))
}

fn copy_in(source: &Path, id: &str, path: &OsStr, follows_link: bool) -> Result<(), Failure> {
    let mut process = start_tool(id, &[copy::RECEIVE_TOOL.as_ref(), path])?;
    let stream = process.stdin.take().ok_or_else(|| failed("the guest takes no input"))?;
    let sent = copy::send(source, follows_link, BufWriter::new(stream));
    finish(id, process, sent)
}

fn copy_out(id: &str, path: &OsStr, destination: &Path, follows_link: bool) -> Result<(), Failure> {
    let follows_link = follows_link.to_string();
    let mut process = start_tool(id, &[copy::SEND_TOOL.as_ref(), path, follows_link.as_ref()])?;
    let stream = process.stdout.take().ok_or_else(|| failed("the guest gives no output"))?;
    let received = copy::receive(BufReader::new(stream), destination, Trust::Only(path.as_ref()));
    finish(id, process, received)
}

fn start_tool(id: &str, arguments: &[&OsStr]) -> Result<Process, Failure> {
    let mut words = vec![OsString::from(OWN_EXECUTABLE)];
    words.extend(arguments.iter().map(OsString::from));
    let mut args = CommandArgs::as_root(words);
    args.interactive = true;
    let session = Session::open(id)?;
    session.send(&Request::Exec(Exec { args, size: None, merges_output: false }))?;
    session.receive::<()>()?;
    session.receive_process()
}

/// When one end fails, the other sees only a stream that has ended. The first is the one to report.
fn finish(id: &str, mut process: Process, ours: anyhow::Result<()>) -> Result<(), Failure> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    if let Err(error) = &ours {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if !matches!(kind, Some(BrokenPipe | ConnectionReset | UnexpectedEof)) {
            return Err(failed(&format!("{error:#}")));
        }
    }
    let mut theirs = Vec::new();
    if let Some(stderr) = process.stderr.take() {
        // Whatever has arrived is shown.
        let _ = stderr.take(MAX_ERROR_BYTES).read_to_end(&mut theirs);
    }
    let status = process.wait()?;
    if !status.success() {
        let theirs = String::from_utf8_lossy(&theirs);
        let cause = if theirs.is_empty() { status.to_string() } else { theirs.trim().into() };
        return Err(failed(&format!("in {id}: {cause}")));
    }
    ours.map_err(|error| failed(&format!("{error:#}")))
}

fn failed(cause: &str) -> Failure {
    Failure::host("copy", output::printable(cause))
}
