//! Packs the running executable, with the shared libraries it has loaded, into an initramfs.

use std::ffi::{CStr, c_int, c_void};
use std::fs;

use turnstile_initramfs::Archive;
use turnstile_sys::Context;

use crate::error::Error;
use crate::job::{PROGRAM, SUPERVISOR};

struct SharedObject {
    path: String,
    is_loader: bool,
}

/// Adds this executable under the names of both its roles, and all that it needs to start.
pub(crate) fn pack(archive: &mut Archive) -> Result<(), Error> {
    let executable = fs::read("/proc/self/exe").context("read /proc/self/exe")?;
    archive.file(SUPERVISOR, 0o755, &executable);
    archive.symlink(PROGRAM, SUPERVISOR);

    for SharedObject { path, is_loader } in shared_objects() {
        let contents = fs::read(&path).context(format!("read {path}"))?;
        if is_loader {
            archive.file(&path, 0o755, &contents);
        } else if let Some((_, name)) = path.rsplit_once('/') {
            // There is no ld.so.cache inside. Every loader searches one of these two directories.
            archive.file(format!("/usr/lib/{name}"), 0o755, &contents);
            archive.symlink(format!("/usr/lib64/{name}"), format!("../lib/{name}"));
        }
    }
    Ok(())
}

fn shared_objects() -> Vec<SharedObject> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the C library passes a valid description.
        let info = unsafe { &*info };
        // SAFETY: the description's name is a C string.
        let name = unsafe { CStr::from_ptr(info.dlpi_name) };
        // SAFETY: `getauxval` has no preconditions.
        let is_loader = info.dlpi_addr == unsafe { libc::getauxval(libc::AT_BASE) };
        // SAFETY: `out` is the vector below, which nothing else uses meanwhile.
        let objects = unsafe { &mut *out.cast::<Vec<SharedObject>>() };
        let path = name.to_string_lossy().into_owned();
        // The executable itself and the vDSO have no path.
        if path.contains('/') {
            objects.push(SharedObject { path, is_loader });
        }
        0
    }

    let mut objects = Vec::new();
    // SAFETY: `visit` is called only during this call, with the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut objects).cast()) };
    objects
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_and_the_c_library_are_told_apart() {
        let (loaders, libraries): (Vec<_>, Vec<_>) =
            shared_objects().into_iter().partition(|object| object.is_loader);
        assert_eq!(loaders.len(), 1);
        assert!(loaders[0].path.contains("ld-linux"));
        assert!(libraries.iter().any(|library| library.path.ends_with("/libc.so.6")));
    }
}
