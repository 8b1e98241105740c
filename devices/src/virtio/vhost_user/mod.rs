//! What the devices share whose queues another process serves, by the vhost-user protocol (QEMU's
//! docs/interop/vhost-user.rst).

mod session;
mod watch;

pub(super) use session::{EXCHANGE_TIMEOUT, NEGOTIATION_TIMEOUT, Session, SessionOptions};
pub(super) use watch::{NoRequests, Watch};
