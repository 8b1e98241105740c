//! An open tap, and the system calls on its queues.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use libc::{IFNAMSIZ, Ioctl, c_int, c_ulong, ifreq, iovec};
use rustix::fs::{Mode, OFlags};
use turnstile_sys as sys;

use super::HEADER_LEN;
use super::offload::Offloads;

/// Far more frames than a tap's queue holds, so that only a flood reaches it.
const MAX_DISCARDED_FRAMES: usize = 1 << 14;

/// A tap interface of the host's with all its queues, or a socket that acts as one.
#[derive(Debug)]
pub struct Tap {
    queues: Vec<Arc<TapQueue>>,
    /// The host deals its frames out among the first so many queues.
    attached: Mutex<usize>,
    offloads: Offloads,
    mtu: u16,
    required_mac: Option<[u8; 6]>,
    is_socket: bool,
}

impl Tap {
    /// A datagram socket that does not block, on which each message is a frame with its header. The
    /// other end must take frames without checksums, and send only complete ones.
    pub fn socket(socket: OwnedFd, mtu: u16) -> Self {
        Self {
            queues: vec![Arc::new(TapQueue(socket))],
            attached: Mutex::new(1),
            offloads: Offloads(libc::TUN_F_CSUM),
            mtu,
            required_mac: None,
            is_socket: true,
        }
    }

    pub(super) fn new(
        queues: Vec<TapQueue>,
        mtu: u32,
        required_mac: Option<[u8; 6]>,
    ) -> io::Result<Self> {
        queues.iter().try_for_each(TapQueue::set_header_len)?;
        let taken = |offloads: &Offloads| queues[0].set_offloads(*offloads).is_ok();
        let tap = Self {
            offloads: Offloads::GENERATIONS.into_iter().find(taken).unwrap_or(Offloads::NONE),
            attached: Mutex::new(queues.len()),
            queues: queues.into_iter().map(Arc::new).collect(),
            mtu: mtu.try_into().unwrap_or(u16::MAX),
            required_mac,
            is_socket: false,
        };
        tap.reset()?;
        Ok(tap)
    }

    /// How many pairs of queues the tap serves.
    pub fn pairs(&self) -> u16 {
        self.queues.len().try_into().unwrap_or(Self::MAX_PAIRS)
    }

    /// The address that the guest must have: a macvtap passes on only the frames for its own.
    pub fn required_mac(&self) -> Option<[u8; 6]> {
        self.required_mac
    }

    /// The interface's MTU when it was opened.
    pub fn mtu(&self) -> u16 {
        self.mtu
    }

    /// Has the guest told this MTU, in place of the tap's own.
    pub fn announce_mtu(&mut self, mtu: u16) {
        self.mtu = mtu;
    }

    /// The queue that gets all frames until a driver asks for more, for another monitor to use.
    pub fn first_queue(&self) -> BorrowedFd<'_> {
        self.queues[0].as_fd()
    }

    /// The offloads that the guest is offered, which at first are all that the host supports.
    pub fn offloads(&self) -> Offloads {
        self.offloads
    }

    /// Has the guest offered exactly `offloads`, as it was before a snapshot. Returns whether the
    /// host has them all.
    #[must_use]
    pub fn offer(&mut self, offloads: Offloads) -> bool {
        let has_all = offloads.0 & !self.offloads.0 == 0;
        if has_all {
            self.offloads = offloads;
        }
        has_all
    }

    pub(super) fn pairs_in_use(&self) -> u16 {
        (*sys::lock(&self.attached)).try_into().unwrap_or(Self::MAX_PAIRS)
    }

    pub(super) fn queue(&self, pair: u16) -> Arc<TapQueue> {
        Arc::clone(&self.queues[usize::from(pair)])
    }

    pub(super) fn set_offloads(&self, offloads: Offloads) -> io::Result<()> {
        if self.is_socket { Ok(()) } else { self.queues[0].set_offloads(offloads) }
    }

    /// Has the host send to the first `pairs` queues alone.
    pub(super) fn steer_to(&self, pairs: u16) -> io::Result<()> {
        let mut attached = sys::lock(&self.attached);
        while *attached < pairs.into() {
            self.queues[*attached].set_attached(true)?;
            *attached += 1;
        }
        // From the end, or the kernel would renumber those that stay.
        while *attached > pairs.into() {
            self.queues[*attached - 1].set_attached(false)?;
            *attached -= 1;
        }
        Ok(())
    }

    /// Readies the tap for any driver: one queue (5.1.6.5.6), and no frame that relies on an offload.
    pub(super) fn reset(&self) -> io::Result<()> {
        self.steer_to(1)?;
        self.set_offloads(Offloads::NONE)?;
        for _ in 0..MAX_DISCARDED_FRAMES {
            if rustix::io::read(&*self.queues[0], &mut [0; HEADER_LEN]).is_err() {
                break;
            }
        }
        Ok(())
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // The interface keeps its offloads, and its next user may not know of them. This fails
        // only if the interface has been deleted.
        let _ = self.set_offloads(Offloads::NONE);
    }
}

