//! MSI-X (PCI Local Bus 3.0, 6.8.2).
//!
//! Each vector is an event. While it is unmasked the hypervisor turns it into an interrupt, and
//! while it is masked the event itself is the pending bit. So whoever raises it takes no lock,
//! and could as well be another process.

use std::io;
use std::sync::Arc;

use turnstile_sys::{self as sys, Event};

use super::ConfigSpace;
use crate::bus::read_from;
use crate::hypervisor::{Gsi, Hypervisor, MsiMessage};

const CAPABILITY_ID: u8 = 0x11;
pub(crate) const CONTROL_ENABLE: u16 = 1 << 15;
pub(crate) const CONTROL_MASK_ALL: u16 = 1 << 14;

pub(crate) const ENTRY_SIZE: u64 = 16;
const VECTOR_MASKED: u32 = 1;

struct Vector {
    /// Address low, address high, data and control.
    entry: [u32; 4],
    event: Arc<Event>,
    gsi: Gsi,
    routed: Option<MsiMessage>,
    attached: bool,
}

impl Vector {
    /// Brings the hypervisor in line with the entry.
    fn sync(&mut self, hypervisor: &dyn Hypervisor, function_unmasked: bool) -> io::Result<()> {
        let [low, high, data, control] = self.entry;
        if !function_unmasked || control & VECTOR_MASKED != 0 {
            if self.attached {
                hypervisor.detach_interrupt(self.gsi, &self.event)?;
                self.attached = false;
            }
            return Ok(());
        }
        let message = MsiMessage { address: u64::from(high) << 32 | u64::from(low), data };
        if self.routed != Some(message) {
            hypervisor.route_msi(self.gsi, message)?;
            self.routed = Some(message);
        }
        if !self.attached {
            // KVM would deliver a pending event by itself, but leave it looking pending.
            let pending = self.event.take() > 0;
            let attached = hypervisor.attach_interrupt(self.gsi, &self.event);
            if pending {
                self.event.raise();
            }
            attached?;
            self.attached = true;
        }
        Ok(())
    }

    fn is_pending(&self) -> bool {
        !self.attached && sys::is_readable(self.event.fd())
    }
}

/// The capability, table and pending bits of one function.
pub struct Msix {
    hypervisor: Arc<dyn Hypervisor>,
    vectors: Vec<Vector>,
    control_offset: usize,
    unmasked: bool,
}

impl Msix {
    /// Adds the capability for `count` vectors to `config`. The table and the pending bits lie
    /// at the given offsets into BAR 0.
    pub fn new(
        hypervisor: Arc<dyn Hypervisor>,
        config: &mut ConfigSpace,
        count: u16,
        table_offset: u32,
        pending_offset: u32,
    ) -> io::Result<Self> {
        let body = [
            &count.saturating_sub(1).to_le_bytes()[..],
            &table_offset.to_le_bytes(),
            &pending_offset.to_le_bytes(),
        ];
        let control_offset = config.add_capability(CAPABILITY_ID, &body.concat()) + 2;
        config.allow(control_offset, &(CONTROL_ENABLE | CONTROL_MASK_ALL).to_le_bytes());
        let mut msix = Self::bare(hypervisor, count)?;
        msix.control_offset = control_offset;
        Ok(msix)
    }

    /// The table and the pending bits alone, for whoever keeps the capability.
    pub fn bare(hypervisor: Arc<dyn Hypervisor>, count: u16) -> io::Result<Self> {
        let vector = |_| {
            Ok(Vector {
                entry: [0, 0, 0, VECTOR_MASKED],
                event: Arc::new(Event::new()?),
                gsi: hypervisor.allocate_msi()?,
                routed: None,
                attached: false,
            })
        };
        let vectors = (0..count).map(vector).collect::<io::Result<_>>()?;
        Ok(Self { hypervisor, vectors, control_offset: 0, unmasked: false })
    }

    /// The event of each vector, in order.
    pub fn events(&self) -> Vec<Arc<Event>> {
        self.vectors.iter().map(|vector| Arc::clone(&vector.event)).collect()
    }

    /// Follows the enable and mask bits, after the guest wrote to `config`.
    pub fn config_changed(&mut self, config: &ConfigSpace) -> io::Result<()> {
        self.set_control(u16::from_le_bytes(config.get(self.control_offset)))
    }

    /// Follows the enable and mask bits of the message control register.
    pub fn set_control(&mut self, control: u16) -> io::Result<()> {
        self.unmasked = control & (CONTROL_ENABLE | CONTROL_MASK_ALL) == CONTROL_ENABLE;
        self.vectors.iter_mut().try_for_each(|vector| vector.sync(&*self.hypervisor, self.unmasked))
    }

    /// Each vector's entry: the two halves of its address, its data and its control word.
    pub fn table(&self) -> Vec<[u32; 4]> {
        self.vectors.iter().map(|vector| vector.entry).collect()
    }

    /// Takes a [`Self::table`] that was saved with `config`.
    pub fn restore(&mut self, table: &[[u32; 4]], config: &ConfigSpace) -> io::Result<()> {
        for (vector, entry) in self.vectors.iter_mut().zip(table) {
            vector.entry = *entry;
        }
        self.config_changed(config)
    }

    /// Reads the table.
    pub fn read_table(&self, offset: u64, data: &mut [u8]) {
        if let Some(vector) = self.vectors.get(entry_index(offset)) {
            read_from(vector.entry.map(u32::to_le_bytes).as_flattened(), offset % ENTRY_SIZE, data);
        }
    }

    /// Writes the table, in aligned 32-bit or 64-bit words as the specification demands.
    pub fn write_table(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let Some(vector) = self.vectors.get_mut(entry_index(offset)) else { return Ok(()) };
        if !offset.is_multiple_of(4) {
            return Ok(());
        }
        let words = vector.entry.iter_mut().skip((offset % ENTRY_SIZE / 4) as usize);
        for (word, new) in words.zip(data.as_chunks().0) {
            *word = u32::from_le_bytes(*new);
        }
        vector.sync(&*self.hypervisor, self.unmasked)
    }

    /// Whether the table has an entry at `offset`, and the guest has unmasked it.
    pub fn is_unmasked_at(&self, offset: u64) -> bool {
        self.vectors.get(entry_index(offset)).is_some_and(|it| it.entry[3] & VECTOR_MASKED == 0)
    }

    /// Reads the pending bits.
    pub fn read_pending(&self, offset: u64, data: &mut [u8]) {
        let first = usize::try_from(offset).unwrap_or(usize::MAX);
        for (byte, vectors) in data.iter_mut().zip(self.vectors.chunks(8).skip(first)) {
            *byte =
                (0..).zip(vectors).map(|(bit, vector)| u8::from(vector.is_pending()) << bit).sum();
        }
    }
}

impl Drop for Msix {
    fn drop(&mut self) {
        for vector in &self.vectors {
            self.hypervisor.release_msi(vector.gsi);
        }
    }
}

fn entry_index(offset: u64) -> usize {
    usize::try_from(offset / ENTRY_SIZE).unwrap_or(usize::MAX)
}
