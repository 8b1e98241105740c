//! Finds a kernel's modules on the host, and reads them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::index::{self, Index};
use crate::{Error, cache_dir};

/// The directory that holds one kernel's modules and their `modules.dep`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Modules {
    dir: PathBuf,
}

impl Modules {
    /// Looks for `lib/modules/RELEASE` beside the kernel and in the directory above it, then in
    /// the distribution kernel in the cache, then among the host's own modules.
    ///
    /// Modules run in the guest's kernel, so they must be root's, this user's or the kernel's owner's.
    pub fn find(kernel_path: &Path, release: &str) -> Option<Self> {
        // A link to a kernel may have the modules near either of its ends.
        let kernel_paths = [std::path::absolute(kernel_path), kernel_path.canonicalize()];
        let near_kernel =
            kernel_paths.iter().flatten().flat_map(|path| path.ancestors().skip(1).take(2));
        let owner = |path: &Path| path.metadata().ok().map(|metadata| metadata.uid());
        let trusted = [Some(0), owner("/proc/self".as_ref()), owner(kernel_path)];
        let host = Path::new("/");
        let cached = cache_dir().map(|cache| cache.join("distribution"));
        let dir = near_kernel
            .filter(|prefix| *prefix != host)
            .chain(cached.as_deref())
            .chain([host])
            .flat_map(|prefix| ["lib", "usr/lib"].map(|lib| prefix.join(lib)))
            .map(|lib| lib.join("modules").join(release))
            .find(|dir| {
                owner(&dir.join("modules.dep")).is_some_and(|it| trusted.contains(&Some(it)))
            });
        match &dir {
            Some(dir) => log::debug!("the modules of kernel {release} are in {}", dir.display()),
            None => log::debug!("found no modules for kernel {release}"),
        }
        dir.map(|dir| Self { dir })
    }

    /// The modules in `dir`, such as `/lib/modules/6.12.0`.
    pub fn at(dir: &Path) -> Self {
        Self { dir: dir.to_owned() }
    }

    /// The directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The name and the image of each module that drives a device with `modalias`, after those that it depends
    /// on. Modules in `loaded` are left out.
    pub fn read_drivers(
        &self,
        modalias: &str,
        loaded: &BTreeSet<String>,
    ) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let drivers = index::drivers(&self.dir, &[modalias])?;
        let drivers: Vec<_> = drivers.iter().map(String::as_str).collect();
        let order = Index::read(&self.dir)?.load_order(&drivers)?;
        let missing = order.into_iter().filter(|module| !loaded.contains(&module.name));
        missing.map(|module| Ok((module.name, read_uncompressed(&module.path)?))).collect()
    }
}

/// Reads a module as any kernel loads it: many that compress theirs cannot decompress them.
pub(crate) fn read_uncompressed(path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path)
        .and_then(|bytes| decompress(path.extension().and_then(OsStr::to_str), bytes))
        .map_err(|cause| Error::Module { path: path.to_owned(), cause })
}

fn decompress(extension: Option<&str>, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    let mut input = bytes.as_slice();
    let mut module = Vec::new();
    match extension {
        Some("xz") => lzma_rs::xz_decompress(&mut input, &mut module).map_err(io::Error::other)?,
        Some("zst") => {
            let decoder = ruzstd::decoding::StreamingDecoder::new(input);
            decoder.map_err(io::Error::other)?.read_to_end(&mut module)?;
        }
        Some("gz") => {
            flate2::bufread::GzDecoder::new(input).read_to_end(&mut module)?;
        }
        _ => return Ok(bytes),
    }
    Ok(module)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::process::Command;

    use tempfile::tempdir;

    use super::*;

    const RELEASE: &str = "0.1-test";

    fn install(lib: &Path) -> Modules {
        let dir = lib.join("modules").join(RELEASE);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("modules.dep"), "").unwrap();
        Modules::at(&dir)
    }

    #[test]
    fn the_modules_nearest_the_kernel_win() {
        let root = tempdir().unwrap();
        let kernel = root.path().join("boot/vmlinuz");
        assert_eq!(Modules::find(&kernel, RELEASE), None);
        let above = install(&root.path().join("usr/lib"));
        assert_eq!(Modules::find(&kernel, RELEASE), Some(above));
        let beside = install(&root.path().join("boot/lib"));
        assert_eq!(Modules::find(&kernel, RELEASE), Some(beside));
        assert_eq!(Modules::find(&kernel, "0.2-test"), None);
        assert_eq!(Modules::find(&root.path().join("far/below/vmlinuz"), RELEASE), None);
    }

    #[test]
    fn a_link_to_a_kernel_is_followed() {
        let package = tempdir().unwrap();
        let elsewhere = tempdir().unwrap();
        let package = package.path().canonicalize().unwrap();
        let modules = install(&package.join("lib"));
        fs::write(package.join("vmlinuz"), "").unwrap();
        let link = elsewhere.path().join("kernel");
        symlink(package.join("vmlinuz"), &link).unwrap();
        assert_eq!(Modules::find(&link, RELEASE), Some(modules));
    }

    #[test]
    fn each_compression_is_undone_and_truncation_is_noticed() {
        let dir = tempdir().unwrap();
        let plain = dir.path().join("module.ko");
        let contents: Vec<u8> = (0..20_000_u32).flat_map(u32::to_le_bytes).collect();
        fs::write(&plain, &contents).unwrap();
        assert_eq!(read_uncompressed(&plain).unwrap(), contents);

        for (tool, extension) in [("xz", "xz"), ("zstd", "zst"), ("gzip", "gz")] {
            let packed = Command::new(tool).arg("-c").arg(&plain).output().expect(tool).stdout;
            let path = plain.with_added_extension(extension);
            fs::write(&path, &packed).unwrap();
            assert_eq!(read_uncompressed(&path).unwrap(), contents, "{tool}");
            fs::write(&path, &packed[..packed.len() / 2]).unwrap();
            assert!(read_uncompressed(&path).is_err(), "{tool}");
        }
    }
}
