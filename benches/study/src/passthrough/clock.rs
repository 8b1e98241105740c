//! The clock that the starts are timed by.

use anyhow::{Result, anyhow};

use super::{ROOT_MIB, Setup};
use crate::host::Host;
use crate::instruction_clock::{copy_up, mount_storage};

/// A sentence that names the host and its clock.
pub fn describe_host() -> Result<String> {
    Ok(Host::describe()?.sentence())
}

/// On the instruction clock, keeps the starts from waiting for files of the machine outside.
pub fn keep_files_inside(setup: &Setup<'_>) -> Result<()> {
    // The root is there as a tree and as an image.
    let storage = mount_storage(2 * ROOT_MIB)?;
    tempfile::env::override_temp_dir(&storage)
        .map_err(|earlier| anyhow!("scratch files go to {} already", earlier.display()))?;
    for file in [&setup.turnstile, &setup.kernel].into_iter().chain(&setup.cloud_hypervisor) {
        copy_up(file)?;
    }
    rustix::fs::sync();
    Ok(())
}
