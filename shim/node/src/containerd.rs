//! The node's containerd: the files of its configuration, and its restart.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use turnstile_sys::socket::{connect_now, peer_process};

use crate::files;
use crate::runtime_table::{self, ConfigFile};

const SOCKET: &str = "/run/containerd/containerd.sock";
const DEFAULT_CONFIG: &str = "/etc/containerd/config.toml";

/// Holds the ID of a containerd process that started before its configuration was changed. The file
/// outlives the pod, and not a reboot.
const STALE_PID: &str = "/run/turnstile-node.stale";

pub struct Containerd {
    pid: i32,
    config_path: PathBuf,
}

/// A change to one file of the configuration.
pub struct Edit {
    path: PathBuf,
    old_text: Option<String>,
    new_text: String,
}

impl Containerd {
    pub fn find() -> Result<Self> {
        let socket = connect_now(SOCKET.as_ref())
            .with_context(|| format!("Turnstile needs containerd, and none answers at {SOCKET}"))?;
        let pid = peer_process(&socket).context("containerd's process is not visible")?;
        let pid = pid.as_raw_pid();
        let command_line = fs::read_to_string(format!("/proc/{pid}/cmdline"))?;
        Ok(Self { pid, config_path: config_path_in(&command_line).into() })
    }

    pub fn config_path(&self) -> &Path {
        &self.config_path
    }

    /// The edit that adds the runtime, or `None` if the configuration has it.
    pub fn plan_runtime(&self, shim: &str) -> Result<Option<Edit>> {
        plan(&self.config_path, shim)
    }

    /// Makes the edit, and takes it back unless containerd then reads the runtime.
    pub fn add_runtime(&self, edit: &Edit, shim: &str) -> Result<()> {
        self.change(&edit.path, Some(&edit.new_text))?;
        let checked = self.check_runtime(shim);
        if checked.is_err() {
            self.change(&edit.path, edit.old_text.as_deref())?;
            fs::remove_file(STALE_PID)?;
        }
        checked.with_context(|| format!("cannot add the runtime to {}", edit.path.display()))
    }

    fn check_runtime(&self, shim: &str) -> Result<()> {
        let program = PathBuf::from(format!("/proc/{}/exe", self.pid));
        let config = self.config_path.as_os_str();
        let arguments = ["--config".as_ref(), config, "config".as_ref(), "dump".as_ref()];
        let merged = files::output_of(&program, &arguments)?;
        ensure!(merged.contains(shim), "another file of containerd's configuration overrides it");
        Ok(())
    }

    pub fn remove_runtime(&self, shim: &str) -> Result<()> {
        for (path, file) in load(&self.config_path)? {
            if file.has_runtime_of(shim) {
                self.change(&path, file.without_runtime()?.as_deref())?;
            }
        }
        Ok(())
    }

    fn change(&self, path: &Path, text: Option<&str>) -> Result<()> {
        log::info!("changing {}", path.display());
        files::write(STALE_PID.as_ref(), self.pid.to_string().as_bytes())?;
        match text {
            Some(text) => files::write(path, text.as_bytes()),
            None => {
                fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
            }
        }
    }

    /// Succeeds once containerd runs with its configuration as it stands. Pods outlive its restart.
    pub fn restart_if_stale(&self) -> Result<()> {
        let Some(stale_pid) = files::read(STALE_PID.as_ref())? else { return Ok(()) };
        if stale_pid == self.pid.to_string() {
            // This is the test of sd_booted(3).
            ensure!(
                Path::new("/run/systemd/system").is_dir(),
                "containerd's configuration has changed, and this node has no systemd: \
                 restart containerd by hand"
            );
            log::info!("restarting containerd");
            files::output_of("systemctl".as_ref(), &["restart".as_ref(), "containerd".as_ref()])?;
        }
        Ok(fs::remove_file(STALE_PID)?)
    }

    /// Like [`restart_if_stale`](Self::restart_if_stale), but keeps no note for a later attempt.
    pub fn restart_for_the_last_time(&self) -> Result<()> {
        let restarted = self.restart_if_stale();
        if restarted.is_err() {
            fs::remove_file(STALE_PID)?;
        }
        restarted.context("Turnstile's files are removed")
    }
}

