//! Finds Docker's files of settings, and reads the mirrors from them.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

const MIRRORS_VARIABLE: &str = "TURNSTILE_REGISTRY_MIRRORS";

/// The value of an environment variable, unless it is empty.
fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The file in which `docker login` leaves credentials.
pub(super) fn client_config_file() -> Option<PathBuf> {
    let directory = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")));
    Some(directory?.join("config.json"))
}

/// The directories of the user's own, rootless, Docker engine and of the system's.
pub(super) fn engine_directories() -> Vec<PathBuf> {
    let user = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
    user.map(|user| user.join("docker")).into_iter().chain(["/etc/docker".into()]).collect()
}

/// Reads a file of settings. One that is missing, empty or another user's secret says nothing.
pub(super) fn read<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::configuration(format_args!("cannot read {}: {cause}", path.display()))
    };
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
            log::debug!("no settings from {}: {error}", path.display());
            return Ok(T::default());
        }
        Err(error) => return Err(invalid(&error)),
    };
    let text = str::from_utf8(&bytes).map_err(|_| invalid(&"it is not UTF-8; save it as such"))?;
    match text.trim_start_matches('\u{feff}').trim_end() {
        "" => Ok(T::default()),
        json => serde_json::from_str(json).map_err(|error| invalid(&error)),
    }
}

#[derive(Default, Deserialize)]
struct DaemonConfig {
    #[serde(rename = "registry-mirrors")]
    mirrors: Option<Vec<String>>,
}

/// The URLs of Docker Hub's mirrors, and where they were set.
pub(super) fn mirrors() -> Result<(Vec<String>, String)> {
    if let Some(list) = env::var_os(MIRRORS_VARIABLE) {
        let list = list.to_string_lossy();
        let urls = list.split([',', ' ']).filter(|url| !url.is_empty()).map(String::from);
        return Ok((urls.collect(), MIRRORS_VARIABLE.into()));
    }
    for directory in engine_directories() {
        let path = directory.join("daemon.json");
        if let Some(urls) = read::<DaemonConfig>(&path)?.mirrors {
            return Ok((urls, path.display().to_string()));
        }
    }
    Ok(Default::default())
}
