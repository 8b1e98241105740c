//! An initramfs under construction.

use std::collections::HashSet;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use turnstile_init::layout;

use crate::cpio::{self, Node};
use crate::index::Index;
use crate::{Error, Modules, modules};

const INIT: &[u8] = include_bytes!(env!("TURNSTILE_INIT"));

/// An uncompressed initramfs, built in memory around Turnstile's PID 1.
///
/// If the archive holds a program named `/stage2`, PID 1 mounts `/dev`, `/proc` and `/sys`, loads the
/// modules and executes that program. Otherwise PID 1 goes on to mount a root disk.
///
/// Paths start at the archive's root, with or without a leading slash.
pub struct Archive {
    bytes: Vec<u8>,
    paths: HashSet<PathBuf>,
}

impl Archive {
    /// An archive whose PID 1 loads the modules in `names`, each after those that it depends on.
    /// A name that is built into the kernel or unknown is passed over.
    pub fn with_init(modules: Option<&Modules>, names: &[&str]) -> Result<Self, Error> {
        Self::with_lists(modules, &[(layout::BOOT_LIST, names)])
    }

    /// An archive with several named lists of modules, among which PID 1 chooses.
    pub(crate) fn with_lists(
        modules: Option<&Modules>,
        lists: &[(&str, &[&str])],
    ) -> Result<Self, Error> {
        let mut archive = Self { bytes: Vec::new(), paths: HashSet::new() };
        archive.file(layout::INIT, 0o755, INIT);
        // The kernel opens this as PID 1's standard streams, before anything is mounted.
        archive.add("/dev/console".as_ref(), 0o600, Node::CharDevice { major: 5, minor: 1 });
        if let Some(modules) = modules {
            let index = Index::read(modules.dir())?;
            for (list, names) in lists {
                archive.add_list(&index, list, names)?;
            }
        }
        Ok(archive)
    }

    /// Adds a file with the permissions in `mode`, and the directories above it.
    ///
    /// # Panics
    ///
    /// If the file has 4 GiB or more, which the format cannot hold.
    pub fn file(&mut self, path: impl AsRef<Path>, mode: u32, bytes: &[u8]) {
        self.add(path.as_ref(), mode, Node::File(bytes));
    }

    /// Adds a symbolic link at `path` that points to `target`, and the directories above it.
    pub fn symlink(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.add(path.as_ref(), 0o777, Node::Symlink(target.as_ref().as_os_str().as_bytes()));
    }

    /// The bytes to give the kernel as its initrd.
    pub fn finish(mut self) -> Vec<u8> {
        cpio::end(&mut self.bytes);
        self.bytes
    }

    fn add_list(&mut self, index: &Index, list: &str, names: &[&str]) -> Result<(), Error> {
        let mut lines = String::new();
        for module in index.load_order(names)? {
            let path = layout::module(&module.name);
            if !self.paths.contains(relative(path.as_ref())) {
                self.file(path, 0o644, &modules::read_uncompressed(&module.path)?);
            }
            lines.extend([&module.name, "\n"]);
        }
        log::debug!(
            "the initramfs's list `{list}` has the modules [{}]",
            lines.trim().replace('\n', " ")
        );
        self.file(layout::list(list), 0o644, lines.as_bytes());
        Ok(())
    }

    fn add(&mut self, path: &Path, permissions: u32, node: Node) {
        let path = relative(path);
        // The kernel silently drops an entry whose directory it has not seen.
        if let Some(parent) = path.parent()
            && !parent.as_os_str().is_empty()
            && !self.paths.contains(parent)
        {
            self.add(parent, 0o755, Node::Directory);
        }
        cpio::append(&mut self.bytes, path.as_os_str().as_bytes(), permissions, node);
        self.paths.insert(path.to_owned());
    }
}

impl fmt::Debug for Archive {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Archive").field("paths", &self.paths).finish_non_exhaustive()
    }
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::testing::{modules_dir, unpack};

    #[test]
    fn another_cpio_reads_back_what_was_added() {
        let mut archive = Archive::with_init(None, &["virtio_blk"]).unwrap();
        // Between them, these need every amount of padding.
        let names = ["a", "ab", "abc", "abcd"];
        for name in names {
            archive.file(format!("/deep/er/{name}"), 0o640, name.as_bytes());
        }
        archive.symlink("bin/link", "../deep/er/abc");

        let root = unpack(&archive.finish());
        let root = root.path();
        for name in names {
            let path = root.join("deep/er").join(name);
            assert_eq!(fs::read_to_string(&path).unwrap(), name);
            assert_eq!(path.metadata().unwrap().permissions().mode(), 0o100_640);
        }
        assert_eq!(fs::read_to_string(root.join("bin/link")).unwrap(), "abc");
        assert!(fs::read(root.join("init")).unwrap().starts_with(b"\x7fELF"));
        assert!(!root.join("modules").exists());
    }

    #[test]
    fn a_module_that_two_lists_need_is_packed_once() {
        let dir = modules_dir("a.ko: base.ko\nb.ko: base.ko\nbase.ko:\n");
        let lists: [(&str, &[&str]); 2] = [("first", &["a"]), ("second", &["b"])];
        let bytes = Archive::with_lists(Some(&Modules::at(dir.path())), &lists).unwrap().finish();

        let name = b"modules/base.ko";
        assert_eq!(bytes.windows(name.len()).filter(|window| window == name).count(), 1);
        let root = unpack(&bytes);
        let second = fs::read_to_string(root.path().join("modules/second.list")).unwrap();
        assert_eq!(second, "base\nb\n");
    }

    #[test]
    fn a_missing_module_is_named() {
        let dir = modules_dir("gone.ko:\n");
        fs::remove_file(dir.path().join("gone.ko")).unwrap();
        let error = Archive::with_init(Some(&Modules::at(dir.path())), &["gone"]).unwrap_err();
        assert!(error.to_string().contains("gone.ko: No such file"), "{error}");
    }
}
