//! `turnstile logs`: prints what a detached VM has written, each stream to its like.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use rustix::stdio::{stderr, stdout};
use turnstile_api::control::{find_socket, parse_id};
use turnstile_emulator::Blocking;
use turnstile_sys::Context;

use crate::control::Session;
use crate::detach::{LogReader, Stream};
use crate::failure::{self, Failure};
use crate::output::ignore_broken_pipe;

/// How often the log is read while it is followed.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The VM's --id
    #[arg(value_parser = parse_id)]
    id: String,

    /// Go on printing until the VM has ended
    #[arg(short, long)]
    follow: bool,

    /// Begin with the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let id = &options.id;
    let socket = find_socket(id);
    let is_attached = |path| Session::describe(path).is_ok_and(|vm| !vm.is_detached);
    if socket.as_deref().is_some_and(is_attached) {
        let message = format!("the VM {id} has no log, since it was started without --detach");
        return Err(Failure { status: failure::NO_SUCH_VM, message });
    }
    let Some(log) = LogReader::open(id).context(format!("open the log of {id}"))? else {
        let message = format!("no detached VM has the ID {id}; `turnstile ps --all` lists yours");
        return Err(Failure { status: failure::NO_SUCH_VM, message });
    };
    // The last output of a VM that has just ended may still be on its way to the log.
    let follows = options.follow || socket.is_none();
    ignore_broken_pipe(print(log, options.tail, follows))
        .context(format!("print the log of {id}"))?;
    Ok(0)
}

fn print(mut log: LogReader, mut tail: Option<usize>, follows: bool) -> io::Result<()> {
    loop {
        let is_last = !follows || log.is_complete();
        let output = log.read()?;
        let start = tail.take().map_or(0, |lines| start_of_last(lines, &output));
        for run in output[start..].chunk_by(|first, second| first.0 == second.0) {
            let sink = if run[0].0 == Stream::Stderr { stderr() } else { stdout() };
            Blocking(sink).write_all(&run.iter().map(|(_, byte)| *byte).collect::<Vec<_>>())?;
        }
        if is_last {
            return Ok(());
        }
        thread::sleep(FOLLOW_INTERVAL);
    }
}

/// Where the last `lines` lines of `output` start. The very last may lack its line feed.
fn start_of_last(lines: usize, output: &[(Stream, u8)]) -> usize {
    let last_lines = output.split_inclusive(|(_, byte)| *byte == b'\n').rev().take(lines);
    output.len() - last_lines.map(<[_]>::len).sum::<usize>()
}
