//! The guest's root: this executable, the host's OCI runtime and modprobe, and what they need.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::directory::{Entry, PodDirectory, Tree};
use crate::guest::{self, MODPROBE};
use crate::spec::Bind;

pub fn install(directory: &Arc<PodDirectory>, runtime: &Path) -> Result<Vec<Entry>> {
    let mut programs =
        vec![(guest::EXECUTABLE, Path::new("/proc/self/exe")), (guest::RUNTIME, runtime)];
    // Without modprobe, what needs a module fails in the container as on a kernel that lacks the
    // module.
    if Path::new(MODPROBE).exists() {
        programs.push((MODPROBE, Path::new(MODPROBE)));
    }
    let mut sources = BTreeMap::<PathBuf, PathBuf>::new();
    for (place, program) in programs {
        let libraries = libraries(program).with_context(|| {
            format!("cannot run {}; install crun, or set `runtime` in shim.toml", program.display())
        })?;
        sources.extend(libraries.into_iter().map(|library| (library.clone(), library)));
        sources.insert(place.into(), program.into());
    }
    sources.into_iter().map(|(place, source)| bind_read_only(directory, &place, source)).collect()
}

/// Lets the guest's kernel load what a container needs, such as netfilter for an init container's
/// rules. `modules` is named after the kernel's release.
pub fn install_modules(directory: &Arc<PodDirectory>, modules: &Path) -> Result<Vec<Entry>> {
    let release = modules.file_name().context("the kernel's modules have no release")?;
    let places = guest::MODULES.map(|dir| Path::new(dir).join(release));
    places.iter().map(|place| bind_read_only(directory, place, modules.into())).collect()
}

fn bind_read_only(directory: &Arc<PodDirectory>, place: &Path, source: PathBuf) -> Result<Entry> {
    let bind = Bind { source, is_recursive: false, is_read_only: true, is_read_only_below: true };
    let attached = Tree::copy(&bind).and_then(|tree| directory.attach(place, tree));
    attached.with_context(|| format!("cannot give the guest {}", bind.source.display()))
}

/// Asks the loader, as `ldd` does. A static program prints its version instead, which has no path.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let output =
        Command::new(program).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let paths =
        text.lines().filter_map(|line| line.rsplit_once(" (0x")?.0.split_whitespace().last());
    Ok(paths.filter(|path| path.starts_with('/')).map(PathBuf::from).collect())
}
