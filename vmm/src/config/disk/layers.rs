//! Opens the layers of a disk, for a new VM or for a restored one.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::Path;

use turnstile_devices::virtio::block::{Format, Image, Layer, OpenOptions, Stack, create_overlay};
use turnstile_init::FileSystem;

use super::saver::{Base, DiskSaver, MAX_SAVED_LAYERS, SavedDisk};
use super::{Disk, Purpose};
use crate::arch;
use crate::config::device::OpenContext;
use crate::config::image::{Identity, OpenImage, SavedImage, StandIn, scratch};
use crate::config::saved::SavedDevice;
use crate::error::{Context, Error};

/// A disk's layers, with what the rest of the monitor must know of them.
pub(super) struct Layers {
    pub(super) stack: Stack,
    pub(super) files: OpenImage,
    pub(super) saver: DiskSaver,
}

impl Disk {
    /// Opens the image and its overlays, and makes the layer for ephemeral writes.
    pub(super) fn open_layers(&self, context: &mut OpenContext<'_>) -> Result<Layers, Error> {
        let setting = context.setting;
        let refuse = |problem: io::Error| self.error(setting, problem);
        let read_only = self.open.read_only || context.is_ephemeral_root();
        let keeps_writes = !read_only && !self.ephemeral;
        let (mut stack, identity) = match &self.stand_in {
            Some(stand_in) => {
                let layer = self.open_stand_in(stand_in, !keeps_writes, setting)?;
                (Stack::new(layer), stand_in.identity)
            }
            None => self.open_named(keeps_writes, context)?,
        };

        let mut files = OpenImage::default();
        for layer in stack.layers() {
            files.layers.push((duplicate(layer)?, layer.format()));
        }
        if self.overlays.is_empty() {
            files.identity = identity;
        }
        if context.is_root || matches!(self.purpose, Purpose::Mount(_)) {
            files.head = stack.head(FileSystem::HEAD_LEN).map_err(refuse)?;
        }
        if self.ephemeral && !read_only {
            files.scratch = Some(self.add_ephemeral_layer(&mut stack, context)?);
        }
        let saver = DiskSaver {
            base: identity.map_or(Base::Unsaved, Base::Named),
            saved_layers: 0,
            is_only_named: identity.is_some() && stack.layers().len() == 1,
        };
        Ok(Layers { stack, files, saver })
    }

    /// Opens the layers that `saved` lists, none of which is ever written.
    pub(super) fn restore_layers(
        &self,
        saved: SavedDevice<'_>,
        context: &mut OpenContext<'_>,
    ) -> Result<Layers, Error> {
        let setting = context.setting;
        let SavedDisk { shape, base, layers } = saved.state()?;
        if !shape.is_valid() || layers.len() > MAX_SAVED_LAYERS {
            return Err(saved.error("its state is damaged: no disk is like that"));
        }
        let damaged = |name: &str, error: &dyn Display| saved.error(format!("`{name}`: {error}"));
        let open_saved = |name: &str| {
            let options = OpenOptions { read_only: true, ..OpenOptions::default() };
            Image::measure(saved.open(name)?, options).map_err(|error| damaged(name, &error))
        };

        let mut files = OpenImage::default();
        let (mut stack, base) = match base {
            SavedImage::Named(identity) => {
                let layer = match self.reopen_base(&identity, setting) {
                    Err(error) if matches!(self.purpose, Purpose::Modules(_)) => {
                        context
                            .warnings
                            .push(format!("the guest can load no more modules: {error}"));
                        self.blank_layer(shape.capacity, context)?
                    }
                    reopened => reopened?,
                };
                files.layers.push((duplicate(&layer)?, layer.format()));
                files.identity = Some(identity);
                (Stack::new(layer), Base::Named(identity))
            }
            SavedImage::Copied(name) => (Stack::from(open_saved(&name)?), Base::Saved),
        };
        for name in &layers {
            let layer = Layer::saved(open_saved(name)?, shape.capacity);
            stack.push(layer.map_err(|error| damaged(name, &error))?);
        }
        stack.restore_geometry(&shape);
        if !shape.read_only {
            if !self.ephemeral {
                context.warnings.push(scratch::writes_are_not_kept(setting, &self.path));
            }
            files.scratch = Some(self.add_ephemeral_layer(&mut stack, context)?);
        }
        let saver = DiskSaver { base, saved_layers: layers.len(), is_only_named: shape.read_only };
        Ok(Layers { stack, files, saver })
    }

