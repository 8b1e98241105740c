//! On the emulated host, connects to the vsock device's socket for the sandboxed VM, which may not.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;

use turnstile_sys::descriptors::{receive_message, send_message};
use turnstile_sys::{Context, lock};

use crate::failure::Failure;
use crate::helper::Helper;

pub struct Dialer(Mutex<Helper>);

impl Dialer {
    /// The process must have no other thread.
    pub fn start(path: &Path) -> Result<Self, Failure> {
        let helper =
            Helper::start(|vm| while dial(&vm, path).is_ok() {}).context("start a process")?;
        Ok(Self(Mutex::new(helper)))
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        let helper = lock(&self.0);
        helper.socket().write_all(&[0])?;
        let ((), mut sockets) = receive_message(helper.socket(), 0)?;
        Ok(sockets.pop().ok_or(io::ErrorKind::ConnectionRefused)?.into())
    }
}

/// The helper's side of one connection. It fails only if the VM's process has gone.
fn dial(mut vm: &UnixStream, path: &Path) -> io::Result<()> {
    vm.read_exact(&mut [0])?;
    match UnixStream::connect(path) {
        Ok(socket) => send_message(vm, &(), &[socket.as_fd()]),
        Err(_) => send_message(vm, &(), &[]),
    }
}
