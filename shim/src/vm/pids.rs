//! Further PIDs for the VM's process.
//!
//! containerd names a container's namespaces by its PID, so each container of a pod needs its own.
//! The ID of an idle thread works wherever that of its process does.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

/// Each thread ends when its sender is dropped.
#[derive(Default)]
pub struct Pids(HashMap<u32, Sender<()>>);

impl Pids {
    pub fn add(&mut self) -> io::Result<u32> {
        let (keeper, dropped) = mpsc::channel();
        let (report, reported) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            if report.send(rustix::thread::gettid()).is_ok() {
                while dropped.recv().is_ok() {}
            }
        })?;
        let pid = reported.recv().map_err(io::Error::other)?.as_raw_pid().cast_unsigned();
        self.0.insert(pid, keeper);
        Ok(pid)
    }

    pub fn remove(&mut self, pid: u32) {
        self.0.remove(&pid);
    }
}
