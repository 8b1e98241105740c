//! A disk's layers, of which the highest that has a byte answers for it, and only the top is written.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::layer::{Kind, Layer};
use super::place::{Place, at_most};
use crate::virtio::Buffers;
use crate::virtio::block::geometry::SECTOR_SIZE;
use crate::virtio::block::image::Image;

/// The largest sector that Linux takes.
const MAX_LOGICAL_BLOCK: u32 = 64 << 10;

/// What the guest is told of a disk, in bytes. A restored guest must be told the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// The disk's size.
    pub capacity: u64,
    /// The size of a sector.
    pub logical_block: u32,
    /// The smallest write that needs no read on the host.
    pub physical_block: u32,
    /// Whether writes are refused.
    pub read_only: bool,
}

impl Shape {
    /// Whether a disk can be so.
    pub fn is_valid(&self) -> bool {
        (SECTOR_SIZE..1 << 50).contains(&self.capacity)
            && self.capacity.is_multiple_of(SECTOR_SIZE)
            && self.logical_block.is_power_of_two()
            && (SECTOR_SIZE..=MAX_LOGICAL_BLOCK.into()).contains(&self.logical_block.into())
            && self.physical_block >= self.logical_block
    }
}

/// Where all of a request's data is: in one layer's file, in one piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub(crate) layer: usize,
    pub(crate) offset: u64,
}

/// The start of a range, as far as it lies in one place of one layer.
pub(super) struct Piece {
    pub(super) layer: usize,
    pub(super) place: Place,
    pub(super) len: usize,
}

/// The layers of a disk.
pub struct Stack {
    /// The base comes first.
    layers: Vec<Layer>,
    shape: Shape,
    /// Whether there is one raw image and no more, so that nothing needs looking up.
    is_plain: bool,
}

impl From<Image> for Stack {
    fn from(image: Image) -> Self {
        Self::new(Layer::raw(image))
    }
}

impl Stack {
    /// A disk of one layer.
    pub fn new(base: Layer) -> Self {
        let geometry = base.image.geometry();
        let shape = Shape {
            capacity: base.capacity(),
            logical_block: geometry.logical_block,
            physical_block: geometry.physical_block,
            read_only: base.image.is_read_only(),
        };
        let is_plain = matches!(base.kind, Kind::Raw | Kind::Translated);
        Self { layers: vec![base], shape, is_plain }
    }

    /// Puts a layer on top, whose size and access the disk then has. The others must be read-only.
    pub fn push(&mut self, layer: Layer) {
        self.shape.capacity = layer.capacity();
        self.shape.read_only = layer.image.is_read_only();
        self.is_plain = false;
        self.layers.push(layer);
    }

    /// Gives the disk the size and the sectors that it had on other images.
    pub fn restore_geometry(&mut self, saved: &Shape) {
        self.is_plain &= saved.capacity == self.shape.capacity;
        self.shape = Shape { read_only: self.shape.read_only, ..*saved };
    }

    /// What the guest is told.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The layers, from the base up.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The highest layer.
    pub fn top(&self) -> &Layer {
        &self.layers[self.layers.len() - 1]
    }

    /// The image, if the disk is one raw image and no more.
    pub(crate) fn plain_image(&self) -> Option<&Image> {
        if self.is_plain { Some(&self.layers[0].image) } else { None }
    }

    /// Whether no write is meant to outlast the VM.
    pub(crate) fn keeps_nothing(&self) -> bool {
        self.shape.read_only || matches!(self.top().kind, Kind::Sparse(_))
    }

    /// Finds the data of a read, if memory alone tells where it is.
    #[inline]
    pub(crate) fn locate_read(&self, offset: u64, len: usize) -> Option<Location> {
        if self.is_plain {
            return Some(Location { layer: 0, offset });
        }
        match self.lookup(self.all(), offset, len) {
            Ok(Piece { layer, place: Place::Data(offset), len: found }) if found == len => {
                Some(Location { layer, offset })
            }
            _ => None,
        }
    }

    /// Finds the place of a write, if the top layer has one already.
    #[inline]
    pub(crate) fn locate_write(&self, offset: u64, len: usize) -> Option<Location> {
        self.locate_read(offset, len).filter(|found| found.layer == self.layers.len() - 1)
    }

    /// Whether a write that has no place yet is still no more than a write to the top layer's file.
    pub(crate) fn allocates_freely(&self, offset: u64, len: usize) -> bool {
        let range = offset..offset + len as u64;
        matches!(&self.top().kind, Kind::Sparse(sparse) if sparse.needs_no_copy(&range))
    }

    /// Asks some of the layers. Fails with the layer whose tables must be read first.
    #[inline]
    fn lookup(&self, among: Range<usize>, offset: u64, mut len: usize) -> Result<Piece, usize> {
        for index in among.rev() {
            let run = self.layers[index].lookup(offset, len).ok_or(index)?;
            len = run.len;
            if run.place != Place::Below {
                return Ok(Piece { layer: index, place: run.place, len });
            }
        }
        Ok(Piece { layer: 0, place: Place::Below, len })
    }

    /// The indices of all layers.
    pub(super) fn all(&self) -> Range<usize> {
        0..self.layers.len()
    }

    /// Asks some of the layers, and reads their tables where it must.
    pub(super) fn find(&self, among: Range<usize>, offset: u64, len: usize) -> io::Result<Piece> {
        loop {
            match self.lookup(among.clone(), offset, len) {
                Ok(piece) => return Ok(piece),
                Err(layer) => {
                    if let Kind::Qcow2(qcow2) = &self.layers[layer].kind {
                        qcow2.find(offset, 1)?;
                    }
                }
            }
        }
    }

