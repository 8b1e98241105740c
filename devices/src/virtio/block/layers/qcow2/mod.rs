//! A qcow2 layer. imago keeps the file's tables, and the data does not pass through it.
//!
//! A data cluster never moves and is never freed: a discard punches a hole in it. So an offset that a
//! request has looked up stays right without a lock, and no write in flight can land in a table.

mod clusters;
mod header;
mod order;
mod storage;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use imago::format::drivers::FormatDriverInstance;
use imago::{FormatCreateBuilder, ShallowMapping};
use turnstile_sys as sys;

use super::place::{Place, ReadDisk, Run, at_most};
use crate::virtio::Buffers;
use crate::virtio::block::image::Image;
use crate::virtio::block::options::Cache;
use clusters::ClusterMap;
use header::Header;
use order::{WriteOrder, damaged_tables};
use storage::ImageStorage;

type Driver = imago::qcow2::Qcow2<ImageStorage>;

/// How many clusters are looked up together.
const CLUSTERS_PER_LOAD: u64 = 2048;

pub(super) struct Qcow2 {
    image: Arc<Image>,
    header: Header,
    cache: Cache,
    /// Changes only while `tables` is locked.
    clusters: ClusterMap,
    tables: Mutex<Tables>,
}

struct Tables {
    driver: Driver,
    order: Arc<Mutex<WriteOrder>>,
    /// Whether the tables in memory are ahead of those in the file.
    is_dirty: bool,
    /// Whether a compressed cluster has been freed, to which the tables in the file still point.
    has_freed: bool,
    /// The least size that the file has, unless somebody has cut it.
    file_size: u64,
    /// The offset on the disk and the contents of the cluster that was decompressed last.
    decompressed: Option<(u64, Vec<u8>)>,
}

/// The base that an overlay names.
pub(super) struct Backing {
    pub(super) name: String,
    pub(super) format: Option<String>,
}

impl Qcow2 {
    pub(super) fn open(image: Arc<Image>, cache: Cache) -> io::Result<Self> {
        let header = Header::read(&image)?;
        let order = Arc::new(Mutex::new(WriteOrder::new(Arc::clone(&image), &header, cache)?));
        let storage = ImageStorage::new(Arc::clone(&image), Arc::clone(&order));
        let driver = Driver::open_image(storage, !image.is_read_only())?;
        let tables = Mutex::new(Tables {
            driver,
            order,
            is_dirty: false,
            has_freed: false,
            file_size: image.size(),
            decompressed: None,
        });
        let clusters = ClusterMap::new(header.size, header.cluster_size);
        Ok(Self { image, header, cache, clusters, tables })
    }

    /// Makes an overlay of an empty file.
    pub(super) fn create(image: Image, size: u64, base: String, format: &str) -> io::Result<()> {
        let image = Arc::new(image);
        let order = Arc::new(Mutex::new(WriteOrder::unordered(Arc::clone(&image))));
        let builder = Driver::create_builder(ImageStorage::new(Arc::clone(&image), order));
        builder.size(size).backing(base, format.into()).create()?;
        image.flush()
    }

    /// The size of the disk.
    pub(super) fn size(&self) -> u64 {
        self.header.size
    }

    pub(super) fn backing(&self) -> Option<Backing> {
        let tables = sys::lock(&self.tables);
        let name = tables.driver.implicit_backing_file().filter(|name| !name.is_empty())?.clone();
        Some(Backing { name, format: tables.driver.implicit_backing_format().cloned() })
    }

    /// Answers from memory, or not at all.
    #[inline]
    pub(super) fn lookup(&self, offset: u64, len: usize) -> Option<Run> {
        self.clusters.lookup(offset, len)
    }

    /// Answers from the file's tables if it must, and then remembers the clusters nearby too.
    pub(super) fn find(&self, offset: u64, len: usize) -> io::Result<Run> {
        if let Some(run) = self.lookup(offset, len) {
            return Ok(run);
        }
        let span = CLUSTERS_PER_LOAD * self.header.cluster_size;
        let start = offset / span * span;
        self.load(start..self.size().min(start + span))?;
        self.lookup(offset, len).ok_or_else(damaged_tables)
    }

