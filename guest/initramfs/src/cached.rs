//! Finds the kernel that `turnstile kernel` cached.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Modules, cache_dir};

/// The distribution kernel that `turnstile kernel` unpacked into the cache.
#[derive(Clone, Debug)]
pub struct CachedKernel {
    image: PathBuf,
    modules: Modules,
}

impl CachedKernel {
    /// The newest kernel in the cache, or else the directory that has none.
    pub fn find() -> Result<Self, PathBuf> {
        let dir = cache_dir().unwrap_or_default().join("distribution");
        Self::newest_in(&dir).ok_or(dir)
    }

    /// The file to boot.
    pub fn image(&self) -> &Path {
        &self.image
    }

    /// The kernel's modules.
    pub fn modules(&self) -> &Modules {
        &self.modules
    }

    fn newest_in(dir: &Path) -> Option<Self> {
        let releases = fs::read_dir(dir.join("lib/modules")).ok()?.flatten();
        let kernels = releases.filter_map(|modules| {
            let release = modules.file_name().into_string().ok()?;
            // Decompression takes time, so the plain ELF comes first.
            let images =
                ["vmlinux", "vmlinuz"].map(|name| dir.join(format!("boot/{name}-{release}")));
            let image = images.into_iter().find(|image| image.is_file())?;
            Some((version(&release), Self { image, modules: Modules::at(&modules.path()) }))
        });
        kernels.max_by(|(a, _), (b, _)| a.cmp(b)).map(|(_, kernel)| kernel)
    }
}

fn version(release: &str) -> Vec<u32> {
    release.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_complete_kernel_is_chosen_uncompressed_if_possible() {
        let cache = tempfile::tempdir().unwrap();
        let dir = cache.path();
        let chosen = || CachedKernel::newest_in(dir).map(|kernel| kernel.image);
        let add_image = |name| {
            let image = dir.join("boot").join(name);
            fs::write(&image, "").unwrap();
            Some(image)
        };
        for subdir in ["boot", "lib/modules/6.9.1", "lib/modules/6.12.3", "lib/modules/7.0.0"] {
            fs::create_dir_all(dir.join(subdir)).unwrap();
        }
        assert_eq!(chosen(), None);

        add_image("vmlinux-6.9.1");
        add_image("vmlinux-8.0.0");
        assert_eq!(add_image("vmlinuz-6.12.3"), chosen());
        assert_eq!(add_image("vmlinux-6.12.3"), chosen());
    }
}
