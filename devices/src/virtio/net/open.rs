//! Finds or makes an interface, opens its queues, and says how to fix what is wrong.

use std::io;
use std::os::fd::OwnedFd;

use libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_VNET_HDR, IFNAMSIZ};

use super::DEFAULT_MTU;
use super::link::{Kind, LinkInfo};
use super::tap::{Tap, TapQueue, mtu_of};

const CLONE_DEVICE: &str = "/dev/net/tun";

/// The major and minor number of [`CLONE_DEVICE`]. A macvtap's file has others.
const CLONE_DEVICE_NUMBER: (u32, u32) = (10, 200);

const TAP_FLAGS: libc::c_int = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;

/// How many pairs of queues to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// This many pairs, or an error.
    Exactly(u16),
    /// This many pairs if the interface can have several, and otherwise one.
    UpTo(u16),
}

/// Why a tap cannot be used. A `String` is its name, unless it says otherwise.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TapError {
    /// No interface can have the name.
    #[error(
        "an interface's name has 1 to 15 bytes; make a tap with \
         `sudo ip tuntap add tap0 mode tap user $USER`"
    )]
    BadName,
    /// The number of pairs is out of range.
    #[error("the number of queues must be from 1 to {}", Tap::MAX_PAIRS)]
    BadPairs,
    /// There is no such interface.
    #[error(
        "there is no such interface; make it with `sudo ip tuntap add {0} mode tap user $USER`"
    )]
    NotFound(String),
    /// There is no such interface, and the caller may not make one.
    #[error(
        "there is no such interface, and making one takes CAP_NET_ADMIN; make it with \
         `sudo ip tuntap add {0} mode tap user $USER`"
    )]
    CannotCreate(String),
    /// The interface is of another kind.
    #[error(
        "the interface is not a tap; make one with `sudo ip tuntap add NAME mode tap user $USER`"
    )]
    NotATap,
    /// The tap is open already.
    #[error("the tap is in use; `sudo ip -details tuntap` shows by which process")]
    Busy,
    /// The tap belongs to another user or group.
    #[error(
        "the tap belongs to someone else; make it yours with \
         `sudo ip link delete {0} && sudo ip tuntap add {0} mode tap user $USER`"
    )]
    NotOwner(String),
    /// The tap was made without `multi_queue`.
    #[error(
        "the tap has only one queue; make it anew with \
         `sudo ip link delete {0} && sudo ip tuntap add {0} mode tap multi_queue user $USER`"
    )]
    SingleQueue(String),
    /// The host has no tap driver.
    #[error("the host has no {CLONE_DEVICE}; load its driver with `sudo modprobe tun`")]
    NoDriver,
    /// The device file at this path may not be opened.
    #[error("no permission to open {0}; get it with `sudo setfacl -m u:$USER:rw {0}`")]
    DeviceDenied(String),
    /// The device file at this path is missing, or is that of another network namespace.
    #[error("{0} is not this macvtap; make it anew with an unused index, by `ip link add index N`")]
    WrongDevice(String),
    /// Anything else.
    #[error("cannot open the tap: {0}")]
    Io(#[from] io::Error),
}

impl Tap {
    /// The most pairs of queues.
    pub const MAX_PAIRS: u16 = 64;

    /// Opens the tap or macvtap `name` in the calling thread's network namespace.
    pub fn open(name: &str, pairs: Pairs) -> Result<Self, TapError> {
        let interface = Interface::find(name)?;
        let count = match (pairs, interface.link.kind) {
            (_, Kind::Other) => return Err(TapError::NotATap),
            // The kernel would let us in, and deal the frames out among all its users.
            (_, Kind::MultiQueueTap { open_queues: 1.. }) => return Err(TapError::Busy),
            (Pairs::Exactly(2..), Kind::SingleQueueTap) => {
                return Err(TapError::SingleQueue(name.into()));
            }
            (Pairs::UpTo(_), Kind::SingleQueueTap) => 1,
            (Pairs::UpTo(most), _) => most.clamp(1, Self::MAX_PAIRS),
            (Pairs::Exactly(count @ 1..=Self::MAX_PAIRS), _) => count,
            (Pairs::Exactly(_), _) => return Err(TapError::BadPairs),
        };
        let queues = (0..count).map(|_| interface.open_queue()).collect::<Result<_, _>>()?;

        // Look again, for races. Had the tap just been deleted, opening it made another, which
        // goes when it is closed.
        let link = Interface::find(name)?.link;
        match link.kind {
            _ if link.index != interface.link.index => Err(TapError::NotFound(name.into())),
            Kind::MultiQueueTap { open_queues } if open_queues > count.into() => {
                Err(TapError::Busy)
            }
            Kind::Macvtap { mac } => Ok(Self::new(queues, link.mtu, Some(mac))?),
            _ => Ok(Self::new(queues, link.mtu, None)?),
        }
    }