fn config_path_in(command_line: &str) -> &str {
    let mut words = command_line.split('\0');
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some(("--config" | "-c", path)) => return path,
            None if matches!(word, "--config" | "-c") => return words.next().unwrap_or_default(),
            _ => {}
        }
    }
    DEFAULT_CONFIG
}

fn plan(config_path: &Path, shim: &str) -> Result<Option<Edit>> {
    let loaded = load(config_path)?;
    // In containerd 1, the last file that has the CRI plug-in's table replaces all earlier ones.
    let last_with_cri = loaded.iter().rfind(|(_, file)| file.configures_cri());
    let Some((path, file)) = last_with_cri.or(loaded.first()) else {
        let new_text = runtime_table::new_file(shim)?;
        return Ok(Some(Edit { path: config_path.into(), old_text: None, new_text }));
    };
    if file.has_runtime_of(shim) {
        return Ok(None);
    }
    let new_text = file.with_runtime(shim).with_context(|| path.display().to_string())?;
    Ok(Some(Edit { path: path.clone(), old_text: Some(file.text().into()), new_text }))
}

/// The file at `config_path` and all that it imports, in the order in which containerd reads them.
fn load(config_path: &Path) -> Result<Vec<(PathBuf, ConfigFile)>> {
    let mut loaded: Vec<(PathBuf, ConfigFile)> = Vec::new();
    let mut pending = VecDeque::from([config_path.to_owned()]);
    while let Some(path) = pending.pop_front() {
        let identity = path.canonicalize().ok();
        if loaded.iter().any(|(other, _)| other.canonicalize().ok() == identity) {
            continue;
        }
        let Some(text) = files::read(&path)? else { continue };
        let root = loaded.first().map(|(_, root)| root);
        let file = ConfigFile::parse(text, root).with_context(|| path.display().to_string())?;
        for import in file.imports() {
            pending.extend(expand(&path.with_file_name(import))?);
        }
        loaded.push((path, file));
    }
    Ok(loaded)
}

/// The files that an import names. Its last part may have one `*`.
fn expand(import: &Path) -> Result<Vec<PathBuf>> {
    let parts = import.parent().zip(import.file_name().and_then(|name| name.to_str()));
    let (directory, name) = parts.ok_or_else(|| anyhow!("{} is no file", import.display()))?;
    let Some((start, end)) = name.split_once('*') else { return Ok(vec![import.into()]) };
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten() {
        let name = entry?.file_name();
        if name.to_string_lossy().strip_prefix(start).is_some_and(|rest| rest.ends_with(end)) {
            paths.push(directory.join(name));
        }
    }
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_may_name_the_configuration() {
        assert_eq!(config_path_in("containerd\0--log-level=debug\0"), DEFAULT_CONFIG);
        assert_eq!(config_path_in("containerd\0-c\0/a\0"), "/a");
        assert_eq!(config_path_in("containerd\0--config=/b\0"), "/b");
    }

    #[test]
    fn the_runtime_goes_where_no_import_overrides_it() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| files::write(&dir.path().join(name), text.as_bytes());
        let config = dir.path().join("config.toml");
        let edit = || plan(&config, "/shim").unwrap().unwrap();
        assert_eq!((edit().path, edit().old_text), (config.clone(), None));

        write("config.toml", "version = 2\nimports = ['config.toml', 'conf.d/*.toml']").unwrap();
        assert_eq!(edit().path, config);
        for name in ["conf.d/a.toml", "conf.d/b.toml", "conf.d/c.toml.off"] {
            write(name, "[plugins.'io.containerd.grpc.v1.cri']").unwrap();
        }
        write("conf.d/d.toml", "oom_score = 1").unwrap();
        assert_eq!(edit().path, dir.path().join("conf.d/b.toml"));

        write("conf.d/b.toml", &edit().new_text).unwrap();
        assert!(plan(&config, "/shim").unwrap().is_none());
    }
}
