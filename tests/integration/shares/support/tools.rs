//! Lends the host's programs to a guest.

use std::fs;
use std::path::Path;

use super::{Dir, mount};
use crate::guests::{Guest, Vm, run, tool};

/// Programs and their libraries, which the guest finds in `/tmp/tools`.
pub struct Tools(pub Dir);

impl Tools {
    pub fn new(program: &Path) -> Self {
        let tools = Self(Dir::new());
        tools.add(program);
        tools
    }

    /// Programs by their names on this host's `PATH`.
    pub fn installed(names: &[&str]) -> Self {
        let tools = Self(Dir::new());
        for path in run(tool("which").args(names)).lines() {
            tools.add(Path::new(path));
        }
        tools
    }

    fn add(&self, program: &Path) {
        let libraries = run(tool("ldd").arg(program));
        let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
        for file in libraries.map(Path::new).chain([program]) {
            fs::copy(file, self.0.path().join(file.file_name().unwrap())).unwrap();
        }
    }

    #[track_caller]
    pub fn boot(&self, vm: Vm) -> Guest {
        let mut guest = vm.flag("--share", self.0.share("tools", ",ro,cache=always")).boot();
        mount(&mut guest, "tools", "ro");
        guest.run("export LD_LIBRARY_PATH=/tmp/tools PATH=$PATH:/tmp/tools");
        guest
    }
}
