//! Starts the broker, the process that serves the API's socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use rustix::process::{Signal, set_parent_process_death_signal};
use turnstile_api::firecracker::broker::{self, BrokerLink, BrokerOptions};
use turnstile_sys::sandbox::{CustomFilters, report_violations};
use turnstile_sys::socket::SocketFile;

use super::{FORBIDDEN_CALL, Flags};
use crate::helper::Helper;

/// The broker. Its descriptor is readable while a request waits, and once it has ended. Dropping
/// this waits until the last answer has been sent.
pub struct Api {
    broker: Helper,
    _file: SocketFile,
}

impl Api {
    /// The process must have no other thread.
    pub fn serve(flags: &Flags, filters: Option<Arc<CustomFilters>>) -> io::Result<Self> {
        let (listener, _file) = SocketFile::bind(&flags.api_sock)?;
        let options = BrokerOptions {
            max_body_len: flags.http_api_max_payload_size,
            image_dirs: flags.drive_dir.clone(),
        };
        // The VM's process reports that the broker has gone.
        let broker = Helper::start(|vm| drop(run_broker(listener, vm, options, filters)))?;
        Ok(Self { broker, _file })
    }

    pub fn link(&self) -> io::Result<BrokerLink> {
        self.broker.socket().try_clone().map(BrokerLink::new)
    }

    /// Whether the broker, which has closed its socket, was ended for a forbidden system call.
    pub fn has_made_forbidden_call(&self) -> bool {
        self.broker.exit_status() == Some(FORBIDDEN_CALL.into())
    }
}

fn run_broker(
    listener: UnixListener,
    vm: UnixStream,
    options: BrokerOptions,
    filters: Option<Arc<CustomFilters>>,
) -> io::Result<()> {
    // A client that has killed the VM expects no process of it to be left.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if let Some(filters) = filters {
        report_violations(FORBIDDEN_CALL)?;
        filters.install_api()?;
    }
    broker::serve(listener, vm, options)
}

impl AsFd for Api {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.broker.socket().as_fd()
    }
}
