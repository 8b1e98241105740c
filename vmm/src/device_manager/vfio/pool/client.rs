//! A VM's side of the pool.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use turnstile_devices::vfio::{Address, Device, Group};
use turnstile_sys::socket::connect_now;
use turnstile_sys::{descriptors, frame};

use super::wire::{MAX_MESSAGE_BYTES, Reply, Request, VERSION};

/// The pool first finishes preparing the device, if it has begun.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// A device that the pool has opened and reset.
pub(crate) struct LentDevice {
    pub(crate) address: Address,
    pub(crate) device: Device,
    /// Whether the pool had done that before the VM asked.
    pub(crate) was_ready: bool,
}

pub(crate) enum PoolAnswer {
    Lent {
        lease: UnixStream,
        group: Group,
        devices: Vec<LentDevice>,
        /// The files of the RAM, which is zeroed and mapped in the group's container.
        ram: Vec<File>,
        /// The size of the memory that the pool had, if it has kept that back.
        unused_ram_bytes: Option<u64>,
    },
    Taken,
    /// The VM must open the group itself.
    Unready {
        lease: Option<UnixStream>,
        why: String,
    },
}

pub(crate) fn borrow(pool: &Path, address: Address, ram_bytes: Option<u64>) -> PoolAnswer {
    ask(pool, &Request { address: address.to_string(), ram_bytes }).unwrap_or_else(|error| {
        PoolAnswer::Unready {
            lease: None,
            why: format!("the pool at {} is of no use ({error})", pool.display()),
        }
    })
}

fn ask(pool: &Path, request: &Request) -> io::Result<PoolAnswer> {
    let lease = connect_now(pool)?;
    // Another user's pool could keep a mapping of the guest's memory.
    let owner = socket_peercred(&lease)?.uid;
    if !owner.is_root() && owner != geteuid() {
        return Err(io::Error::other("it is neither root's nor this user's"));
    }
    lease.set_nonblocking(false)?;
    lease.set_read_timeout(Some(REPLY_TIMEOUT))?;
    // If the pool has hung up, its reply says why.
    let _ = frame::send(&lease, &VERSION).and_then(|()| frame::send(&lease, request));

    let (reply, fds) = descriptors::receive_message(&lease, MAX_MESSAGE_BYTES)?;
    let unready = |lease, why: &str| Ok(PoolAnswer::Unready { lease, why: why.into() });
    let loan = match reply {
        Reply::Refused(reason) => return unready(None, &format!("the pool refused: {reason}")),
        Reply::Unknown => return unready(None, "it is not in the pool"),
        Reply::Unready => return unready(Some(lease), "the pool does not have it ready"),
        Reply::Taken => return Ok(PoolAnswer::Taken),
        Reply::Lent(loan) => loan,
    };
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or(io::ErrorKind::InvalidData);
    let container = next()?;
    let group = match loan.ioas_id {
        Some(id) => Group::adopt_iommufd(container, id),
        None => Group::adopt_type1(next()?, container),
    };
    let mut devices = Vec::new();
    for address in &loan.devices {
        devices.push(LentDevice {
            address: address.parse().map_err(io::Error::other)?,
            device: Device::adopt(next()?)?,
            was_ready: loan.was_ready,
        });
    }
    let ram = fds.map(File::from).collect();
    Ok(PoolAnswer::Lent { lease, group, devices, ram, unused_ram_bytes: loan.unused_ram_bytes })
}
