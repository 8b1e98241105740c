//! Keeps what KVM would be told, and refuses what KVM would refuse.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use turnstile_sys::{self as sys, Event};
use vmm_sys_util::eventfd::EventFd;

use crate::bus::Space;
use crate::hypervisor::{Doorbell, Gsi, Hypervisor, MsiMessage};

/// A hypervisor that a test plays by hand.
#[derive(Default)]
pub struct FakeHypervisor(Mutex<State>);

#[derive(Default)]
struct State {
    doorbells: Vec<(Doorbell, EventFd)>,
    interrupts: BTreeMap<Gsi, EventFd>,
    routes: Vec<Option<MsiMessage>>,
}

impl FakeHypervisor {
    /// Makes a guest's write, and returns whether a doorbell took it.
    pub fn ring(&self, space: Space, address: u64, value: u32) -> bool {
        let matches = |bell: &Doorbell| {
            bell.space == space
                && bell.address == address
                && bell.value.is_none_or(|it| it == value)
        };
        let state = sys::lock(&self.0);
        state
            .doorbells
            .iter()
            .find(|(bell, _)| matches(bell))
            .map(|(_, event)| event.write(1))
            .is_some()
    }

    /// Whether any doorbell is attached.
    pub fn has_doorbells(&self) -> bool {
        !sys::lock(&self.0).doorbells.is_empty()
    }

    /// How many interrupts have come through `gsi` since the last call.
    pub fn take_interrupts(&self, gsi: Gsi) -> u64 {
        sys::lock(&self.0).interrupts.get(&gsi).and_then(|event| event.read().ok()).unwrap_or(0)
    }

    /// The message that `gsi` sends. Inputs are handed out from 0.
    pub fn route(&self, gsi: Gsi) -> Option<MsiMessage> {
        *sys::lock(&self.0).routes.get(gsi.0 as usize)?
    }
}

impl Hypervisor for FakeHypervisor {
    fn attach_doorbell(&self, doorbell: Doorbell, event: &Event) -> io::Result<()> {
        let mut state = sys::lock(&self.0);
        assert!(state.doorbells.iter().all(|(other, _)| *other != doorbell), "attached twice");
        state.doorbells.push((doorbell, event.eventfd().try_clone()?));
        Ok(())
    }

    fn detach_doorbell(&self, doorbell: Doorbell, _event: &Event) -> io::Result<()> {
        let mut state = sys::lock(&self.0);
        let index = state.doorbells.iter().position(|(other, _)| *other == doorbell).unwrap();
        state.doorbells.remove(index);
        Ok(())
    }

    fn allocate_msi(&self) -> io::Result<Gsi> {
        let mut state = sys::lock(&self.0);
        state.routes.push(None);
        Ok(Gsi(u32::try_from(state.routes.len() - 1).unwrap()))
    }

    fn release_msi(&self, gsi: Gsi) {
        sys::lock(&self.0).routes[gsi.0 as usize] = None;
    }

    fn route_msi(&self, gsi: Gsi, message: MsiMessage) -> io::Result<()> {
        sys::lock(&self.0).routes[gsi.0 as usize] = Some(message);
        Ok(())
    }

    fn attach_interrupt(&self, gsi: Gsi, event: &Event) -> io::Result<()> {
        let previous = sys::lock(&self.0).interrupts.insert(gsi, event.eventfd().try_clone()?);
        assert!(previous.is_none(), "attached twice");
        Ok(())
    }

    fn detach_interrupt(&self, gsi: Gsi, _event: &Event) -> io::Result<()> {
        sys::lock(&self.0).interrupts.remove(&gsi).unwrap();
        Ok(())
    }
}
