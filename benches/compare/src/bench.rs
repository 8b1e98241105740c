//! What all trials share: the guest, the image and the instruments.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::image::Image;
use crate::kvm_statistics::KvmStatistics;
use crate::linux::Linux;
use crate::options::Options;

/// The files of [`Bench::directory`]. VMMs run there, so that no comma in its name matters.
pub const BARE_GUEST: &str = "guest.elf";
pub const IMAGE: &str = "disk.img";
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
    /// The length of a trial's timed part.
    pub millis: u64,
    directory: TempDir,
    _awake: Option<File>,
}

impl Bench {
    pub fn new(options: &Options, uses_image: bool) -> Result<Self> {
        // Not the usual temporary directory, which is often a tmpfs.
        let parent = options.dir.clone().map_or_else(own_directory, Ok)?;
        let directory =
            tempfile::Builder::new()
                .prefix("turnstile-compare-")
                .tempdir_in(&parent)
                .with_context(|| format!("cannot write to {}; try `--dir`", parent.display()))?;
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
        Ok(Self {
            image,
            uses_image,
            linux: Linux::prepare(options, directory.path())?,
            kvm: KvmStatistics::open(),
            tsc_khz: turnstile_bare::tsc_khz(),
            millis: options.millis,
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
        kvm.exits(pid).map(Some)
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

/// The directory that holds this program.
pub fn own_directory() -> Result<PathBuf> {
    let mut path = env::current_exe().context("cannot find this program")?;
    path.pop();
    Ok(path)
}
