//! Answers VFIO's requests in place of the kernel. The numbers and layouts are written out from
//! linux/vfio.h, and not shared with the code under test.

use std::cell::RefCell;
use std::ops::Range;

use libc::{c_int, c_ulong};

const DEVICE_GET_REGION_INFO: c_ulong = 0x3b6c;
const DEVICE_SET_IRQS: c_ulong = 0x3b6e;
const IOMMU_GET_INFO: c_ulong = 0x3b70;
const IOMMU_MAP_DMA: c_ulong = 0x3b71;

const CONFIG_REGION: u32 = 7;
pub const INTX: u32 = 0;
pub const MSIX: u32 = 2;
pub const ACTION_UNMASK: u32 = 1 << 4;
pub const ACTION_TRIGGER: u32 = 1 << 5;

/// What the host of one test is like, and what it has been asked for.
#[derive(Default)]
pub struct Host {
    /// The action on INTx that fails.
    pub failing_intx_action: u32,
    /// The kind of interrupt that is on.
    pub interrupt: Option<u32>,
    /// The first and the last address of each. Linux before 5.4 has none.
    pub iova_ranges: Vec<[u64; 2]>,
    pub mapped: Vec<Range<u64>>,
}

thread_local! {
    pub static HOST: RefCell<Host> = RefCell::default();
}

/// Takes the place of the C library's function in this test program.
///
/// # Safety
///
/// `argument` must be what `request` takes.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    let answer = match request {
        DEVICE_GET_REGION_INFO => Host::describe_region,
        DEVICE_SET_IRQS => Host::set_irqs,
        IOMMU_GET_INFO => Host::describe_iommu,
        IOMMU_MAP_DMA => Host::map,
        _ => {
            // SAFETY: the caller vouches for the argument.
            let result = unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) };
            return result.try_into().unwrap();
        }
    };
    // SAFETY: each of VFIO's arguments starts with its own size.
    let argument = unsafe {
        std::slice::from_raw_parts_mut(argument, argument.cast::<u32>().read_unaligned() as usize)
    };
    let Err(errno) = HOST.with_borrow_mut(|host| answer(host, argument)) else { return 0 };
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    -1
}

impl Host {
    /// The device's file holds its configuration space, and it has no other region.
    fn describe_region(&mut self, info: &mut [u8]) -> Result<(), c_int> {
        if word(info, 8) == CONFIG_REGION {
            set(info, 16, &256_u64.to_ne_bytes());
        }
        Ok(())
    }

    fn set_irqs(&mut self, request: &mut [u8]) -> Result<(), c_int> {
        let [flags, index, count] = [4, 8, 16].map(|offset| word(request, offset));
        if count == 0 {
            return self.interrupt.take_if(|on| *on == index).map(drop).ok_or(libc::EINVAL);
        }
        if index == INTX && flags & self.failing_intx_action != 0 {
            return Err(libc::EBUSY);
        }
        if *self.interrupt.get_or_insert(index) != index {
            return Err(libc::EINVAL);
        }
        Ok(())
    }

    /// Another capability comes before that of the ranges, as it does from Linux.
    fn describe_iommu(&mut self, info: &mut [u8]) -> Result<(), c_int> {
        const HAS_CAPABILITIES: u32 = 2;
        if self.iova_ranges.is_empty() {
            return Ok(());
        }
        set(info, 4, &HAS_CAPABILITIES.to_ne_bytes());
        let count = u32::try_from(self.iova_ranges.len()).unwrap();
        let needed = 56 + 16 * count;
        if word(info, 0) < needed {
            set(info, 0, &needed.to_ne_bytes());
            return Ok(());
        }
        set(info, 16, &24_u32.to_ne_bytes());
        let capabilities = [0x1_0003, 40, 65535, 0, 0x1_0001, 0, count, 0].map(u32::to_ne_bytes);
        set(info, 24, capabilities.as_flattened());
        for (index, address) in self.iova_ranges.as_flattened().iter().enumerate() {
            set(info, 56 + 8 * index, &address.to_ne_bytes());
        }
        Ok(())
    }

    fn map(&mut self, request: &mut [u8]) -> Result<(), c_int> {
        let [start, len] =
            [16, 24].map(|offset| u64::from_ne_bytes(*request[offset..].first_chunk().unwrap()));
        let fits = |[first, last]: &[u64; 2]| *first <= start && start + len - 1 <= *last;
        if !self.iova_ranges.is_empty() && !self.iova_ranges.iter().any(fits) {
            return Err(libc::EINVAL);
        }
        self.mapped.push(start..start + len);
        Ok(())
    }
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(*bytes[offset..].first_chunk().unwrap())
}

fn set(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}
