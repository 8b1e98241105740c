//! The files that the stacks work on: their root, and their data as it is and in an ext4 image.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise, statfs};
use turnstile_harness::program::make_ext4;
use turnstile_initramfs::CachedKernel;

use crate::functions::Functions;
use crate::root::Root;
use crate::settings::Settings;

/// The name of the file in the data directory, and at the top of the image.
pub const FILE: &str = "file";

/// On the emulated host, names the root that was made outside, where that is far quicker.
pub const ROOT_VARIABLE: &str = "TURNSTILE_STUDY_ROOT";

/// The directory is removed when this is dropped.
pub struct WorkDir<'a> {
    pub settings: &'a Settings,
    pub kernel: PathBuf,
    pub root: Root,
    pub functions: Functions,
    dir: PathBuf,
}

impl<'a> WorkDir<'a> {
    /// The caller makes the root, unless [`ROOT_VARIABLE`] names one.
    pub fn open(
        settings: &'a Settings,
        out: &Path,
        parent: Option<&Path>,
        needs_storage: bool,
    ) -> Result<Self> {
        let cached = || Some(CachedKernel::find().ok()?.image().into());
        let kernel = settings.kernel.clone().or_else(cached);
        let kernel = kernel.context("--kernel: none is given; `turnstile kernel` caches one")?;
        let default = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let parent = parent.unwrap_or(&default);
        let dir = make_dir(parent, out, needs_storage);
        let dir = dir.with_context(|| format!("--work-dir {}", parent.display()))?;
        log::debug!("the study works in {}", dir.display());

        let functions = Functions::find(settings)?;
        let root = Root::at(env::var_os(ROOT_VARIABLE).map_or(dir.clone(), PathBuf::from));
        Ok(Self { settings, kernel, root, functions, dir })
    }

    /// Copies a root that was made outside the emulated host into this directory.
    pub fn take_root(&mut self) -> Result<()> {
        if let Some(outside) = env::var_os(ROOT_VARIABLE) {
            crate::instruction_clock::copy_contents(outside.as_ref(), &self.dir)?;
            self.root = Root::at(self.dir.clone());
        }
        Ok(())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The upper layer of an overlay on the root, so that the file is never copied up.
    pub fn upper_layer(&self) -> PathBuf {
        self.dir.join("upper")
    }

    pub fn data(&self) -> PathBuf {
        self.upper_layer().join("mnt")
    }

    pub fn image(&self) -> PathBuf {
        self.dir.join("data.ext4")
    }

    /// Has the data be one [`FILE`], which is not in the host's page cache. All else stays there.
    pub fn provide_cold_file(&self, mib: u64) -> Result<()> {
        let path = self.data().join(FILE);
        if !path.metadata().is_ok_and(|it| it.len() == mib << 20) || !self.image().exists() {
            self.clear_data()?;
            write_noise(&path, mib << 20)?;
            self.pack_data(mib * 9 / 8 + 32)?;
        }
        for path in [path, self.image()] {
            let file = File::open(path)?;
            file.sync_all()?;
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }

    /// Has the data be empty, with this much room.
    pub fn provide_room(&self, mib: u64) -> Result<()> {
        self.clear_data()?;
        self.pack_data(mib)
    }

    fn clear_data(&self) -> Result<()> {
        if self.image().exists() {
            fs::remove_file(self.image())?;
        }
        if self.data().exists() {
            fs::remove_dir_all(self.data())?;
        }
        Ok(fs::create_dir_all(self.data())?)
    }

    fn pack_data(&self, mib: u64) -> Result<()> {
        // Left for later, the guest would zero these during a trial.
        let flags = ["-N", "256", "-E", "lazy_itable_init=0,lazy_journal_init=0"];
        // An image that exists is taken for whole.
        let draft = self.image().with_extension("new");
        make_ext4(&self.data(), &draft, mib.next_multiple_of(2), &flags)?;
        Ok(fs::rename(draft, self.image())?)
    }
}

impl Drop for WorkDir<'_> {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.dir) {
            log::warn!("cannot remove {}: {error}", self.dir.display());
        }
    }
}

/// Fills a file with random bytes, since zeroes would become holes.
pub fn write_noise(path: &Path, bytes: u64) -> Result<()> {
    let mut chunk = vec![0; 1 << 20];
    File::open("/dev/urandom")?.read_exact(&mut chunk)?;
    let mut file = File::create(path)?;
    for _ in 0..bytes.div_ceil(1 << 20) {
        file.write_all(&chunk)?;
    }
    Ok(file.set_len(bytes)?)
}

/// The name follows from `out`, so that a study which resumes there removes what a killed one left.
fn make_dir(parent: &Path, out: &Path, needs_storage: bool) -> Result<PathBuf> {
    let is_in_memory = statfs(parent)?.f_type == libc::TMPFS_MAGIC;
    ensure!(!(is_in_memory && needs_storage), "it is in memory, where no cache is cold");
    let out = out.metadata()?;
    let dir = parent.canonicalize()?.join(format!("turnstile-study-{}-{}", out.dev(), out.ino()));
    let is_plain = |path: &str| !path.contains([',', ':', '\'', '\\']);
    ensure!(dir.to_str().is_some_and(is_plain), "the stacks' flags cannot carry this name");
    if dir.symlink_metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw()) {
        fs::remove_dir_all(&dir)?;
    }
    DirBuilder::new().mode(0o700).create(&dir)?;
    Ok(dir)
}