    fn load(&self, mut range: Range<u64>) -> io::Result<()> {
        let cluster_size = self.header.cluster_size;
        let tables = sys::lock(&self.tables);
        while !range.is_empty() {
            let (mapping, len) = tables.driver.get_mapping(range.start, range.end - range.start)?;
            let clusters = len.div_ceil(cluster_size).max(1);
            for within in (0..clusters).map(|index| index * cluster_size) {
                let place = match mapping {
                    // Clusters are shared with internal snapshots alone, which a writable image lacks.
                    ShallowMapping::Raw { offset, writable, .. }
                        if offset >= cluster_size && (writable || self.image.is_read_only()) =>
                    {
                        Place::Data(offset + within)
                    }
                    ShallowMapping::Zero { explicit: true, .. } => Place::Zeroes,
                    // imago has not been given a backing file.
                    ShallowMapping::Zero { explicit: false, .. } => Place::Below,
                    ShallowMapping::Special { .. } => Place::Compressed,
                    _ => return Err(damaged_tables()),
                };
                self.clusters.set(range.start + within, place);
            }
            range.start += clusters * cluster_size;
        }
        Ok(())
    }

    /// Reads within one cluster. Returns `false` if a write has just replaced the compressed cluster.
    pub(super) fn read_compressed(&self, offset: u64, out: &mut [u8]) -> io::Result<bool> {
        let mut tables = sys::lock(&self.tables);
        if !self.is_at(offset, Place::Compressed) {
            return Ok(false);
        }
        let cluster = self.cluster_around(offset);
        let bytes = match tables.decompressed.take() {
            Some((start, bytes)) if start == cluster.start => bytes,
            _ => {
                let mut bytes = zeroes_for(&cluster);
                tables.driver.readv_special(bytes.as_mut_slice().into(), cluster.start)?;
                bytes
            }
        };
        out.copy_from_slice(&bytes[at_most(offset - cluster.start, usize::MAX)..][..out.len()]);
        tables.decompressed = Some((cluster.start, bytes));
        Ok(true)
    }

    /// See [`Image::check_not_shrunk`] for `known_size`.
    pub(super) fn write(
        &self,
        offset: u64,
        buffers: &Buffers,
        known_size: &mut u64,
        disk: ReadDisk,
    ) -> io::Result<()> {
        let mut has_allocated = false;
        let mut done = 0;
        while done < buffers.len() {
            let at = offset + done as u64;
            let run = self.find(at, buffers.len() - done)?;
            if let Place::Data(host_offset) = run.place {
                self.image.check_not_shrunk(host_offset + run.len as u64, known_size)?;
                buffers.with_range(done..done + run.len, |it| self.image.write(host_offset, it))?;
                done += run.len;
            } else {
                let fill = |piece: &mut [u8]| buffers.read_exact_at(done, piece);
                done += self.allocate(at, run, disk, fill)?;
                has_allocated = true;
            }
        }
        // A write in place may be on a vCPU, which must not touch the tables.
        if has_allocated { self.commit_unless_flushed() } else { Ok(()) }
    }

    pub(super) fn write_zeroes(
        &self,
        mut range: Range<u64>,
        may_unmap: bool,
        disk: ReadDisk,
    ) -> io::Result<()> {
        while !range.is_empty() {
            let run = self.find(range.start, at_most(range.end - range.start, usize::MAX))?;
            let cluster = self.cluster_around(range.start);
            let is_whole = cluster.start == range.start && cluster.end <= range.end;
            let done = match run.place {
                Place::Zeroes => run.len,
                Place::Data(host_offset) => {
                    self.image.check_not_shrunk(host_offset + run.len as u64, &mut 0)?;
                    self.image.write_zeroes(host_offset, run.len as u64, may_unmap)?;
                    run.len
                }
                old if is_whole && self.header.has_zero_flag => {
                    self.set_zero_flag(&cluster, old)?
                }
                _ => self.allocate(range.start, run, disk, |piece| {
                    piece.fill(0);
                    Ok(())
                })?,
            };
            range.start += done as u64;
        }
        self.commit_unless_flushed()
    }

