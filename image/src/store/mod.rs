//! The directory that holds images.
//!
//! Every change is a rename under the lock on that directory, so readers take no lock. A process
//! that needs a staging directory too takes that one's lock first.
//!
//! # Format
//!
//! The directory has mode 0700. A release refuses a store whose version is later than its own.
//!
//! - `version` holds `1`.
//! - `names.json` has, for each name, the image's `id`, the manifest's `digest`, and for a path the
//!   `stamp` by which a change is noticed. When a tag moves, the old image stays without a name.
//! - `images/ID/root.erofs` is the file system: sparse, uncompressed, in 4 KiB blocks, and a
//!   multiple of 2 MiB long. Its bytes and its time depend on the ID alone.
//! - `images/ID/config.json` is the image's configuration, whose SHA-256 is the ID.
//! - `images/ID/passwd` and `group` are copies from the image's `/etc`.
//! - `images/ID/cache/` has derived files, which are removed with the image.
//! - `staging/` has a directory for each pull or removal in progress.

mod files;
mod image;
mod names;
mod staging;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, PathBuf};

use serde::Serialize;

use crate::digest::{self, is_hex};
use crate::error::{Error, InStore, Result};
use crate::local::{self, LocalImage};
use crate::manifest::{ImageConfig, MAX_LAYERS};
use crate::origin::Origin;
use crate::progress::{Event, Progress};
use crate::registry;
use crate::source::{Location, Source};
use files::Lock;
pub use image::Image;
use names::{Names, Record};
use staging::Staging;

const FORMAT_VERSION: u32 = 1;
const VERSION_FILE: &str = "version";
const IMAGES: &str = "images";
const STAGING: &str = "staging";

/// A user's images. Any number of processes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    dir: PathBuf,
}

/// A row of [`Store::list`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Listing {
    /// A reference in Docker's short form, or an absolute path. `None` if all names have moved on.
    pub name: Option<String>,
    /// The image's ID.
    pub id: String,
    /// The digest of the manifest or index that the name led to.
    pub digest: Option<String>,
    /// When the image says that it was built, as in RFC 3339.
    pub created: Option<String>,
    /// What the image and its cache take on disk.
    pub size_bytes: u64,
}

/// What [`Store::remove`] has done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removed {
    /// The names that are gone.
    pub untagged: Vec<String>,
    /// The image's ID, if the image is gone too.
    pub deleted: Option<String>,
}

impl Store {
    /// Opens the store in `dir`, and makes it, for the user alone, if there is none.
    pub fn open(dir: impl Into<PathBuf>) -> Result<Self, Error> {
        let dir = dir.into();
        let store = Self { dir: path::absolute(&dir).in_store("find", &dir)? };
        if !store.check_version()? {
            files::create_directory(&store.dir)?;
            let _lock = store.lock()?;
            if !store.check_version()? {
                let private = Permissions::from_mode(0o700);
                fs::set_permissions(&store.dir, private).in_store("protect", &store.dir)?;
                files::replace(&store.dir, VERSION_FILE, format!("{FORMAT_VERSION}\n").as_bytes())?;
            }
        }
        Ok(store)
    }

    /// Returns the stored image, which takes a few small reads, or else pulls it.
    ///
    /// An archive or a layout that has changed is imported again. A name wins over an ID.
    pub fn get(&self, source: &Source, progress: &dyn Progress) -> Result<Image, Error> {
        let names = Names::load(&self.dir)?;
        let record = match &source.location {
            Location::Registry(reference) => names.find(reference),
            Location::Path { path, .. } => {
                let stamp = local::stamp(path).map_err(|error| error.context(source))?;
                let record = names.0.get(&source.to_string());
                record.filter(|record| record.stamp.as_ref() == Some(&stamp))
            }
            Location::Id(_) => None,
        };
        let id = match record {
            Some(record) => Some(record.id.clone()),
            None => self.find_id(source)?,
        };
        if let Some(id) = id {
            let dir = self.image_dir(&id)?;
            if let Some(config) = image::load_config(&dir)? {
                return Ok(Image::new(&id, dir, &config));
            }
        }
        if let Location::Id(id) = &source.location {
            return Err(Error::not_found(id));
        }
        self.pull(source, progress)
    }

