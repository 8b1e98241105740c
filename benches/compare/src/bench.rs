//! What all trials share: the guest, the image and the instruments.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::clock::Clock;
use crate::image::Image;
use crate::kvm_statistics::KvmStatistics;
use crate::linux::Linux;
use crate::options::Options;
use crate::profile::Profiler;

/// The files of [`Bench::directory`]. VMMs run there, so that no comma in its name matters.
pub const BARE_GUEST: &str = "guest.elf";
pub const IMAGE: &str = "disk.img";
/// The image as qcow2, and an overlay on the raw one.
pub const QCOW2_IMAGE: &str = "disk.qcow2";
pub const OVERLAY: &str = "overlay.qcow2";
/// A directory with nothing but a hard link to the image, which is called [`SHARED_FILE`].
pub const SHARE: &str = "share";
pub const SHARED_FILE: &str = "image";

pub struct Bench {
    pub image: Image,
    /// Whether any experiment uses the image, which otherwise stays empty.
    pub uses_image: bool,
    pub linux: Option<Linux>,
    /// KVM's counters, or why they cannot be read.
    pub kvm: Result<KvmStatistics>,
    pub tsc_khz: u64,
    pub clock: Clock,
    /// The length of a trial's timed part.
    pub millis: u64,
    /// The number of files in a tree.
    pub files: usize,
    pub profiler: Option<Profiler>,
    directory: TempDir,
    _awake: Option<File>,
}

impl Bench {
    /// `directory` is empty, but for the files that [`guest_files`](crate::guest_files) makes.
    pub fn new(
        options: &Options,
        directory: TempDir,
        linux: Option<Linux>,
        uses_image: bool,
    ) -> Result<Self> {
        let path = |name| directory.path().join(name);
        fs::write(path(BARE_GUEST), turnstile_bare::ELF).context("cannot write the guest")?;
        let image = Image::create(path(IMAGE), options.folio_kib << 10)
            .context("cannot create the image")?;
        if uses_image {
            image.populate().context("cannot write the image")?;
        }
        fs::create_dir(path(SHARE)).context("cannot create the shared directory")?;
        fs::hard_link(path(IMAGE), path(SHARE).join(SHARED_FILE))
            .context("cannot share the image")?;
        let mut profiler = None;
        if options.profile {
            profiler = Some(Profiler::new(linux.as_ref().and_then(|it| it.release.as_deref()))?);
        }
        Ok(Self {
            image,
            uses_image,
            linux,
            kvm: KvmStatistics::open(),
            tsc_khz: turnstile_bare::tsc_khz(),
            clock: options.clock(),
            millis: options.millis,
            files: options.files,
            profiler,
            directory,
            _awake: if options.keep_awake { Some(keep_awake()?) } else { None },
        })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn linux(&self) -> Result<&Linux> {
        self.linux.as_ref().context("the load needs --kernel")
    }

    /// The exits so far of the VM that process `pid` runs, if this host counts them.
    pub fn exits(&self, pid: u32) -> Result<Option<u64>> {
        let Ok(kvm) = &self.kvm else { return Ok(None) };
        Ok(Some(kvm.counts(pid)?.exits))
    }

    /// The rate of `amount` in so many cycles of the time-stamp counter.
    pub fn per_second(&self, amount: f64, cycles: u64) -> f64 {
        amount * 1e6 / self.micros(cycles)
    }

    /// Converts cycles of the time-stamp counter.
    pub fn micros(&self, cycles: u64) -> f64 {
        cycles as f64 * 1e3 / self.tsc_khz as f64
    }
}

/// Has idle CPUs poll instead of halting, for as long as the file is open (Linux's
/// Documentation/power/pm_qos_interface.rst).
fn keep_awake() -> Result<File> {
    let request = File::options().write(true).open("/dev/cpu_dma_latency");
    request
        .and_then(|mut file| file.write_all(&0_i32.to_ne_bytes()).map(|()| file))
        .context("cannot write /dev/cpu_dma_latency; `--keep-awake` needs root")
}

/// Makes a directory for a run's files. The usual temporary directory is often a tmpfs.
pub fn make_directory(options: &Options) -> Result<TempDir> {
    let parent = options.dir.clone().map_or_else(own_directory, Ok)?;
    let directory = tempfile::Builder::new().prefix("turnstile-compare-").tempdir_in(&parent);
    directory.with_context(|| format!("cannot write to {}; try `--dir`", parent.display()))
}

/// The directory that holds this program.
pub fn own_directory() -> Result<PathBuf> {
    let mut path = env::current_exe().context("cannot find this program")?;
    path.pop();
    Ok(path)
}
