//! Leaves the helper nothing but its descriptors, and new IP sockets.

use std::io;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetError, Scope};
use turnstile_sys::Context;
use turnstile_sys::sandbox::rules::WAIT_FOR_EVENTS;
use turnstile_sys::sandbox::{DevicePolicy, Policy, Role, Rule, Sysno, filter_calls};

/// An older kernel enforces as much of this version as it knows.
const LANDLOCK_ABI: ABI = ABI::V6;

/// There is no `bind` and no `listen`: the parent has bound the published ports.
const HELPER: DevicePolicy = DevicePolicy {
    worker: &[
        WAIT_FOR_EVENTS,
        Rule::ArgumentIn(Sysno::socket, 0, &[libc::AF_INET, libc::AF_INET6]),
        Rule::Calls(&[Sysno::connect, Sysno::accept4, Sysno::shutdown]),
        Rule::Calls(&[Sysno::sendto, Sysno::recvfrom]),
        Rule::Calls(&[
            Sysno::setsockopt,
            Sysno::getsockopt,
            Sysno::getsockname,
            Sysno::getpeername,
        ]),
        Rule::Ioctls(&[libc::TIOCOUTQ]),
    ],
    ..DevicePolicy::NONE
};

/// Confines a process that has one thread, and has dropped its privileges.
pub(crate) fn enter() -> io::Result<()> {
    deny_files().map_err(io::Error::other).context("give up its access to files")?;
    Ok(filter_calls(Role::Device(&HELPER), &Policy::default()).context("filter its calls")?)
}

/// Without Landlock, the filter alone keeps the helper from opening files.
fn deny_files() -> Result<(), RulesetError> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(LANDLOCK_ABI))?;
    log::debug!("Landlock: {:?}", ruleset.create()?.restrict_self()?.ruleset);
    Ok(())
}
