//! A directory to share, beside a file that must stay out of reach.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use turnstile_fsd::{Options, Server};

use crate::guest::Guest;

pub struct Site(TempDir);

impl Site {
    /// The share starts with `file`, which holds `contents`. Its name is an awkward one.
    pub fn new() -> Self {
        let site = Self(TempDir::new().unwrap());
        fs::create_dir(site.share()).unwrap();
        fs::write(site.path("file"), "contents").unwrap();
        fs::write(site.outside().join("secret"), "secret").unwrap();
        site
    }

    pub fn outside(&self) -> &Path {
        self.0.path()
    }

    pub fn share(&self) -> PathBuf {
        self.outside().join("a share,=1")
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.share().join(name)
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn serve(&self) -> (Server, Guest) {
        self.serve_with(|_| ())
    }

    pub fn serve_with(&self, adjust: impl FnOnce(&mut Options)) -> (Server, Guest) {
        let mut options = Options::new(self.share());
        adjust(&mut options);
        let (server, stream) = Server::spawn(&options).unwrap();
        (server, Guest::new(stream))
    }

    /// Changes when anything beside the share does.
    pub fn surroundings(&self) -> Vec<String> {
        let share = self.share().display().to_string();
        snapshot(self.outside()).into_iter().filter(|line| !line.starts_with(&share)).collect()
    }
}

/// Changes when anything directly in `dir` does.
pub fn snapshot(dir: &Path) -> Vec<String> {
    let describe = |path: PathBuf| {
        let it = fs::symlink_metadata(&path).unwrap();
        let state = (it.mode(), it.uid(), it.nlink(), it.size(), it.ctime(), it.ctime_nsec());
        format!("{} {state:?}", path.display())
    };
    let mut lines: Vec<_> =
        fs::read_dir(dir).unwrap().map(|e| describe(e.unwrap().path())).collect();
    lines.sort();
    lines
}

pub fn descriptors(process: u32) -> usize {
    fs::read_dir(format!("/proc/{process}/fd")).unwrap().count()
}

/// A line of a process's or a thread's `status` file.
pub fn status(dir: impl AsRef<Path>, key: &str) -> String {
    let text = fs::read_to_string(dir.as_ref().join("status")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap().trim().into()
}

/// Waits for something that gives no sign.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let pause = || std::thread::sleep(std::time::Duration::from_millis(5));
    let outcome = (0..36_000).find_map(|_| attempt().ok_or_else(pause).ok());
    outcome.unwrap_or_else(|| panic!("gave up waiting until {what}"))
}
