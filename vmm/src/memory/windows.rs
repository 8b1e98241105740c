//! Places the windows of pmem and DAX, and large BARs, above the guest's RAM.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use turnstile_devices::vfio::Bar;
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::window::Window;

use crate::arch::layout;
use crate::prepare::Devices;

/// Enough for any section of memory that a guest's kernel manages as one.
const ALIGNMENT: u64 = 1 << 30;

pub(crate) struct Windows {
    /// One for each pmem device, and whether it is read-only.
    pub(crate) pmem: Vec<(Arc<Window>, bool)>,
    /// One for each share that has DAX.
    pub(crate) dax: Vec<Option<Arc<Window>>>,
    /// The address of each BAR of a passed-through device that lies here.
    pub(crate) device_bars: Vec<u64>,
    /// What those and the BARs of the DAX windows span.
    pub(crate) bars: Range<u64>,
}

impl Windows {
    pub(crate) fn place(ram_bytes: u64, devices: &Devices) -> io::Result<Self> {
        let start = layout::above_ram(ram_bytes).next_multiple_of(ALIGNMENT);
        let windows = Self::place_from(start, devices)?;
        // They move together, since the PCI bus has one range for all large BARs.
        match layout::past_reserved(&(start..windows.bars.end)) {
            Some(start) => Self::place_from(start, devices),
            None => Ok(windows),
        }
    }

    fn place_from(mut free: u64, devices: &Devices) -> io::Result<Self> {
        let Devices { pmem, shares, passthrough, .. } = devices;
        let mut take = |len: u64, span: u64| {
            let start = free.next_multiple_of(span);
            free = (start + len).next_multiple_of(span);
            check_room(free)?;
            Window::new(start..start + len).map(Arc::new)
        };
        let pmem = pmem.iter().map(|image| {
            Ok((
                take(image.size().next_multiple_of(Pmem::ALIGNMENT), ALIGNMENT)?,
                image.is_read_only(),
            ))
        });
        let pmem = pmem.collect::<io::Result<_>>()?;
        let lens = shares.iter().map(|share| share.connection.window_len());
        let dax = lens.map(|len| {
            len.map(|len| take(len, len.next_power_of_two().max(ALIGNMENT))).transpose()
        });
        let dax = dax.collect::<io::Result<Vec<_>>>()?;
        let start = dax.iter().flatten().next().map_or(free, |first| first.guest_range().start);
        let mut device_bars = Vec::new();
        for size in passthrough.bars().filter(|bar| Self::holds(bar)).map(|bar| bar.size) {
            let address = free.next_multiple_of(size);
            device_bars.push(address);
            // Twice over, since a guest that places them anew may choose a worse order.
            free = (address + 2 * size).next_multiple_of(ALIGNMENT);
            check_room(free)?;
        }
        Ok(Self { pmem, dax, device_bars, bars: start..free })
    }

    /// Whether such a BAR lies here, and not below 4 GiB.
    pub(crate) fn holds(bar: &Bar) -> bool {
        bar.is_64_bit && bar.is_prefetchable
    }

    /// Each window, the name of its kind, and whether it is read-only.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&Arc<Window>, &'static str, bool)> {
        let pmem = self.pmem.iter().map(|(window, read_only)| (window, "pmem", *read_only));
        pmem.chain(self.dax.iter().flatten().map(|window| (window, "dax", false)))
    }
}

fn check_room(end: u64) -> io::Result<()> {
    if end > layout::address_limit() {
        return Err(io::Error::other("this processor has too few address bits for them"));
    }
    Ok(())
}
