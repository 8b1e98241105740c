//! Saves a device whose image stays where it is, as in Firecracker: a restored VM opens it by its
//! path, and goes on writing to it.

use std::io;

use turnstile_devices::virtio::block::Image;
use turnstile_devices::virtio::{VirtioDevice, VirtioHandle};

use crate::config::saved::{SaveContext, Saver};

pub(in crate::config) struct InPlaceSaver<D> {
    pub(in crate::config) image_of: fn(&D) -> &Image,
    pub(in crate::config) state: serde_json::Value,
}

impl<D: VirtioDevice> Saver for InPlaceSaver<D> {
    /// The image is flushed, so that it matches the saved memory also after a crash of the host.
    fn save(&self, context: &mut SaveContext<'_>) -> io::Result<serde_json::Value> {
        context.device.update(|device| {
            let image = (self.image_of)(device);
            if image.is_read_only() { Ok(()) } else { image.flush() }
        })??;
        Ok(self.state.clone())
    }

    fn set_locked(&self, device: &VirtioHandle, is_locked: bool) -> io::Result<()> {
        device
            .update(|device| (self.image_of)(device).set_locked(is_locked))?
            .map_err(io::Error::other)
    }
}
