//! `turnstile pool`: keeps devices ready for VMs that start with `--pool`.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use clap::Args;
use turnstile::pool::{self, Event, Pool};
use turnstile_devices::vfio::Address;
use turnstile_sys::descriptors;
use turnstile_sys::socket::SocketFile;

use crate::args::parse_mib;
use crate::failure::Failure;
use crate::say;
use crate::signals::Signals;

/// The pool serves on while nobody reads its log, and drops what is beyond so many lines.
const LOG_BACKLOG: usize = 4096;

#[derive(Clone, Debug, Args)]
pub struct Options {
    /// Where VMs find it
    #[arg(long, value_name = "PATH", default_value = "/run/turnstile-pool.sock")]
    socket: PathBuf,

    /// Also keep this much memory zeroed and mapped with each, for VMs of just that size
    #[arg(long = "memory", value_name = "SIZE", value_parser = parse_memory)]
    memory_bytes: Option<u64>,

    /// Keep no more than so many ready [default: all]
    #[arg(long, value_name = "N")]
    ready: Option<usize>,

    /// Lend to this user too, besides root and the pool's own. May be repeated
    #[arg(long = "allow", value_name = "UID")]
    allowed: Vec<u32>,

    /// PCI functions that are bound to vfio-pci
    #[arg(value_name = "ADDRESS", required = true)]
    addresses: Vec<String>,
}

/// Serves until a signal comes. VMs keep what they have borrowed.
pub fn run(options: Options) -> Result<u8, Failure> {
    let Options { socket, memory_bytes: ram_bytes, ready, allowed, addresses } = options;
    let signals = Signals::take_over().map_err(|error| Failure::host("take signals", error))?;
    // Each device takes up to five.
    descriptors::allow_all();

    let is_private = allowed.is_empty();
    let ready = ready.unwrap_or(usize::MAX);
    let (log, events) = mpsc::sync_channel(LOG_BACKLOG);
    let pool = Pool::new(pool::Options { addresses, ram_bytes, ready, allowed }, log)?;
    let refuse = |error| Failure::configuration(format!("--socket {}: {error}", socket.display()));
    let (listener, _file) = SocketFile::bind(&socket).map_err(refuse)?;
    if !is_private {
        // The pool itself checks who has connected.
        fs::set_permissions(&socket, Permissions::from_mode(0o666)).map_err(refuse)?;
    }
    let print = || events.into_iter().for_each(|(address, event)| tell(address, &event));
    let printing = thread::Builder::new().name("log".into()).spawn(print);
    printing
        .and_then(|_| pool.serve(listener))
        .map_err(|error| Failure::host("start a thread", error))?;
    signals.listen(|signals| signals.next()).map_err(|error| Failure::host("wait", error))?;
    Ok(0)
}

fn tell(address: Address, event: &Event) {
    let news = match event {
        Event::Ready(time) => format!("ready in {} ms", time.as_millis()),
        Event::Lent(process) => format!("lent to {process}"),
        Event::Returned => "returned".into(),
        Event::Failed(reason) => return say!("warning: {address} is not ready: {reason}"),
    };
    // It fails only if the reader has gone.
    let _ = writeln!(io::stdout(), "{address} {news}");
}

fn parse_memory(text: &str) -> Result<u64, String> {
    let mib = parse_mib(text)?;
    (1..=1 << 23).contains(&mib).then_some(mib << 20).ok_or_else(|| "expected 1M to 8T".into())
}
