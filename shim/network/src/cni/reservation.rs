//! Which pod has each virtual function: a file for each, named by its address.
//!
//! Making a file is atomic and only its owner changes it, so pods that start together take no lock.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{fs, process};

use serde::{Deserialize, Serialize};

use super::environment::Attachment;
use super::error::{Code, Error};
use super::nic::Setting;
use crate::context::Context;

/// The same for all networks, since they may share functions. A restart empties it, as it ends pods.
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
        let (address, network) = (address.to_owned(), network.to_owned());
        let reservation = Self { address, network, owner: owner.clone(), to_restore: Vec::new() };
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
        fs::remove_file(self.path()).context(format_args!("remove {}", self.path().display()))
    }

    fn path(&self) -> PathBuf {
        Path::new(DIRECTORY).join(format!("{}.json", self.address))
    }

    /// `None` if it was released meanwhile. A damaged one is nobody's, and keeps its function out
    /// of use without stopping other pods.
    fn read(path: &Path) -> io::Result<Option<Self>> {
        match fs::read(path) {
            Ok(bytes) => Ok(serde_json::from_slice(&bytes).ok()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).context(format_args!("read {}", path.display())),
        }
    }

    /// Writes a draft first, so that nobody reads half a reservation.
    fn publish(&self, place: impl FnOnce(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
        let draft = Path::new(DIRECTORY).join(format!("{}.{}.draft", self.address, process::id()));
        let result = fs::create_dir_all(DIRECTORY)
            .and_then(|()| fs::write(&draft, serde_json::to_vec(self)?))
            .and_then(|()| place(&draft, &self.path()));
        let _ = fs::remove_file(draft);
        result.context(format_args!("write {}", self.path().display()))
    }
}
