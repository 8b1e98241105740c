//! What devices need of the hypervisor: short cuts between the guest and an eventfd.

use std::io;

use turnstile_sys::Event;

use crate::bus::Space;

/// A register whose writes raise an event without an exit to user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doorbell {
    /// The space that `address` is in.
    pub space: Space,
    /// The address or port to which the guest writes.
    pub address: u64,
    /// The 32-bit value that the guest must write, or `None` for any write.
    pub value: Option<u32>,
}

/// The write with which a PCI device interrupts (PCI Local Bus 3.0, 6.8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MsiMessage {
    /// Selects the processor.
    pub address: u64,
    /// Selects the vector.
    pub data: u32,
}

/// An input of the guest's interrupt controllers: a global system interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gsi(pub u32);

/// KVM's ioeventfd, irqfd and interrupt routing.
pub trait Hypervisor: Send + Sync {
    /// Makes writes to `doorbell` raise `event`.
    fn attach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()>;

    /// Undoes [`Self::attach_doorbell`].
    fn detach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()>;

    /// Reserves an input for message-signalled interrupts.
    fn allocate_msi(&self) -> io::Result<Gsi>;

    /// Undoes [`Self::allocate_msi`], for an input whose event nobody can raise any more.
    fn release_msi(&self, gsi: Gsi);

    /// Sets the message that `gsi` sends.
    fn route_msi(&self, gsi: Gsi, message: MsiMessage) -> io::Result<()>;

    /// Makes `event` interrupt the guest through `gsi`.
    fn attach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()>;

    /// Undoes [`Self::attach_interrupt`]. The event then keeps what is raised on it.
    fn detach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()>;
}
