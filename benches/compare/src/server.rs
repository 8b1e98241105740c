//! The virtio-fs servers. All export one directory on one request queue.

use std::path::Path;
use std::process::Command;

/// A server that runs apart from the VMM, in the cache mode `auto` unless its name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    /// Turnstile's, with this switch if there is one.
    Fsd(Option<&'static str>),
    C(Threads),
    Rust(Threads),
    /// `cache=never`, the one mode in which a stock server shows the host's changes at once.
    RustUncached,
}

/// Where a stock server works. Which is faster depends on the load and the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// On the queue's own thread, which is the default.
    Queue,
    /// On a pool, with a thread for each CPU.
    Pool,
}

impl Server {
    pub fn command(self, program: &Path, socket: &str, directory: &Path, dax: bool) -> Command {
        let mut command = Command::new(program);
        match self {
            Self::Fsd(switch) => {
                command.args(["--socket", socket, "--cache", "auto", "--dir"]).arg(directory);
                command.args(switch);
                if dax {
                    command.arg("--dax");
                }
            }
            Self::C(threads) => {
                command.args([format!("--socket-path={socket}"), threads.flag()]);
                // This server splits options at commas.
                let source = directory.to_string_lossy().replace('\\', r"\\").replace(',', r"\,");
                command.args(["-o", &format!("source={source},cache=auto,log_level=warn")]);
            }
            Self::Rust(_) | Self::RustUncached => {
                let (threads, cache) = match self {
                    Self::Rust(threads) => (threads, "--cache=auto"),
                    _ => (Threads::Queue, "--cache=never"),
                };
                command.args([format!("--socket-path={socket}"), threads.flag()]);
                command.args([cache, "--log-level=error", "--shared-dir"]).arg(directory);
                // By default this server saves descriptors by opening a file anew for each request.
                command.arg("--inode-file-handles=never");
            }
        }
        command
    }
}

impl Threads {
    fn flag(self) -> String {
        let size = match self {
            Self::Queue => 0,
            Self::Pool => turnstile_harness::host::cpus(),
        };
        format!("--thread-pool-size={size}")
    }
}
