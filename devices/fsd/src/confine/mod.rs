//! Confines this process to one directory.

mod landlock;
mod namespace;

use std::io;
use std::os::fd::OwnedFd;

use rustix::thread::{self, CapabilitySet, CapabilitySets};
use turnstile_sys::Context;

use crate::{Error, Options};

/// The capabilities needed to keep files for the guest's users. `CAP_DAC_READ_SEARCH` is not among them:
/// it opens files by handle, wherever they are.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// The capabilities that [`Options::privileged`] adds.
const KEPT_IF_PRIVILEGED: CapabilitySet = CapabilitySet::MKNOD.union(CapabilitySet::SETFCAP);

/// An ordinary user's capabilities. In a user namespace they reach only that user's own files, on
/// which the guest's root is root.
const KEPT_BY_A_USER: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER);

/// The shared directory, as a confined process reaches it. The working directory of that process
/// is `/proc/self/fd`, so the number of a descriptor is a path to its file.
pub(crate) struct Root {
    pub dir: OwnedFd,
    /// Whether the process can act for any user, and not just as the one who started it.
    pub switches_users: bool,
}

pub(crate) fn enter(options: &Options) -> Result<Root, Error> {
    let held = thread::capabilities(None).context("read its capabilities")?;
    let switches_users = held
        .effective
        .contains(CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::CHOWN);
    thread::set_no_new_privs(true).context("give up privileges")?;
    let dir = match namespace::unshare(switches_users) {
        Ok(()) => namespace::make_root(options).context("make the shared directory its root")?,
        Err(namespace) => {
            log::info!("there is no mount namespace ({namespace}), so Landlock must do");
            landlock::restrict_to(&options.dir, options.read_only).map_err(|landlock| {
                Error::Unconfined { dir: options.dir.clone(), namespace, landlock }
            })?
        }
    };
    if let Some(name) = &options.only_file
        && let Err(error) = landlock::restrict_to_file(&dir, name, options.read_only)
    {
        log::info!("the server is confined to the file's directory, and not to the file: {error}");
    }
    let kept = match (options.read_only, switches_users) {
        (true, _) => CapabilitySet::DAC_OVERRIDE,
        (false, true) if options.privileged.is_some() => KEPT | KEPT_IF_PRIVILEGED,
        (false, true) => KEPT,
        (false, false) => KEPT_BY_A_USER,
    };
    keep_only(kept).context("give up privileges")?;
    log::debug!("confined, with at most {kept:?}; acts for other users: {switches_users}");
    Ok(Root { dir, switches_users })
}

/// Confines only the calling thread, which must have a working directory of its own.
#[cfg(feature = "testing")]
pub(crate) fn enter_as_thread(options: &Options) -> io::Result<Root> {
    let dir = landlock::restrict_to(&options.dir, options.read_only)?;
    keep_only(CapabilitySet::empty()).map(|()| Root { dir, switches_users: false })
}

/// Drops all other capabilities. Since `no_new_privs` is set, not even `execve` brings them back.
fn keep_only(wanted: CapabilitySet) -> io::Result<()> {
    let kept = thread::capabilities(None)?.permitted & wanted;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
