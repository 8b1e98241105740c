//! QEMU's own tool, as the judge of the qcow2 images that Turnstile writes.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::process::Process;

/// The status of a check that finds leaked clusters and nothing worse.
const ONLY_LEAKS: i32 = 3;

/// `qemu-img`, at work in one directory.
#[derive(Clone, Copy, Debug)]
pub struct QemuImg<'a>(pub &'a Path);

impl QemuImg<'_> {
    /// Runs it with the words of `args`. It must succeed, which a check with leaks does not.
    #[track_caller]
    pub fn run(self, args: &str) {
        Process::run(&mut self.command(args)).assert_code(0);
    }

    /// Checks an image that may have leaked clusters, but no other fault. Returns whether it has any.
    #[track_caller]
    pub fn has_leaks(self, image: &str) -> bool {
        let output = Process::run(&mut self.command(&format!("check -f qcow2 {image}")));
        let has_leaks = output.status.code() == Some(ONLY_LEAKS);
        if !has_leaks {
            output.assert_code(0);
        }
        has_leaks
    }

    /// The disk that a qcow2 image holds, with its backing files.
    #[track_caller]
    pub fn contents(self, image: &str) -> Vec<u8> {
        self.run(&format!("convert -f qcow2 -O raw {image} converted.raw"));
        fs::read(self.0.join("converted.raw")).expect("read the converted image")
    }

    fn command(self, args: &str) -> Command {
        let mut command = Command::new("qemu-img");
        command.current_dir(self.0).args(args.split_whitespace());
        command
    }
}
