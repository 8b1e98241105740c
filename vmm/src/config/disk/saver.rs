//! Puts a disk in a snapshot.
//!
//! What can change, or what only this VM has, is copied. A base that is only read is named, and the
//! layers of an earlier snapshot are shared with it.

use std::io;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::block::{Block, Shape, Stack};

use crate::config::image::{Identity, SavedImage};
use crate::config::saved::{SaveContext, Saver};

/// The most layers that a snapshot has on a disk's base. A read may have to ask each of them.
pub(super) const MAX_SAVED_LAYERS: usize = 6;

/// A layer is merged into the new one unless it is this many times larger. Layers then grow
/// geometrically downwards, so a byte is copied only a few times however often the VM is saved.
const GROWTH: u64 = 2;

/// A disk in a snapshot's state.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedDisk {
    pub(super) shape: Shape,
    pub(super) base: SavedImage,
    /// The snapshot's files that lie on the base, from the lowest up.
    pub(super) layers: Vec<String>,
}

/// Where the lowest layer of a running disk is from.
#[derive(Clone, Copy)]
pub(super) enum Base {
    /// An image that the user has named, and that is only read.
    Named(Identity),
    /// A file of the snapshot that the VM was restored from.
    Saved,
    /// An image that a snapshot cannot rely on.
    Unsaved,
}

pub(super) struct DiskSaver {
    pub(super) base: Base,
    /// How many layers on the base are files of the snapshot that the VM was restored from.
    pub(super) saved_layers: usize,
    /// Whether no layer will ever have to be copied.
    pub(super) is_only_named: bool,
}

impl Saver for DiskSaver {
    fn needs_file(&self) -> bool {
        !self.is_only_named
    }

    fn save(&self, context: &mut SaveContext<'_>) -> io::Result<serde_json::Value> {
        let device = context.device;
        let saved =
            device.update(|block: &mut Block| self.save_stack(block.stack(), context))??;
        Ok(serde_json::to_value(saved)?)
    }
}

impl DiskSaver {
    fn save_stack(&self, stack: &Stack, context: &mut SaveContext<'_>) -> io::Result<SavedDisk> {
        let shape = *stack.shape();
        let file = context.file.ok_or(io::ErrorKind::NotFound);
        let base = match self.base {
            Base::Named(identity) => SavedImage::Named(identity),
            Base::Saved => SavedImage::Copied(keep(stack, 0, context)?),
            Base::Unsaved => {
                stack.save_whole(file?)?;
                let base = SavedImage::Copied(context.id.into());
                return Ok(SavedDisk { shape, base, layers: Vec::new() });
            }
        };
        let lowest_copied = self.lowest_layer_to_copy(stack)?;
        let mut layers = Vec::new();
        for index in 1..lowest_copied.unwrap_or(1 + self.saved_layers) {
            layers.push(keep(stack, index, context)?);
        }
        if let Some(lowest) = lowest_copied {
            stack.save_layers(lowest, file?)?;
            layers.push(context.id.into());
        }
        Ok(SavedDisk { shape, base, layers })
    }

    /// Returns `None` if the disk is still as its base and the saved layers have it.
    fn lowest_layer_to_copy(&self, stack: &Stack) -> io::Result<Option<usize>> {
        let mut lowest = 1 + self.saved_layers;
        let mut bytes = stack.bytes_in(lowest..stack.layers().len())?;
        if bytes == 0 {
            return Ok(None);
        }
        while lowest > 1 {
            let below = stack.bytes_in(lowest - 1..lowest)?;
            if below > GROWTH * bytes && lowest <= MAX_SAVED_LAYERS {
                break;
            }
            bytes += below;
            lowest -= 1;
        }
        Ok(Some(lowest))
    }
}

/// Has the new snapshot share a layer with the old one, and returns its name there.
fn keep(stack: &Stack, index: usize, context: &mut SaveContext<'_>) -> io::Result<String> {
    let name = format!("{}.{index}", context.id);
    context.kept.push((name.clone(), stack.layers()[index].image().file().try_clone()?));
    Ok(name)
}
