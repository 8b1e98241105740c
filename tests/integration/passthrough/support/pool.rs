//! A running `turnstile pool`.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use turnstile_lab::Process;

use super::{Guest, MEMORY_MIB, Vm};

/// A `turnstile pool`, which is killed with SIGKILL when dropped.
pub struct Pool {
    pub process: Process,
    pub socket: PathBuf,
    _dir: TempDir,
}

impl Pool {
    /// Starts a pool with these arguments, and waits until `first` is ready.
    #[track_caller]
    pub fn start(flags: &[&str], first: &str, others: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("pool.sock");
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
        command.args(["pool", "--memory", &MEMORY_MIB.to_string(), "--socket"]).arg(&socket);
        let process = Process::spawn(command.args(flags).arg(first).args(others));
        let mut pool = Self { process, socket, _dir: dir };
        pool.wait_until_ready(first);
        pool
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self, address: &str) {
        self.process.wait_for(&format!("{address} ready in "));
        self.process.wait_for(" ms\n").parse::<f64>().unwrap();
    }

    #[track_caller]
    pub fn wait_until_refilled(&mut self, address: &str) {
        self.process.wait_for(&format!("{address} returned\n"));
        self.wait_until_ready(address);
    }

    /// Boots `vm`, and checks that it is the next to be lent `address`.
    #[track_caller]
    pub fn lend(&mut self, address: &str, vm: Vm) -> Guest {
        let guest = vm.flag("--pool", &self.socket).boot();
        assert_eq!(guest.stats()["passthrough"][0]["pooled"], true);
        self.wait_until_lent(address, &guest);
        guest
    }

    #[track_caller]
    pub fn wait_until_lent(&mut self, address: &str, borrower: &Guest) {
        self.process.wait_for(&format!("{address} lent to "));
        assert_eq!(self.process.wait_for("\n"), borrower.process.id().to_string());
    }
}
