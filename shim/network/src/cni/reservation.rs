//! Which pod has each virtual function: a file for each, named by its address.
//!
//! Making a file is atomic and only its owner changes it, so pods that start together take no lock.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{fs, process};

use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use super::environment::Attachment;
use super::error::{Code, Error};
use super::nic::Setting;

/// All networks use one directory, since they may share functions. A reboot empties it.
const DIRECTORY: &str = "/run/turnstile-cni";

#[derive(Serialize, Deserialize)]
pub(super) struct Reservation {
    pub(super) address: String,
    network: String,
    owner: Attachment,
    /// The function's settings before the pod's replaced them.
    pub(super) to_restore: Vec<Setting>,
}

impl Reservation {
    pub(super) fn take(address: &str, network: &str, owner: &Attachment) -> Result<Self, Error> {
        let reservation = Self {
            address: address.into(),
            network: network.into(),
            owner: owner.clone(),
            to_restore: Vec::new(),
        };
        match reservation.publish(|draft, path| fs::hard_link(draft, path)) {
            Ok(()) => Ok(reservation),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let holder = Self::read(&reservation.path()).ok().flatten();
                let holder = holder.map_or("another".to_owned(), |held| held.owner.container);
                Err(Code::Taken.because(format!("{} belongs to {holder}", reservation.address)))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn held_by(network: &str, owner: &Attachment) -> io::Result<Option<Self>> {
        let entries = match fs::read_dir(DIRECTORY) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            entries => entries.context(format_args!("list {DIRECTORY}"))?,
        };
        for entry in entries {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json")
                && let Some(reservation) = Self::read(&path)?
                && reservation.network == network
                && reservation.owner == *owner
            {
                return Ok(Some(reservation));
            }
        }
        Ok(None)
    }

    pub(super) fn remember(&mut self, to_restore: Vec<Setting>) -> io::Result<()> {
        self.to_restore = to_restore;
        self.publish(|draft, path| fs::rename(draft, path))
    }

    pub(super) fn release(self) -> io::Result<()> {
        fs::remove_file(self.path()).context(format_args!("remove {}", self.path().display()))?;
        Ok(())
    }

    fn path(&self) -> PathBuf {
        Path::new(DIRECTORY).join(format!("{}.json", self.address))
    }

    /// Returns `None` if the reservation was released meanwhile. A damaged one is nobody's, and
    /// keeps its function out of use without stopping other pods.
    fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.context(format_args!("read {}", path.display()))?,
        };
        Ok(serde_json::from_slice(&bytes).ok())
    }

    /// Writes a draft first, so that nobody reads half a reservation.
    fn publish(&self, place: impl FnOnce(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
        let draft = Path::new(DIRECTORY).join(format!("{}.{}.draft", self.address, process::id()));
        let result = fs::create_dir_all(DIRECTORY)
            .and_then(|()| fs::write(&draft, serde_json::to_vec(self)?))
            .and_then(|()| place(&draft, &self.path()));
        // A rename has taken the draft away already.
        let _ = fs::remove_file(draft);
        result.context(format_args!("write {}", self.path().display()))?;
        Ok(())
    }
}
