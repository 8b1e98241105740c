//! This program as the init of a peer's guest, where it runs the commands that come by vsock.
//!
//! A connection carries a line with the command's words in JSON, and is then the command's standard
//! streams. Nothing else is done for a restore: the clock is not set, and no seed is added.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::net::{AddressFamily, SocketFlags, SocketType, accept_with, listen, socket_with};

pub const PORT: u32 = 52;
/// What the agent prints on the console once it listens.
pub const READY: &str = "the agent listens";

/// Runs one command at a time.
pub fn serve() -> Result<Infallible> {
    let listener = bind().context("cannot listen on vsock")?;
    println!("{READY}");
    loop {
        let connection = File::from(accept_with(&listener, SocketFlags::CLOEXEC)?);
        // A connection that a restore has reset is tried again by the host.
        if let Err(error) = run(connection) {
            eprintln!("a command failed: {error:#}");
        }
    }
}

fn run(connection: File) -> Result<()> {
    // The host sends no input until the command has printed, so none is lost in this buffer.
    let mut line = String::new();
    BufReader::new(&connection).read_line(&mut line)?;
    let words: Vec<String> = serde_json::from_str(&line)?;
    let (program, arguments) = words.split_first().context("there is no program")?;
    // With a whole path and the same environment, the child is started without a `fork`.
    let mut command = Command::new(format!("/bin/{program}"));
    command.args(arguments).stdin(connection.try_clone()?).stdout(connection.try_clone()?);
    command.stderr(connection).status()?;
    Ok(())
}

fn bind() -> Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK.try_into()?,
        svm_reserved1: 0,
        svm_port: PORT,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    let bytes = size_of_val(&address).try_into()?;
    // SAFETY: the call reads the address, whose size it is told.
    let status = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), bytes) };
    ensure!(status == 0, io::Error::last_os_error());
    listen(&socket, 4)?;
    Ok(socket)
}
