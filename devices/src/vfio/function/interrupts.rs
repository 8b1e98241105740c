//! MSI-X, MSI and INTx (PCI Local Bus 3.0, 6.8 and 2.2.6).
//!
//! The guest programs registers that are kept here. The host's kernel programs the device's own,
//! and raises an event for each interrupt, which KVM delivers. None comes through this process.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use turnstile_sys::Event;

use super::FunctionConfig;
use super::bars::Span;
use super::view::{INTERRUPT_PIN, MSI, MSIX, View};
use crate::pci::msix::{CONTROL_ENABLE, CONTROL_MASK_ALL, ENTRY_SIZE, Msix};
use crate::vfio::device::{CONFIG, Interrupt};
use crate::vfio::{Counters, Device};

/// Each vector takes a descriptor and a route of KVM's. This is four for each vCPU.
const MAX_VECTORS: u16 = 256;

const MSIX_LAST_VECTOR: u16 = 0x7ff;
const MSI_ENABLE: u16 = 1;
const MSI_CAPABLE: u16 = 0b111 << 1;
const MSI_ALLOWED: u16 = 0b111 << 4;
const MSI_64_BIT: u16 = 1 << 7;
const MSI_MASKING: u16 = 1 << 8;

/// A capability's offset, and its vectors.
struct Messages {
    offset: usize,
    vectors: Msix,
}

pub(super) struct Interrupts {
    /// MSI-X, with the places of its table and its pending bits.
    msix: Option<(Messages, [Span; 2])>,
    /// The vectors up to the last that the guest has unmasked. The host has only some 200 a CPU.
    msix_vectors_used: usize,
    msi: Option<Messages>,
    /// The events that the device raises, and then the guest's end of interrupt.
    intx: Option<[Event; 2]>,
    /// The kind of interrupt that the device uses, and with how many vectors.
    in_use: Option<(Interrupt, usize)>,
    counters: Arc<Counters>,
}

impl Interrupts {
    /// Leaves the device as it is after a reset: on INTx, if it has that.
    pub(super) fn new(
        device: &Device,
        view: &mut View,
        config: &FunctionConfig,
    ) -> io::Result<Self> {
        let mut interrupts = Self {
            msix: match view.capability(MSIX) {
                Some(offset) => Some(keep_msix(offset, device, view, config)?),
                None => None,
            },
            msix_vectors_used: 1,
            msi: match view.capability(MSI) {
                Some(offset) => Some(keep_msi(offset, device, view, config)?),
                None => None,
            },
            intx: None,
            in_use: None,
            counters: Arc::clone(&config.counters),
        };
        if view.get(INTERRUPT_PIN) != [0]
            && let Err(error) = interrupts.start_intx(device, view, config)
        {
            if interrupts.msix.is_none() && interrupts.msi.is_none() {
                let problem = format!("its only interrupt, INTx, cannot be set up: {error}");
                return Err(io::Error::new(error.kind(), problem));
            }
            log::debug!("{}: the guest gets no INTx: {error}", config.counters.address());
            interrupts.hide_intx(device, view);
        }
        Ok(interrupts)
    }

    /// Fails where the firmware has routed no line to the device, or where a device that cannot
    /// mask its line would have to share it.
    fn start_intx(
        &mut self,
        device: &Device,
        view: &View,
        config: &FunctionConfig,
    ) -> io::Result<()> {
        let [raised, served] = [Event::new()?, Event::new()?];
        config.access.attach_level_interrupt(config.intx, &raised, &served)?;
        self.intx = Some([raised, served]);
        self.sync(view, device)
    }

    /// Shows a device without a pin, as a virtual function is, so that its driver uses messages.
    fn hide_intx(&mut self, device: &Device, view: &mut View) {
        // INTx is on if only its unmasking has failed. Otherwise the kernel refuses this.
        let _ = device.disable(Interrupt::Intx);
        self.intx = None;
        self.in_use = None;
        view.keep(INTERRUPT_PIN, &[0], &[]);
    }