    /// Reads what needs neither a table nor the host's storage, and returns whether that was all.
    pub(crate) fn read_cached(&self, offset: u64, buffers: &Buffers) -> bool {
        let mut done = 0;
        while done < buffers.len() {
            let Ok(piece) = self.lookup(self.all(), offset + done as u64, buffers.len() - done)
            else {
                return false;
            };
            let range = done..done + piece.len;
            let image = &self.layers[piece.layer].image;
            let is_read = match piece.place {
                Place::Data(at) => {
                    image.geometry().direct.is_none()
                        && buffers.with_range(range, |it| image.read_cached(at, it)) == Ok(true)
                }
                Place::Zeroes | Place::Below => buffers.fill_with_zeroes(range).is_ok(),
                Place::Compressed => false,
            };
            if !is_read {
                return false;
            }
            done += piece.len;
        }
        true
    }

    /// Fills `buffers` from `offset`.
    pub(crate) fn read(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        if let Some(image) = self.plain_image() {
            return image.read(offset, buffers);
        }
        let mut done = 0;
        while done < buffers.len() {
            let at = offset + done as u64;
            let piece = self.find(self.all(), at, buffers.len() - done)?;
            let range = done..done + piece.len;
            let image = &self.layers[piece.layer].image;
            match piece.place {
                Place::Data(at) => buffers.with_range(range, |it| image.read(at, it))?,
                Place::Zeroes | Place::Below => buffers.fill_with_zeroes(range)?,
                Place::Compressed => {
                    let mut bytes = vec![0; piece.len];
                    self.read_bytes(at, &mut bytes)?;
                    buffers.write_all_at(done, &bytes)?;
                }
            }
            done += piece.len;
        }
        Ok(())
    }

    /// Fills `out` with what the guest would read at `offset`.
    pub fn read_bytes(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < out.len() {
            let at = offset + done as u64;
            let piece = self.find(self.all(), at, out.len() - done)?;
            let part = &mut out[done..][..piece.len];
            let layer = &self.layers[piece.layer];
            match (piece.place, &layer.kind) {
                (Place::Data(at), _) => layer.image.read_bytes(at, part)?,
                (Place::Compressed, Kind::Qcow2(qcow2)) => {
                    if !qcow2.read_compressed(at, part)? {
                        continue;
                    }
                }
                _ => part.fill(0),
            }
            done += piece.len;
        }
        Ok(())
    }

    /// The first `len` bytes of the disk, or all of a smaller one.
    pub fn head(&self, len: usize) -> io::Result<Vec<u8>> {
        let mut head = vec![0; at_most(self.shape.capacity, len)];
        self.read_bytes(0, &mut head)?;
        Ok(head)
    }

    /// Writes `buffers` at `offset`. See [`Image::check_not_shrunk`] for `known_size`.
    pub(crate) fn write(
        &self,
        offset: u64,
        buffers: &Buffers,
        known_size: &mut u64,
    ) -> io::Result<()> {
        let top = self.top();
        let disk = |offset, out: &mut [u8]| self.read_bytes(offset, out);
        match &top.kind {
            Kind::Raw | Kind::Translated => {
                top.image.check_not_shrunk(offset + buffers.len() as u64, known_size)?;
                top.image.write(offset, buffers)
            }
            Kind::Sparse(sparse) => sparse.write(offset, buffers, &disk),
            Kind::Qcow2(qcow2) => qcow2.write(offset, buffers, known_size, &disk),
        }
    }

    /// Makes the range read as zeroes.
    pub(crate) fn write_zeroes(&self, range: Range<u64>, may_unmap: bool) -> io::Result<()> {
        let top = self.top();
        let disk = |offset, out: &mut [u8]| self.read_bytes(offset, out);
        match &top.kind {
            Kind::Raw | Kind::Translated => {
                top.image.check_not_shrunk(range.end, &mut 0)?;
                top.image.write_zeroes(range.start, range.end - range.start, may_unmap)
            }
            Kind::Sparse(sparse) => sparse.write_zeroes(&range, &disk),
            Kind::Qcow2(qcow2) => qcow2.write_zeroes(range, may_unmap, &disk),
        }
    }

    /// Gives the range's space back where the host can. A discard promises no more (5.2.6.2).
    pub(crate) fn discard(&self, range: Range<u64>) -> io::Result<()> {
        let top = self.top();
        match &top.kind {
            Kind::Raw | Kind::Translated => {
                top.image.check_not_shrunk(range.end, &mut 0)?;
                top.image.punch_hole(range.start, range.end - range.start).map(drop)
            }
            Kind::Sparse(sparse) => sparse.discard(&range),
            Kind::Qcow2(qcow2) => qcow2.discard(range),
        }
    }

    /// Makes every completed write stable.
    pub(crate) fn flush(&self) -> io::Result<()> {
        let top = self.top();
        match &top.kind {
            Kind::Raw | Kind::Translated => top.image.flush(),
            Kind::Sparse(_) => Ok(()),
            Kind::Qcow2(qcow2) => qcow2.flush(),
        }
    }

    /// Writes the tables that are only in memory, so that the image holds every completed write.
    pub(crate) fn settle(&self) -> io::Result<()> {
        let top = self.top();
        match &top.kind {
            Kind::Translated if !self.shape.read_only => top.image.flush(),
            Kind::Qcow2(qcow2) => qcow2.commit().map(drop),
            _ => Ok(()),
        }
    }
}