    /// Asks the source which image it has now, and fetches that image unless it is stored.
    pub fn pull(&self, source: &Source, progress: &dyn Progress) -> Result<Image, Error> {
        let name = source.to_string();
        progress.report(Event::Pulling { source: &name });
        let result = match &source.location {
            Location::Registry(reference) => registry::pull(reference, progress, |origin| {
                self.import(origin, &name, None, progress)
            }),
            // The stamp is taken first, so that a change during the import is noticed next time.
            Location::Path { path, name: choice } => local::stamp(path).and_then(|stamp| {
                let origin = LocalImage::open(path, choice.as_deref(), &self.dir)?;
                self.import(&origin, &name, Some(stamp), progress)
            }),
            Location::Id(_) => Err(Error::configuration("an ID cannot be pulled; give a name")),
        };
        result.map_err(|error| error.context(name))
    }

    /// One row for each name, in their order, and then one for each image without a name.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        let names = Names::load(&self.dir)?;
        let mut rows = Vec::new();
        for id in self.ids()? {
            let dir = self.image_dir(&id)?;
            let created = image::load_config(&dir)?.and_then(|config| config.created);
            let size_bytes = files::disk_usage(&dir);
            let row = Listing { name: None, id, digest: None, created, size_bytes };
            let image_names = names.of_image(&row.id);
            if image_names.is_empty() {
                rows.push(row);
                continue;
            }
            for name in image_names {
                let digest = names.0[&name].digest.clone();
                rows.push(Listing { name: Some(name), digest, ..row.clone() });
            }
        }
        rows.sort_by_cached_key(|row| (row.name.is_none(), row.name.clone(), row.id.clone()));
        Ok(rows)
    }

    /// Removes a name, and its image if that has no other, as `docker rmi` does.
    ///
    /// An ID is refused while its image has several names. A VM that has the image open runs on.
    pub fn remove(&self, name_or_id: &str) -> Result<Removed, Error> {
        // On a full disk this may free what the new names need.
        staging::sweep(&self.dir.join(STAGING));
        let lock = self.lock()?;
        let mut names = Names::load(&self.dir)?;
        let (id, untagged) = self.resolve_removal(&names, name_or_id)?;
        names.0.retain(|name, _| !untagged.contains(name));
        let mut deleted = None;
        // The image goes before its name, since that makes room on a full disk.
        if names.of_image(&id).is_empty() {
            self.delete(&id, &lock)?;
            deleted = Some(id);
        }
        if !untagged.is_empty() {
            names.save(&self.dir)?;
        }
        Ok(Removed { untagged, deleted })
    }

    /// The ID that `text` stands for, and the names that go with removing it.
    fn resolve_removal(&self, names: &Names, text: &str) -> Result<(String, Vec<String>)> {
        let source = Source::parse(text.as_ref());
        let mut spellings = vec![text.to_owned()];
        spellings.extend(source.iter().map(Source::to_string));
        // An archive may be gone by now.
        spellings.extend(path::absolute(text).iter().map(|path| path.display().to_string()));
        for name in spellings {
            if let Some(record) = names.0.get(&name) {
                return Ok((record.id.clone(), vec![name]));
            }
        }
        let Ok(source) = source else {
            return Err(Error::not_found(text));
        };
        let id = self.find_id(&source)?.ok_or_else(|| Error::not_found(text))?;
        let image_names = names.of_image(&id);
        if image_names.len() > 1 {
            return Err(Error::configuration(format_args!(
                "the image {text} has several names; remove each of them: {}",
                image_names.join(", ")
            )));
        }
        Ok((id, image_names))
    }

    fn import(
        &self,
        origin: &dyn Origin,
        name: &str,
        stamp: Option<String>,
        progress: &dyn Progress,
    ) -> Result<Image> {
        let config = ImageConfig::parse(origin.config())?;
        check_layer_count(origin.layer_count(), config.diff_ids().len())?;
        let id = digest::sha256(origin.config());
        let dir = self.image_dir(&id)?;

        let area = self.dir.join(STAGING);
        let staging = Staging::acquire(&area, id.trim_start_matches("sha256:"))?;
        staging::sweep(&area);
        let mut lock = self.lock()?;
        let mut names = Names::load(&self.dir)?;
        if image::load_config(&dir)?.is_none() {
            drop(lock);
            let built = staging.path.join("image");
            files::remove_directory(&built)?;
            image::build(&built, &id, origin.config(), origin.layers(&staging.path)?, progress)?;

            lock = self.lock()?;
            names = Names::load(&self.dir)?;
            self.delete(&id, &lock)?;
            files::create_directory(&self.dir.join(IMAGES))?;
            fs::rename(&built, &dir).in_store("create", &dir)?;
            files::sync_directory(&self.dir.join(IMAGES))?;
            log::debug!("stored {name} as {id}");
        }
        // This frees the downloads' space, which the names may need.
        drop(staging);
        let record = Record { id: id.clone(), digest: origin.digest(), stamp };
        if names.0.insert(name.into(), record.clone()) != Some(record) {
            names.save(&self.dir)?;
        }
        drop(lock);
        Ok(Image::new(&id, dir, &config))
    }

    /// Takes what there is of the image `id` out of the store in one step, and then deletes it.
    fn delete(&self, id: &str, _: &Lock) -> Result<()> {
        let dir = self.image_dir(id)?;
        if !dir.exists() {
            return Ok(());
        }
        let area = self.dir.join(STAGING);
        files::create_directory(&area)?;
        let removed = area.join(format!("removed-{}", id.trim_start_matches("sha256:")));
        files::remove_directory(&removed)?;
        fs::rename(&dir, &removed).in_store("remove", &dir)?;
        files::remove_directory(&removed)
    }

    /// Returns whether there is a store, and refuses one of another format.
    fn check_version(&self) -> Result<bool> {
        let path = self.dir.join(VERSION_FILE);
        let Some(text) = files::read_if_present(&path)? else {
            return Ok(false);
        };
        match String::from_utf8_lossy(&text).trim().parse::<u32>() {
            Ok(FORMAT_VERSION) => Ok(true),
            Ok(version) => Err(Error::store(format_args!(
                "the image store {} has format version {version}, but this Turnstile reads \
                 version {FORMAT_VERSION}; upgrade Turnstile, or use another directory",
                self.dir.display()
            ))),
            Err(_) => Err(Error::store(format_args!(
                "{} is no image store: its file {VERSION_FILE} holds no number",
                self.dir.display()
            ))),
        }
    }

    fn lock(&self) -> Result<Lock> {
        files::lock(&self.dir).in_store("lock", &self.dir)
    }

    fn image_dir(&self, id: &str) -> Result<PathBuf> {
        match id.strip_prefix("sha256:") {
            Some(digits) if is_id(digits) => Ok(self.dir.join(IMAGES).join(digits)),
            _ => Err(Error::store(format_args!("{} names the bad ID {id:?}", self.dir.display()))),
        }
    }

    fn ids(&self) -> Result<Vec<String>> {
        let images = self.dir.join(IMAGES);
        let mut ids = Vec::new();
        if images.exists() {
            for entry in fs::read_dir(&images).in_store("read", &images)? {
                let name = entry.in_store("read", &images)?.file_name();
                if let Some(digits) = name.to_str().filter(|digits| is_id(digits)) {
                    ids.push(format!("sha256:{digits}"));
                }
            }
        }
        Ok(ids)
    }

    /// The stored image whose ID `source` is, or is the start of.
    fn find_id(&self, source: &Source) -> Result<Option<String>> {
        let Some(digits) = &source.id_prefix else {
            return Ok(None);
        };
        let prefix = format!("sha256:{digits}");
        let mut ids = self.ids()?;
        ids.retain(|id| id.starts_with(&prefix));
        if ids.len() > 1 {
            return Err(Error::configuration(format_args!(
                "the IDs of several images start with {digits}; give more digits"
            )));
        }
        Ok(ids.pop())
    }
}

fn is_id(digits: &str) -> bool {
    digits.len() == 64 && is_hex(digits)
}

fn check_layer_count(in_manifest: usize, in_config: usize) -> Result<()> {
    if in_manifest != in_config {
        return Err(Error::origin(format_args!(
            "its manifest lists {in_manifest} layers, but its configuration {in_config}"
        )));
    }
    if in_manifest > MAX_LAYERS {
        return Err(Error::origin(format_args!(
            "it has {in_manifest} layers, and the limit is {MAX_LAYERS}"
        )));
    }
    Ok(())
}
