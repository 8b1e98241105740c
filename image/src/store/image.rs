//! An image's directory.

use std::fs;
use std::path::{Path, PathBuf};

use super::files;
use crate::convert::convert;
use crate::error::{Error, InStore, Result};
use crate::manifest::{ImageConfig, RunConfig};
use crate::origin::Layer;
use crate::progress::Progress;

const ROOT: &str = "root.erofs";
const CONFIG: &str = "config.json";
const PASSWD: &str = "passwd";
const GROUP: &str = "group";
const CACHE: &str = "cache";

/// A stored image.
#[derive(Clone, Debug)]
pub struct Image {
    /// `sha256:` and the digest of the image's configuration.
    pub id: String,
    /// The erofs file. Its bytes and its modification time depend on `id` alone.
    pub root: PathBuf,
    /// The image's own directory. Files that the caller keeps in `dir/cache/` go with the image.
    pub dir: PathBuf,
    /// How the image asks to be run.
    pub config: RunConfig,
}

impl Image {
    /// The text of the image's `/etc/passwd` and `/etc/group`: up to 4 MiB of whole lines each,
    /// and empty for a file that it does not have.
    pub fn account_files(&self) -> Result<(String, String), Error> {
        let read = |name| {
            let path = self.dir.join(name);
            let bytes = fs::read(&path).in_store("read", &path)?;
            Ok::<_, Error>(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok((read(PASSWD)?, read(GROUP)?))
    }

    pub(super) fn new(id: &str, dir: PathBuf, config: &ImageConfig) -> Self {
        Self { id: id.into(), root: dir.join(ROOT), dir, config: config.run_config() }
    }
}

/// The configuration of the image in `dir`, or `None` if the image is gone or damaged.
pub(super) fn load_config(dir: &Path) -> Result<Option<ImageConfig>> {
    match files::read_if_present(&dir.join(CONFIG))? {
        Some(json) if dir.join(ROOT).is_file() => Ok(ImageConfig::parse(&json).ok()),
        _ => Ok(None),
    }
}

/// Makes an image's directory at `dir`, synced and ready to be renamed into the store.
pub(super) fn build(
    dir: &Path,
    id: &str,
    config_json: &[u8],
    layers: Vec<Layer>,
    progress: &dyn Progress,
) -> Result<()> {
    let config = ImageConfig::parse(config_json)?;
    files::create_directory(&dir.join(CACHE))?;
    let accounts = convert(id, layers, config.diff_ids(), &dir.join(ROOT), progress)?;
    files::write_synced(&dir.join(CONFIG), config_json)?;
    files::write_synced(&dir.join(PASSWD), &accounts.passwd)?;
    files::write_synced(&dir.join(GROUP), &accounts.group)?;
    files::sync_directory(dir)
}
