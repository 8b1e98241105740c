//! A disk that a vhost-user server of the user's serves.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use turnstile_devices::virtio::block::Cache;
use turnstile_devices::virtio::vhost_user_block::{ConnectOptions, Connection, VhostUserBlock};

use super::Disk;
use crate::config::device::{BuiltDevice, OpenContext, OpenDevice, ServerKind};
use crate::error::Error;

impl Disk {
    /// A disk whose server listens at `socket`. Of the other settings, only `cache` and `queues` apply.
    #[doc(hidden)]
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self { is_vhost_user: true, ..Self::new(socket) }
    }

    pub(super) fn connect(&self, mut context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let setting = context.setting;
        let socket = match context.file.take() {
            Some(file) => OwnedFd::from(file).into(),
            None => UnixStream::connect(&self.path).map_err(|error| self.error(setting, error))?,
        };
        let options = ConnectOptions {
            max_queues: self.queues.unwrap_or(context.default_queues()),
            flush: self.cache == Cache::Writeback,
            ..ConnectOptions::default()
        };
        let connection =
            Connection::new(socket, options).map_err(|error| self.error(setting, error))?;
        Ok(OpenDevice {
            server: Some(ServerKind::Foreign),
            root_parameters: context.root_parameters(&["root=/dev/vda"], connection.is_read_only()),
            ..OpenDevice::new(|vm| {
                let device = VhostUserBlock::new(vm.id, connection, vm.ram.clone(), vm.threads)?;
                Ok(BuiltDevice::new(device))
            })
        })
    }
}
