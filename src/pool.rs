//! `turnstile pool`: keeps devices ready for VMs that start with `--pool`.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::mpsc;

use clap::Args;
use turnstile::pool::{self, Event, Pool};
use turnstile_devices::vfio::Address;
use turnstile_sys::socket::SocketFile;
use turnstile_sys::{Context, descriptors};

use crate::args::parse_mib;
use crate::failure::Failure;
use crate::signals::Signals;
use crate::threads;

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
    let signals = Signals::take_over()?;
    // Each device takes up to five descriptors.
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
    threads::spawn("log", || {
        for (address, event) in events {
            print_event(address, &event);
        }
    })?;
    pool.serve(listener).context("start a thread")?;
    signals.listen(|signals| signals.next()).context("wait")?;
    Ok(0)
}

fn print_event(address: Address, event: &Event) {
    let text = match event {
        Event::Ready(time) => format!("ready in {} ms", time.as_millis()),
        Event::Lent(process) => format!("lent to {process}"),
        Event::Returned => "returned".into(),
        Event::Failed(reason) => return log::warn!("{address} is not ready: {reason}"),
    };
    // The write fails only if the reader has gone.
    let _ = writeln!(io::stdout(), "{address} {text}");
}

fn parse_memory(text: &str) -> Result<u64, String> {
    let mib = parse_mib(text)?;
    if (1..=1 << 23).contains(&mib) { Ok(mib << 20) } else { Err("expected 1M to 8T".into()) }
}