/// One queue of a tap. No call on it blocks, and each read or write is one frame with its header.
#[derive(Debug)]
pub(super) struct TapQueue(pub(super) OwnedFd);

impl TapQueue {
    pub(super) fn open(device: &str) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::open(device, flags, Mode::empty())?))
    }

    /// Makes this a queue of the interface `name`.
    pub(super) fn join(&self, name: [u8; IFNAMSIZ], flags: c_int) -> io::Result<()> {
        self.request(libc::TUNSETIFF, name, flags).map(drop)
    }

    /// The name and the flags of the interface that this is a queue of.
    pub(super) fn interface(&self) -> io::Result<([u8; IFNAMSIZ], c_int)> {
        let answer = self.request(libc::TUNGETIFF, [0; IFNAMSIZ], 0)?;
        // SAFETY: all of the union is initialised, and any bytes are a number.
        let flags = unsafe { answer.ifr_ifru.ifru_flags };
        Ok((answer.ifr_name.map(|byte| byte.to_ne_bytes()[0]), flags.into()))
    }

    /// The interface's own address.
    pub(super) fn mac(&self) -> io::Result<[u8; 6]> {
        let answer = self.request(libc::SIOCGIFHWADDR as Ioctl, [0; IFNAMSIZ], 0)?;
        // SAFETY: all of the union is initialised, and any bytes are a `sockaddr`.
        let address = unsafe { answer.ifr_ifru.ifru_hwaddr };
        Ok(std::array::from_fn(|index| address.sa_data[index].to_ne_bytes()[0]))
    }

    /// Reads a frame, cut short if it does not fit, and returns its length.
    ///
    /// # Safety
    ///
    /// `parts` must be memory that the kernel may write.
    pub(super) unsafe fn read(&self, parts: &[iovec]) -> io::Result<usize> {
        let count = parts.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the caller vouches for the parts.
        checked(unsafe { libc::readv(self.0.as_raw_fd(), parts.as_ptr(), count) })
    }

    pub(super) fn write(&self, parts: &[iovec]) -> io::Result<usize> {
        let count = parts.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the kernel only reads the parts, and fails where it cannot.
        checked(unsafe { libc::writev(self.0.as_raw_fd(), parts.as_ptr(), count) })
    }

    fn set_attached(&self, attached: bool) -> io::Result<()> {
        let flags = if attached { libc::IFF_ATTACH_QUEUE } else { libc::IFF_DETACH_QUEUE };
        self.request(libc::TUNSETQUEUE, [0; IFNAMSIZ], flags).map(drop)
    }

    fn set_header_len(&self) -> io::Result<()> {
        let len = c_int::try_from(HEADER_LEN).map_err(io::Error::other)?;
        // SAFETY: the call reads one `int`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const len) })
            .map(drop)
    }

    fn set_offloads(&self, Offloads(flags): Offloads) -> io::Result<()> {
        let flags = c_ulong::from(flags);
        // SAFETY: the argument is a plain number.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETOFFLOAD, flags) }).map(drop)
    }

    fn request(&self, call: Ioctl, name: [u8; IFNAMSIZ], flags: c_int) -> io::Result<ifreq> {
        request(self.as_fd(), call, name, flags)
    }
}

/// The MTU of the interface `name`. Any socket can be asked, and one of a pair leads nowhere, so a
/// sandbox can allow this where it would not allow netlink.
pub(super) fn mtu_of(name: [u8; IFNAMSIZ]) -> io::Result<u32> {
    let (socket, _) = UnixStream::pair()?;
    let answer = request(socket.as_fd(), libc::SIOCGIFMTU as Ioctl, name, 0)?;
    // SAFETY: all of the union is initialised, and any bytes are a number.
    Ok(unsafe { answer.ifr_ifru.ifru_mtu }.cast_unsigned())
}

/// Makes one of the calls that take an `ifreq`.
fn request(
    fd: BorrowedFd<'_>,
    call: Ioctl,
    name: [u8; IFNAMSIZ],
    flags: c_int,
) -> io::Result<ifreq> {
    // SAFETY: an `ifreq` is plain data, for which zeroes are valid.
    let mut request: ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name = name.map(|byte| libc::c_char::from_ne_bytes([byte]));
    request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
    // SAFETY: such a call reads and writes one `ifreq`.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), call, &raw mut request) })?;
    Ok(request)
}

impl AsFd for TapQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn checked(result: impl TryInto<usize>) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}
