//! `turnstile-fsd`: the server by itself, for any VMM that speaks vhost-user.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use log::LevelFilter;
use turnstile_fsd::{Cache, Options, parse_owner};
use turnstile_sys::socket::{SocketFile, is_socket};

/// Shares a directory with one VM over virtio-fs, and ends when its VMM disconnects.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// Where to wait for the VMM
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The directory to share
    #[arg(long)]
    dir: PathBuf,
    /// Refuse every change
    #[arg(long)]
    ro: bool,
    /// Let the guest map files, if the VMM has shared-memory regions
    #[arg(long)]
    dax: bool,
    /// The size of the DAX window
    #[arg(long, value_name = "MIB", default_value_t = 1024, requires = "dax")]
    dax_window: u32,
    /// How long the guest may trust what it has read
    #[arg(long, value_enum, default_value_t)]
    cache: Cache,
    /// Let the guest gather writes in its page cache
    #[arg(long)]
    writeback: bool,
    /// Let the guest's set-ID bits, device nodes and file capabilities reach the host
    #[arg(long)]
    privileged: bool,
    /// The owner that the guest sees on the files of an ordinary user who runs the server
    #[arg(long, value_name = "UID[:GID]", default_value = "0", value_parser = parse_owner)]
    owner: (u32, u32),
    /// The most request queues that the VMM may use
    #[arg(long, value_name = "N", default_value_t = 1)]
    queues: u16,
    /// What to log on stderr: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "warn", value_parser = parse_level)]
    log_level: LevelFilter,
    /// Sleep as soon as a queue is empty
    #[arg(long, help_heading = UNTUNED)]
    no_poll: bool,
    /// Limit requests to 128 KiB instead of 1 MiB
    #[arg(long, help_heading = UNTUNED)]
    no_large_requests: bool,
    /// Map files without first reading them into huge pages
    #[arg(long, help_heading = UNTUNED)]
    no_dax_readahead: bool,
}

const UNTUNED: &str = "To measure what each is worth";

impl Flags {
    fn options(&self) -> Options {
        let mut options = Options::new(&self.dir);
        options.read_only = self.ro;
        options.dax = self.dax;
        options.dax_window = u64::from(self.dax_window) << 20;
        options.cache = self.cache;
        options.writeback = self.writeback;
        if self.privileged {
            options.privileged = Some(String::new());
        }
        options.owner = self.owner;
        options.queues = self.queues;
        options.poll = !self.no_poll;
        options.large_requests = !self.no_large_requests;
        options.dax_readahead = !self.no_dax_readahead;
        options
    }
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    turnstile_sys::child_log::log_to_stderr("turnstile-fsd", flags.log_level);
    let options = flags.options();
    let (status, message) = match options.check().map(|()| accept(&flags.socket)) {
        Err(error) => (2, error.to_string()),
        Ok(Err(error)) => (2, format!("cannot listen on {}: {error}", flags.socket.display())),
        Ok(Ok(frontend)) => match turnstile_fsd::serve(&options, frontend) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => (125, error.to_string()),
        },
    };
    eprintln!("turnstile-fsd: {message}");
    ExitCode::from(status)
}

fn parse_level(text: &str) -> Result<LevelFilter, &'static str> {
    text.parse().map_err(|_| "it is off, error, warn, info, debug or trace")
}

/// Waits for one connection, and removes the socket while it is still in reach.
fn accept(path: &Path) -> io::Result<UnixStream> {
    if path.symlink_metadata().is_ok() && !is_socket(path) {
        return Err(io::Error::other("it exists, and is not a socket"));
    }
    let (listener, _file) = SocketFile::bind(path)?;
    log::debug!("waiting for a VMM on {}", path.display());
    Ok(listener.accept()?.0)
}
