//! What all trials share: the guest, the image and the instruments.

use std::fs::File;
use std::io::Write;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::image::Image;
use crate::linux::Linux;
use crate::options::Options;
use crate::probe::KvmStatistics;
use crate::suite::Experiment;

/// The image's name in the shared directory.
pub const SHARED_FILE: &str = "image";

pub struct Bench {
    pub kernel: PathBuf,
    pub image: Image,
    /// A directory with nothing but a hard link to the image.
    pub share: PathBuf,
    /// Whether any experiment uses the image, which otherwise stays empty.
    pub uses_image: bool,
    /// With `--kernel`.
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
    pub fn new(options: &Options, experiments: &[Box<dyn Experiment>]) -> Result<Self> {
        // Not the usual temporary directory, which is often a tmpfs.
        let parent = options.dir.clone().map_or_else(own_directory, Ok)?;
        let directory =
            tempfile::Builder::new()
                .prefix("turnstile-compare-")
                .tempdir_in(&parent)
                .with_context(|| format!("cannot write to {}; try `--dir`", parent.display()))?;
        let kernel = directory.path().join("guest.elf");
        fs::write(&kernel, turnstile_bare::ELF).context("cannot write the guest")?;
        let image = Image::create(directory.path().join("disk.img"), options.folio_kib << 10)
            .context("cannot create the image")?;
        let uses_image = experiments.iter().any(|it| it.uses_image());
        if uses_image {
            image.populate().context("cannot write the image")?;
        }
        let linux = Linux::prepare(options, directory.path())?;
        let share = path::absolute(directory.path().join("share"))?;
        fs::create_dir(&share)
            .and_then(|()| fs::hard_link(&image.path, share.join(SHARED_FILE)))
            .context("cannot create the shared directory")?;
        let (kvm, tsc_khz) = (KvmStatistics::open(), turnstile_bare::tsc_khz());
        let _awake = options.keep_awake.then(keep_awake).transpose()?;
        let millis = options.millis;
        Ok(Self {
            _awake,
            kernel,
            image,
            share,
            uses_image,
            linux,
            kvm,
            tsc_khz,
            millis,
            directory,
        })
    }

    /// Where VMMs run, and where their configuration files go.
    pub fn directory(&self) -> &Path {
        self.directory.path()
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