    /// The parts of BARs that are kept here.
    pub(super) fn trapped(&self) -> &[Span] {
        self.msix.as_ref().map_or(&[], |(_, spans)| spans)
    }

    /// Brings the device and KVM in line with the guest's registers.
    pub(super) fn sync(&mut self, view: &View, device: &Device) -> io::Result<()> {
        let mut wanted = self.intx.as_ref().map(|_| (Interrupt::Intx, 1));
        if let Some(msi) = &mut self.msi
            && let count @ 1.. = route_msi(msi, view)?
        {
            wanted = Some((Interrupt::Msi, count));
        }
        if let Some((msix, _)) = &mut self.msix {
            let control = u16::from_le_bytes(view.get(msix.offset + 2));
            msix.vectors.set_control(control)?;
            if control & CONTROL_ENABLE != 0 {
                wanted = Some((Interrupt::Msix, self.msix_vectors_used));
            }
        }
        if wanted == self.in_use {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.in_use, wanted);
        if let (Some((Interrupt::Msix, had)), Some((Interrupt::Msix, count))) = (before, wanted) {
            return self.add_msix_vectors(had..count, device);
        }
        self.switch(before.map(|(kind, _)| kind), device)
    }

    /// Returns whether the access was to the MSI-X table or its pending bits.
    pub(super) fn read_bar(&self, bar: u8, offset: u64, data: &mut [u8]) -> bool {
        let Some((msix, [table, pending])) = &self.msix else { return false };
        if let Some(offset) = within(table, bar, offset) {
            msix.vectors.read_table(offset, data);
        } else if let Some(offset) = within(pending, bar, offset) {
            msix.vectors.read_pending(offset, data);
        } else {
            return false;
        }
        true
    }

    /// Returns whether the access was to the MSI-X table or its pending bits.
    pub(super) fn write_bar(&mut self, bar: u8, offset: u64, data: &[u8]) -> io::Result<bool> {
        let Some((msix, [table, pending])) = &mut self.msix else { return Ok(false) };
        let Some(offset) = within(table, bar, offset) else {
            return Ok(within(pending, bar, offset).is_some());
        };
        msix.vectors.write_table(offset, data)?;
        if msix.vectors.is_unmasked_at(offset) {
            let count = usize::try_from(offset / ENTRY_SIZE + 1).map_err(io::Error::other)?;
            self.msix_vectors_used = self.msix_vectors_used.max(count);
        }
        Ok(true)
    }

    /// Takes the device from the kind `before` to the kind in use.
    fn switch(&self, before: Option<Interrupt>, device: &Device) -> io::Result<()> {
        self.counters.during_switch(self.in_use.map(|(kind, _)| kind), || {
            if let Some(kind) = before {
                device.disable(kind)?;
            }
            self.in_use.map_or(Ok(()), |(kind, count)| self.enable(kind, 0..count, device))
        })
    }

    fn add_msix_vectors(&self, added: Range<usize>, device: &Device) -> io::Result<()> {
        if self.enable(Interrupt::Msix, added.clone(), device).is_ok() {
            return Ok(());
        }
        // Before Linux 6.5 the number is fixed while MSI-X is on. An interrupt may be lost while it
        // is off, and one too many does no harm.
        self.switch(Some(Interrupt::Msix), device)?;
        let events = self.msix.iter().flat_map(|(msix, _)| msix.vectors.events());
        for event in events.take(added.start) {
            event.raise();
        }
        Ok(())
    }