    /// Returns the image under its overlays, and its identity unless it is written to.
    fn open_named(
        &self,
        keeps_writes: bool,
        context: &mut OpenContext<'_>,
    ) -> Result<(Stack, Option<Identity>), Error> {
        let setting = context.setting;
        let is_written = keeps_writes && self.overlays.is_empty();
        let known_raw = self.open.known_raw || self.format != Format::Raw;
        let options = OpenOptions { read_only: !is_written, known_raw, ..self.open };
        let image = match context.file.take() {
            Some(file) => Image::lock_and_measure(file, &self.path, options),
            None => Image::open(&self.path, options),
        };
        let image = image.map_err(|error| self.error(setting, error))?;
        if context.is_root && !known_raw && arch::is_kernel(image.file()) {
            let problem =
                "is a kernel or a program, not a disk image; add `,format=raw` if it is one";
            return Err(self.error(setting, problem));
        }
        if self.format == Format::Raw
            && let tail @ 1.. = image.unused_tail()
        {
            context.warnings.push(format!(
                "{setting} {}: its size is not a multiple of 512, so the guest does not see the \
                 last {tail} bytes",
                self.path.display()
            ));
        }
        let mut identity = None;
        if !is_written {
            identity = Some(Identity::of(&image).map_err(|error| self.error(setting, error))?);
        }

        let mut stack = Stack::new(self.base_layer(image, setting)?);
        let mut below = self.path.as_path();
        for (index, path) in self.overlays.iter().enumerate() {
            let is_written = keeps_writes && index + 1 == self.overlays.len();
            let overlay = self.open_overlay(path, is_written, stack.top(), below);
            let name = path.display();
            let overlay = overlay
                .map_err(|problem| self.error(setting, format!("overlay={name}: {problem}")))?;
            if is_newer(stack.top(), &overlay) {
                context.warnings.push(format!(
                    "{setting} {}: it was modified after its overlay {name}; if its contents have \
                     changed, the disk is corrupt",
                    below.display()
                ));
            }
            stack.push(overlay);
            below = path;
        }
        Ok((stack, identity))
    }

    fn base_layer(&self, image: Image, setting: &'static str) -> Result<Layer, Error> {
        let layer = match self.format {
            Format::Qcow2 => {
                Layer::qcow2(image, self.cache).map_err(|error| self.error(setting, error))?
            }
            _ => Layer::raw(image),
        };
        layer.check_base(&self.path, None).map_err(|problem| self.error(setting, problem))?;
        Ok(layer)
    }

    fn open_overlay(
        &self,
        path: &Path,
        is_written: bool,
        base: &Layer,
        base_path: &Path,
    ) -> Result<Layer, String> {
        if is_written && !path.exists() {
            create_overlay(path, base, base_path)
                .map_err(|error| format!("cannot be created: {error}"))?;
            log::debug!("{} is a new overlay on {}", path.display(), base_path.display());
        }
        let options = OpenOptions { read_only: !is_written, known_raw: true, ..self.open };
        let image = Image::open(path, options).map_err(|error| error.to_string())?;
        let layer = Layer::qcow2(image, self.cache).map_err(|error| error.to_string())?;
        layer.check_base(path, Some(base))?;
        Ok(layer)
    }

    /// The process outside has checked the identity of an image that has a stand-in.
    fn reopen_base(&self, identity: &Identity, setting: &'static str) -> Result<Layer, Error> {
        if let Some(stand_in) = &self.stand_in {
            return self.open_stand_in(stand_in, true, setting);
        }
        let image = identity.reopen(&self.path, self.open.direct);
        self.base_layer(image.map_err(|problem| self.error(setting, problem))?, setting)
    }

    /// Takes the place of an image from the cache, whose loss must not make a snapshot useless.
    fn blank_layer(&self, capacity: u64, context: &OpenContext<'_>) -> Result<Layer, Error> {
        let setting = context.setting;
        let file = scratch::create(capacity, &self.path, &mut Vec::new());
        let image = scratch::as_image(file.map_err(|error| self.error(setting, error))?, false);
        Ok(Layer::raw(image.map_err(|error| self.error(setting, error))?))
    }

    fn open_stand_in(
        &self,
        stand_in: &StandIn,
        read_only: bool,
        setting: &'static str,
    ) -> Result<Layer, Error> {
        // The emulated host's page cache is bypassed, so that a write that the guest saw complete has
        // reached the real host, and a failed one is the request that reports it.
        let options = OpenOptions { read_only, direct: true, ..self.open };
        let image = stand_in.open_image(options).map_err(|error| self.error(setting, error))?;
        Ok(if stand_in.is_translated { Layer::translated(image) } else { Layer::raw(image) })
    }

    /// Returns the layer's file.
    fn add_ephemeral_layer(
        &self,
        stack: &mut Stack,
        context: &mut OpenContext<'_>,
    ) -> Result<File, Error> {
        let setting = context.setting;
        let capacity = stack.shape().capacity;
        let image = match &self.stand_in {
            Some(stand_in) => stand_in.open_scratch(),
            None => {
                let file = scratch::create(capacity, &self.path, context.warnings);
                let file = file.map_err(|error| self.error(setting, error))?;
                scratch::as_image(file, self.open.direct)
            }
        };
        stack.push(Layer::ephemeral(image.map_err(|error| self.error(setting, error))?, capacity));
        duplicate(stack.top())
    }
}

fn duplicate(layer: &Layer) -> Result<File, Error> {
    Ok(layer.image().file().try_clone().context("open an image")?)
}

/// The time of a block device says nothing about its contents.
fn is_newer(base: &Layer, overlay: &Layer) -> bool {
    let modified = |layer: &Layer| {
        let metadata = layer.image().file().metadata().ok()?;
        if metadata.is_file() { metadata.modified().ok() } else { None }
    };
    matches!((modified(base), modified(overlay)), (Some(base), Some(overlay)) if base > overlay)
}