    pub(super) fn discard(&self, mut range: Range<u64>) -> io::Result<()> {
        while !range.is_empty() {
            let run = self.find(range.start, at_most(range.end - range.start, usize::MAX))?;
            if let Place::Data(host_offset) = run.place {
                self.image.punch_hole(host_offset, run.len as u64)?;
            }
            range.start += run.len as u64;
        }
        Ok(())
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        if !self.commit()? {
            self.image.flush()?;
        }
        Ok(())
    }

    /// Brings the file's tables up to date, and returns whether they were behind.
    pub(super) fn commit(&self) -> io::Result<bool> {
        let mut tables = sys::lock(&self.tables);
        let was_dirty = tables.is_dirty;
        if was_dirty {
            tables.commit()?;
        }
        Ok(was_dirty)
    }

    /// With an unsafe cache no flush will come, and a commit costs no sync.
    fn commit_unless_flushed(&self) -> io::Result<()> {
        if self.cache == Cache::Unsafe {
            self.commit()?;
        }
        Ok(())
    }

    /// Gives the cluster around `offset` a place in the file, and has `fill` change the part of `run`
    /// that is in it. Returns that part's length, or 0 if another request has changed the cluster first.
    fn allocate(
        &self,
        offset: u64,
        run: Run,
        disk: ReadDisk,
        fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<usize> {
        let cluster = self.cluster_around(offset);
        let mut bytes = zeroes_for(&cluster);
        let len = at_most(cluster.end - offset, run.len);
        if len < bytes.len() {
            disk(cluster.start, &mut bytes)?;
        }
        fill(&mut bytes[at_most(offset - cluster.start, usize::MAX)..][..len])?;

        let mut tables = sys::lock(&self.tables);
        if !self.is_at(offset, run.place) {
            return Ok(0);
        }
        self.begin_allocation(&mut tables)?;
        // One cluster at a time is always the first free one, so a new refcount block counts itself.
        let mapping =
            tables.driver.prepare_data_mapping(cluster.start, bytes.len() as u64, true)?;
        let host_offset = mapping.offset();
        sys::lock(&tables.order).write_cluster(host_offset, &bytes)?;
        tables.driver.commit_data_mapping(mapping)?;
        tables.file_size = tables.file_size.max(host_offset + bytes.len() as u64);
        tables.has_freed = run.place == Place::Compressed;
        self.clusters.set(cluster.start, Place::Data(host_offset));
        Ok(len)
    }

    /// Returns the cluster's length, or 0 if another request has changed the cluster first.
    fn set_zero_flag(&self, cluster: &Range<u64>, old: Place) -> io::Result<usize> {
        let mut tables = sys::lock(&self.tables);
        if !self.is_at(cluster.start, old) {
            return Ok(0);
        }
        if old == Place::Compressed {
            tables.is_dirty = true;
            tables.has_freed = true;
        } else {
            // The cluster's L2 table may not exist yet.
            self.begin_allocation(&mut tables)?;
        }
        tables.driver.ensure_zero_mapping(cluster.start, cluster.end - cluster.start)?;
        self.clusters.set(cluster.start, Place::Zeroes);
        Ok(at_most(cluster.end - cluster.start, usize::MAX))
    }

    fn begin_allocation(&self, tables: &mut Tables) -> io::Result<()> {
        self.image.check_not_shrunk(tables.file_size, &mut 0)?;
        if tables.has_freed {
            tables.commit()?;
        }
        tables.is_dirty = true;
        Ok(())
    }

    fn is_at(&self, offset: u64, place: Place) -> bool {
        self.lookup(offset, 1).is_some_and(|run| run.place == place)
    }

    /// The disk's last cluster may be short.
    fn cluster_around(&self, offset: u64) -> Range<u64> {
        let start = offset - offset % self.header.cluster_size;
        start..self.size().min(start + self.header.cluster_size)
    }
}

impl Tables {
    fn commit(&mut self) -> io::Result<()> {
        self.driver.flush()?;
        sys::lock(&self.order).commit()?;
        self.is_dirty = false;
        self.has_freed = false;
        Ok(())
    }
}

fn zeroes_for(cluster: &Range<u64>) -> Vec<u8> {
    vec![0; at_most(cluster.end - cluster.start, usize::MAX)]
}