    fn enable(&self, kind: Interrupt, vectors: Range<usize>, device: &Device) -> io::Result<()> {
        let messages = match (kind, &self.intx) {
            (Interrupt::Intx, Some([raised, served])) => {
                device.enable(kind, 0, [raised].into_iter())?;
                return device.unmask_intx_by(served);
            }
            (Interrupt::Msi, _) => self.msi.as_ref(),
            _ => self.msix.as_ref().map(|(msix, _)| msix),
        };
        let events = messages.map(|messages| messages.vectors.events()).unwrap_or_default();
        let events = events.iter().take(vectors.end).skip(vectors.start);
        device.enable(kind, vectors.start, events.map(|event| &**event))
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        // The device is still open, so the host still has its counts.
        self.counters.switch_to(None);
    }
}

fn within(span: &Span, bar: u8, offset: u64) -> Option<u64> {
    if span.bar == bar && span.offsets.contains(&offset) {
        Some(offset - span.offsets.start)
    } else {
        None
    }
}

fn register<const N: usize>(device: &Device, offset: usize) -> [u8; N] {
    let mut value = [0; N];
    device.read(CONFIG, offset as u64, &mut value);
    value
}

fn keep_msix(
    offset: usize,
    device: &Device,
    view: &mut View,
    config: &FunctionConfig,
) -> io::Result<(Messages, [Span; 2])> {
    let count = (u16::from_le_bytes(register(device, offset + 2)) & MSIX_LAST_VECTOR) + 1;
    let shown = count.min(MAX_VECTORS);
    view.keep(
        offset + 2,
        &(shown - 1).to_le_bytes(),
        &(CONTROL_ENABLE | CONTROL_MASK_ALL).to_le_bytes(),
    );
    let lens = [(4, ENTRY_SIZE * u64::from(count)), (8, 8 * u64::from(count).div_ceil(64))];
    let spans = lens.map(|(field, len)| {
        let place: [u8; 4] = register(device, offset + field);
        view.keep(offset + field, &place, &[]);
        let start = u64::from(u32::from_le_bytes(place) & !7);
        Span { bar: place[0] & 7, offsets: start..start + len }
    });
    Ok((Messages { offset, vectors: Msix::bare(Arc::clone(&config.hypervisor), shown)? }, spans))
}

/// The guest is not offered masking, which is optional.
fn keep_msi(
    offset: usize,
    device: &Device,
    view: &mut View,
    config: &FunctionConfig,
) -> io::Result<Messages> {
    let control = u16::from_le_bytes(register(device, offset + 2));
    let shown = control & (MSI_CAPABLE | MSI_64_BIT);
    view.keep(offset + 2, &shown.to_le_bytes(), &(MSI_ENABLE | MSI_ALLOWED).to_le_bytes());
    let message_len = if control & MSI_64_BIT == 0 { 6 } else { 10 };
    let len = message_len + if control & MSI_MASKING == 0 { 0 } else { 10 };
    view.keep(offset + 4, &[0; 20][..len], &[0xff; 10][..message_len]);
    let count = 1 << ((control & MSI_CAPABLE) >> 1).min(5);
    Ok(Messages { offset, vectors: Msix::bare(Arc::clone(&config.hypervisor), count)? })
}

/// Treats the vectors as a table whose entries count up, and returns how many are enabled.
fn route_msi(Messages { offset, vectors }: &mut Messages, view: &View) -> io::Result<usize> {
    let control = u16::from_le_bytes(view.get(*offset + 2));
    if control & MSI_ENABLE == 0 {
        return vectors.set_control(0).map(|()| 0);
    }
    let order = ((control & MSI_ALLOWED) >> 4).min((control & MSI_CAPABLE) >> 1).min(5);
    let [low, next, last] = [4, 8, 12].map(|field| u32::from_le_bytes(view.get(*offset + field)));
    let (high, data) = if control & MSI_64_BIT == 0 { (0, next) } else { (next, last) };
    for number in 0..1_u32 << order {
        let entry =
            [low, high, data & 0xffff & u32::MAX << order | number, 0].map(u32::to_le_bytes);
        vectors.write_table(ENTRY_SIZE * u64::from(number), entry.as_flattened())?;
    }
    vectors.set_control(CONTROL_ENABLE).map(|()| 1 << order)
}
