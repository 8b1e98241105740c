//! The one image that every contender uses, and its state in the host's page cache.
//!
//! The bare guest's timed requests touch 256 MiB of it, and `mincore` confirms before and after
//! each trial that all of that is cached. Before a write trial every page is made dirty, and VMMs
//! are killed so that none syncs it. The file is created with 4 KiB writes, because a small write
//! into a large folio costs ext4 several times as much.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::param::page_size;
use rustix::process::{FlockType, fcntl_getlk};
use turnstile_bare::pattern::{self, SECTOR_BYTES};

/// The part that timed requests go to, which is always cached.
pub const HOT: Range<u64> = 0..256 << 20;
/// The part for the requests beside them.
pub const BESIDE: Range<u64> = HOT.end..2 * HOT.end;

const SECTOR: u64 = SECTOR_BYTES as u64;
const CHUNK_BYTES: u32 = 1 << 20;
const ATTEMPTS: u32 = 5;

pub struct Image {
    pub file: File,
    /// A file system sizes a folio by the write that creates it, and a small write costs several
    /// times more in a large folio.
    pub folio_bytes: u32,
}

impl Image {
    /// The image is empty until it is [populated](Self::populate).
    pub fn create(path: PathBuf, folio_bytes: u32) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        Ok(Self { file, folio_bytes })
    }

    pub fn populate(&self) -> io::Result<()> {
        self.fill(HOT, self.folio_bytes)?;
        self.fill(BESIDE, CHUNK_BYTES)
    }

    /// Leaves no page dirty, which also restarts the kernel's write-back timer.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// A killed VMM's io_uring keeps its lock for a moment, and not every VMM waits for that.
    pub fn wait_until_unlocked(&self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(5);
        while fcntl_getlk(&self.file, &FlockType::WriteLock.into())?.is_some() {
            ensure!(Instant::now() < deadline, "the image stays locked");
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Runs `trial` with the hot part cached. Some hosts reclaim pages with memory to spare, and a
    /// trial that loses any is repeated.
    pub fn while_cached<T>(&self, trial: impl Fn() -> Result<T>) -> Result<T> {
        for _ in 0..ATTEMPTS {
            if !self.is_hot_cached()? {
                self.rewrite_hot()?;
                self.sync()?;
            }
            let outcome = trial()?;
            if self.is_hot_cached()? {
                return Ok(outcome);
            }
        }
        bail!("the host does not keep the image in its page cache")
    }

    /// Runs `trial` with nothing cached, and drops the folios of whatever size that it brings in.
    pub fn while_cold<T>(&self, trial: impl Fn() -> Result<T>) -> Result<T> {
        self.evict(HOT.start)?;
        let outcome = trial();
        self.evict(HOT.start)?;
        outcome
    }

    /// Leaves every hot page dirty and with the tag 0, as writes find it in their steady state.
    pub fn rewrite_hot(&self) -> io::Result<()> {
        self.fill(HOT, self.folio_bytes)
    }

    /// Leaves the hot part clean, and the rest out of the cache.
    pub fn evict_beside(&self) -> io::Result<()> {
        self.evict(BESIDE.start)
    }

    /// Checks that the block at `offset` was written with `tag`.
    pub fn check_written(&self, offset: u64, bytes: u32, tag: u64) -> Result<()> {
        let mut block = vec![0; bytes as usize];
        self.file.read_exact_at(&mut block, offset)?;
        for (data, sector) in block.chunks(SECTOR_BYTES as usize).zip(offset / SECTOR..) {
            ensure!(pattern::tag(data, sector) == Some(tag), "a write to sector {sector} is lost");
        }
        Ok(())
    }

    fn evict(&self, start: u64) -> io::Result<()> {
        self.sync()?;
        Ok(fadvise(&self.file, start, None, Advice::DontNeed)?)
    }

    fn is_hot_cached(&self) -> Result<bool> {
        let bytes = usize::try_from(HOT.end)?;
        let mut pages = vec![0; bytes / page_size()];
        // SAFETY: the mapping is new, never accessed and removed again. `mincore` writes a byte for
        // each of its pages.
        let status = unsafe {
            let start = mmap(null_mut(), bytes, ProtFlags::READ, MapFlags::SHARED, &self.file, 0)?;
            let status = libc::mincore(start, bytes, pages.as_mut_ptr());
            munmap(start, bytes)?;
            status
        };
        ensure!(status == 0, "cannot tell what is cached: {}", io::Error::last_os_error());
        Ok(pages.iter().all(|page| page & 1 != 0))
    }

    fn fill(&self, range: Range<u64>, write_bytes: u32) -> io::Result<()> {
        let mut data = vec![0; write_bytes as usize];
        for offset in range.step_by(data.len()) {
            pattern::stamp(&mut data, offset / SECTOR, 0);
            self.file.write_all_at(&data, offset)?;
        }
        Ok(())
    }
}
