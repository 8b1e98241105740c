//! A tree of small files, like a source tree.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::task::NEW_BYTE;

const FILES_PER_DIRECTORY: usize = 100;
const CONTENTS: [u8; 1000] = [NEW_BYTE; _];

pub fn make(root: &Path, files: usize) -> Result<()> {
    for index in 0..files {
        let directory = root.join(format!("directory-{}", index / FILES_PER_DIRECTORY));
        if index % FILES_PER_DIRECTORY == 0 {
            fs::create_dir_all(&directory)?;
        }
        fs::write(directory.join(format!("file-{index}")), CONTENTS)?;
    }
    Ok(())
}

/// Reads each directory and each file's size, and fails unless the tree is whole.
pub fn walk(root: &Path, files: usize) -> Result<()> {
    let mut found = 0;
    for directory in fs::read_dir(root)? {
        for file in fs::read_dir(directory?.path())? {
            if file?.metadata()?.len() == CONTENTS.len() as u64 {
                found += 1;
            }
        }
    }
    ensure!(found == files, "{} has {found} whole files of {files}", root.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_notices_a_short_file() {
        let root = tempfile::tempdir().unwrap();
        make(root.path(), 150).unwrap();
        walk(root.path(), 150).unwrap();
        fs::write(root.path().join("directory-1/file-149"), "short").unwrap();
        assert!(walk(root.path(), 150).unwrap_err().to_string().contains("149 whole files"));
    }
}
