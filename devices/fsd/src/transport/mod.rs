//! vhost-user and virtqueues: how requests arrive and replies leave.

mod device;
mod dirty_log;
mod forgets;
mod memory;
mod transfer;
mod waiting;
mod worker;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use vhost::vhost_user::{self, BackendReqHandler};

pub(crate) use device::Device;
#[cfg(feature = "testing")]
pub(crate) use memory::Memory;

use crate::Error;

/// Handles the frontend's messages until it hangs up.
pub(crate) fn run(device: Device, frontend: UnixStream) -> Result<(), Error> {
    let mut connection = BackendReqHandler::from_stream(frontend, Arc::new(Mutex::new(device)));
    loop {
        match connection.handle_request() {
            Ok(()) | Err(vhost_user::Error::SocketRetry(_)) => {}
            Err(vhost_user::Error::Disconnected | vhost_user::Error::SocketBroken(_)) => {
                log::debug!("the VMM has hung up");
                return Ok(());
            }
            Err(error) => return Err(Error::Frontend(error.to_string())),
        }
    }
}
