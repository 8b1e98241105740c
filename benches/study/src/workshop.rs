//! The files that the stacks work on: their root, and their data as it is and in an ext4 image.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise, statfs};
use turnstile_initramfs::CachedKernel;

use crate::root::{self, Root};
use crate::settings::{Settings, without_repeats};

/// In the data directory, and at the top of the image.
pub const FILE: &str = "file";

/// On the emulated host, names the root that was made outside, where that is far quicker.
pub const ROOT_VARIABLE: &str = "TURNSTILE_STUDY_ROOT";

/// Over all that the studies put there.
const ROOT_MIB: u64 = 1024;

/// Its directory goes when this is dropped.
pub struct Workshop<'a> {
    pub settings: &'a Settings,
    pub kernel: PathBuf,
    pub root: Root,
    /// The user's, or else the emulated host's.
    pub devices: Vec<String>,
    dir: PathBuf,
}

impl<'a> Workshop<'a> {
    pub fn open(settings: &'a Settings, out: &Path, parent: Option<&Path>) -> Result<Self> {
        let cached = || Some(CachedKernel::find().ok()?.image().into());
        let kernel = settings.kernel.clone().or_else(cached);
        let kernel = kernel.context("--kernel: none is given; `turnstile kernel` caches one")?;
        let usual = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let parent = parent.unwrap_or(&usual);
        let dir = make_dir(settings, parent, out);
        let dir = dir.with_context(|| format!("--work-dir {}", parent.display()))?;

        let given = env::var_os(ROOT_VARIABLE).map(PathBuf::from);
        let devices = match &settings.devices[..] {
            [] => turnstile_lab::virtual_functions(),
            named => named.to_vec(),
        };
        let root = Root::at(given.clone().unwrap_or(dir.clone()));
        let workshop = Self { settings, kernel, root, devices, dir };
        if given.is_none() {
            workshop.make_root().context("cannot make the sandboxes' root")?;
        }
        Ok(workshop)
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

    pub fn versions(&self) -> Vec<(String, String)> {
        let kernel = self.kernel.file_name().map(|name| name.display().to_string());
        let programs = self.settings.experiments().flat_map(|it| it.programs).collect();
        let programs = without_repeats(programs).into_iter().map(|it| (it.name, it.version().ok()));
        let versions = programs.chain([("guest kernel", kernel), ("storage", self.storage())]);
        versions.filter_map(|(name, version)| Some((name.into(), version?))).collect()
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

    fn clear_data(&self) -> io::Result<()> {
        let _ = (fs::remove_file(self.image()), fs::remove_dir_all(self.data()));
        fs::create_dir_all(self.data())
    }

    fn pack_data(&self, mib: u64) -> Result<()> {
        // Left for later, the guest would zero these during a trial.
        let flags = ["-N", "256", "-E", "lazy_itable_init=0,lazy_journal_init=0"];
        let packed = root::make_image(&self.data(), &self.image(), mib.next_multiple_of(2), &flags);
        packed.inspect_err(|_| drop(fs::remove_file(self.image())))
    }

    fn make_root(&self) -> Result<()> {
        let possible = || self.settings.experiments().filter(|it| it.find_programs().is_ok());
        let programs = without_repeats(possible().flat_map(|it| it.programs).copied().collect());
        let root = Root::gather(self.dir.clone(), &programs)?;
        possible().try_for_each(|it| (it.make_inputs)(&root, self.settings.size))?;
        root.pack(ROOT_MIB)
    }

    fn storage(&self) -> Option<String> {
        let (parent, mounts) = (self.dir.parent()?, fs::read_to_string("/proc/self/mounts").ok()?);
        let mounts = mounts
            .lines()
            .filter_map(|line| line.split(' ').collect::<Vec<_>>().first_chunk().copied());
        let holding = mounts.filter(|[_, place, _]| parent.starts_with(place));
        let [_, _, kind] = holding.max_by_key(|[_, place, _]| place.len())?;
        Some(format!("{kind} at {}", parent.display()))
    }
}

impl Drop for Workshop<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// Zeroes would become holes.
pub fn write_noise(path: &Path, bytes: u64) -> Result<()> {
    let (mut chunk, mut file) = (vec![0; 1 << 20], File::create(path)?);
    File::open("/dev/urandom")?.read_exact(&mut chunk)?;
    (0..bytes.div_ceil(1 << 20)).try_for_each(|_| file.write_all(&chunk))?;
    Ok(file.set_len(bytes)?)
}

/// Its name follows from `out`, so that a study which resumes there removes what a killed one left.
fn make_dir(settings: &Settings, parent: &Path, out: &Path) -> Result<PathBuf> {
    let is_in_memory = statfs(parent)?.f_type == libc::TMPFS_MAGIC;
    let needs_storage = settings.experiments().any(|it| it.measures_storage);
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
