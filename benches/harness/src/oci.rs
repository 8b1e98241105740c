//! The configuration of a container, for runc and gVisor.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use crate::program::output_of;

/// Where a runtime looks in a bundle.
pub const CONFIG_FILE: &str = "config.json";

/// What the runtime's own `spec` writes, changed to run `args` in `root` without a terminal.
/// The caller writes it to [`CONFIG_FILE`].
pub fn config(runtime: &Path, bundle: &Path, root: &Path, args: &[&str]) -> Result<Value> {
    let defaults = bundle.join("defaults.json");
    if !defaults.exists() {
        fs::create_dir_all(bundle)?;
        output_of(Command::new(runtime).arg("spec").current_dir(bundle))?;
        fs::rename(bundle.join(CONFIG_FILE), &defaults)?;
    }
    let mut config: Value = serde_json::from_slice(&fs::read(defaults)?)?;
    config["root"]["path"] = json!(root.to_string_lossy());
    config["process"]["args"] = json!(args);
    config["process"]["terminal"] = json!(false);
    Ok(config)
}
