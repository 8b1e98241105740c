//! Carries a process's input from containerd's FIFO to its agent.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::{io, thread};

use turnstile_sys::{frame, lock};

use super::stdio::Source;
use crate::guest::protocol::{DATA, RESIZE};
use crate::rpc;

pub struct Input {
    stream: UnixStream,
    /// Held for each frame. A hang-up does not take it, since a write may wait for ever.
    write_lock: Mutex<()>,
}

impl Input {
    pub fn new(stream: UnixStream) -> Arc<Self> {
        Arc::new(Self { stream, write_lock: Mutex::default() })
    }

    /// Forwards the FIFO `name` in the background. Returns a writer, which keeps the input from
    /// ending for as long as it is open.
    pub fn forward(self: Arc<Self>, name: &str, agent_events: UnixStream) -> io::Result<File> {
        let (mut source, writer) = Source::open(name)?;
        thread::Builder::new().spawn(move || {
            let mut chunk = vec![0; 64 << 10];
            while let Ok(len @ 1..) = source.read(&mut chunk, &agent_events) {
                self.send(&[&[DATA], &chunk[..len]])?;
            }
            self.send(&[])
        })?;
        Ok(writer)
    }

    /// The new size waits behind the input that the process has yet to read.
    pub fn resize(&self, rows: u16, columns: u16) {
        // If the process has gone, so has its terminal.
        let _ = self.send(&[&[RESIZE], &rows.to_le_bytes(), &columns.to_le_bytes()]);
    }

    pub fn hang_up(&self) {
        rpc::hang_up(&self.stream);
    }

    fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        let _writing = lock(&self.write_lock);
        frame::send_bytes(&self.stream, parts)
    }
}