    /// Opens one queue of `name`, for [`Self::adopt`]. With `create`, a missing tap is made, and
    /// lasts until the queue is closed. The kernel puts a free number in place of a `%d`.
    pub fn open_queue(name: &str, create: bool) -> Result<OwnedFd, TapError> {
        match Self::open(name, Pairs::Exactly(1)) {
            Ok(tap) => Ok(tap.first_queue().try_clone_to_owned()?),
            Err(TapError::NotFound(_)) if create => create_tap(name),
            Err(error) => Err(error),
        }
    }

    /// Makes a tap with one pair of queues of what [`Self::open_queue`] has returned, perhaps in
    /// another process. It opens no file, and so works in a sandbox.
    pub fn adopt(queue: OwnedFd) -> Result<Self, TapError> {
        let queue = TapQueue(queue);
        let (name, flags) = queue.interface().map_err(|_| TapError::NotATap)?;
        if flags & TAP_FLAGS != TAP_FLAGS {
            return Err(TapError::NotATap);
        }
        rustix::io::ioctl_fionbio(&queue, true).map_err(io::Error::from)?;
        let device = rustix::fs::fstat(&queue).map_err(io::Error::from)?.st_rdev;
        let is_macvtap =
            (rustix::fs::major(device), rustix::fs::minor(device)) != CLONE_DEVICE_NUMBER;
        let required_mac = if is_macvtap { Some(queue.mac()?) } else { None };
        let mtu = match mtu_of(name) {
            // The tap is in another network namespace.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => DEFAULT_MTU.into(),
            outcome => outcome?,
        };
        Ok(Self::new(vec![queue], mtu, required_mac)?)
    }
}

fn create_tap(name: &str) -> Result<OwnedFd, TapError> {
    let queue = open_device(CLONE_DEVICE)?.ok_or(TapError::NoDriver)?;
    queue.join(pad_name(name)?, TAP_FLAGS).map_err(|error| match error.raw_os_error() {
        // Someone else has just made it.
        Some(libc::EBUSY) => TapError::Busy,
        Some(libc::EPERM) => TapError::CannotCreate(name.into()),
        _ => error.into(),
    })?;
    Ok(queue.0)
}

fn pad_name(name: &str) -> Result<[u8; IFNAMSIZ], TapError> {
    if !(1..IFNAMSIZ).contains(&name.len()) || name.contains('\0') {
        return Err(TapError::BadName);
    }
    let mut padded = [0; IFNAMSIZ];
    padded[..name.len()].copy_from_slice(name.as_bytes());
    Ok(padded)
}

struct Interface<'a> {
    name: &'a str,
    padded_name: [u8; IFNAMSIZ],
    link: LinkInfo,
}

impl<'a> Interface<'a> {
    fn find(name: &'a str) -> Result<Self, TapError> {
        let padded_name = pad_name(name)?;
        let link = LinkInfo::named(&padded_name).map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV) => TapError::NotFound(name.into()),
            _ => error.into(),
        })?;
        Ok(Self { name, padded_name, link })
    }

    fn open_queue(&self) -> Result<TapQueue, TapError> {
        let queue = match self.link.kind {
            Kind::Macvtap { mac } => self.open_macvtap(mac)?,
            _ => open_device(CLONE_DEVICE)?.ok_or(TapError::NoDriver)?,
        };
        let several =
            if matches!(self.link.kind, Kind::SingleQueueTap) { 0 } else { IFF_MULTI_QUEUE };
        let joined = queue.join(self.padded_name, TAP_FLAGS | several);
        joined.map(|()| queue).map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => TapError::Busy,
            Some(libc::EPERM) => TapError::NotOwner(self.name.into()),
            _ => error.into(),
        })
    }

    /// A macvtap's file is named by its index, which an interface in another namespace may have too.
    fn open_macvtap(&self, mac: [u8; 6]) -> Result<TapQueue, TapError> {
        let path = format!("/dev/tap{}", self.link.index);
        match open_device(&path)? {
            Some(queue) if queue.mac()? == mac => Ok(queue),
            _ => Err(TapError::WrongDevice(path)),
        }
    }
}

/// Returns `None` if there is no such device.
fn open_device(path: &str) -> Result<Option<TapQueue>, TapError> {
    TapQueue::open(path).map(Some).or_else(|error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV) => Ok(None),
        Some(libc::EACCES) => Err(TapError::DeviceDenied(path.into())),
        _ => Err(error.into()),
    })
}
