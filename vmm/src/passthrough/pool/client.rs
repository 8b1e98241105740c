//! A VM's side of the pool.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use turnstile_devices::vfio::{Address, Device, Group};
use turnstile_init::protocol;
use turnstile_sys::socket::connect_now;

use super::wire::{self, Reply, Request, VERSION};

/// The pool first finishes preparing the device, if it has begun.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) enum Loan {
    Ready {
        lease: UnixStream,
        group: Group,
        devices: Vec<(Address, Device)>,
        /// Zeroed, and mapped in the group's container.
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

pub(crate) fn borrow(pool: &Path, address: Address, ram_bytes: Option<u64>) -> Loan {
    ask(pool, &Request { address: address.to_string(), ram_bytes }).unwrap_or_else(|error| {
        Loan::Unready {
            lease: None,
            why: format!("the pool at {} is of no use ({error})", pool.display()),
        }
    })
}

fn ask(pool: &Path, request: &Request) -> io::Result<Loan> {
    let lease = connect_now(pool)?;
    // It could keep a mapping of the guest's memory.
    let owner = socket_peercred(&lease)?.uid;
    if !owner.is_root() && owner != geteuid() {
        return Err(io::Error::other("it is neither root's nor this user's"));
    }
    lease.set_nonblocking(false)?;
    lease.set_read_timeout(Some(PATIENCE))?;
    // If the pool has hung up, its reply says why.
    let _ = protocol::send(&lease, &VERSION).and_then(|()| protocol::send(&lease, request));

    let (reply, fds) = wire::receive_reply(&lease)?;
    let unready = |lease, why: &str| Ok(Loan::Unready { lease, why: why.into() });
    let (addresses, unused_ram_bytes) = match reply {
        Reply::Refused(reason) => return unready(None, &format!("the pool refused: {reason}")),
        Reply::Unknown => return unready(None, "it is not in the pool"),
        Reply::Unready => return unready(Some(lease), "the pool does not have it ready"),
        Reply::Taken => return Ok(Loan::Taken),
        Reply::Lent { devices, unused_ram_bytes } => (devices, unused_ram_bytes),
    };
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or(io::ErrorKind::InvalidData);
    let (container, group) = (next()?, next()?);
    let adopt = |address: &String| {
        Ok((address.parse().map_err(io::Error::other)?, Device::adopt(next()?)?))
    };
    let devices = addresses.iter().map(adopt).collect::<io::Result<_>>()?;
    let (group, ram) = (Group::adopt(group, container), fds.map(File::from).collect());
    Ok(Loan::Ready { lease, group, devices, ram, unused_ram_bytes })
}
