//! `--image`, and the flags that go with it.

use std::ffi::OsString;

use clap::Args;
use turnstile::{Disk, ImageDefaults, Pmem, VmBuilder};
use turnstile_image::Image;

use super::command::{CommandArgs, RUNNABLE};
use crate::failure::Failure;

/// Linux keeps a record of 64 bytes in its own memory for each page of pmem.
const PMEM_BYTES_PER_RAM_BYTE: u64 = 64;

/// The signals that images ask to be stopped with.
const STOP_SIGNALS: [(&str, i32); 10] = [
    ("HUP", libc::SIGHUP),
    ("INT", libc::SIGINT),
    ("QUIT", libc::SIGQUIT),
    ("KILL", libc::SIGKILL),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("TERM", libc::SIGTERM),
    ("WINCH", libc::SIGWINCH),
    ("PWR", libc::SIGPWR),
    ("RTMIN+3", 37),
];

#[derive(Clone, Debug, Args)]
pub struct ImageArgs {
    /// The root: a container image by its name in a registry, or an archive or OCI layout by its path
    #[arg(long, value_name = "NAME|PATH", group = RUNNABLE, conflicts_with_all = ["rootfs", "initrd"])]
    pub image: Option<OsString>,

    /// Run this in place of the image's entry point and command; an empty one leaves only COMMAND
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    entrypoint: Option<OsString>,

    /// Boot the image's guest afresh, and not from the snapshot of an earlier boot
    #[arg(long, requires = "image")]
    pub no_boot_cache: bool,

    /// The image, once it is in the store.
    #[arg(skip)]
    pub stored: Option<Image>,
}

impl ImageArgs {
    /// Makes `command` the one that Docker would run in `image`.
    pub fn take(&mut self, image: Image, command: &mut CommandArgs) -> Result<(), Failure> {
        let words = |words: &[String]| words.iter().map(OsString::from).collect::<Vec<_>>();
        match &self.entrypoint {
            Some(program) if program.is_empty() => {}
            Some(program) => command.complete(std::slice::from_ref(program), &[]),
            // This is how an image clears the entry point of its base.
            None if image.config.entrypoint == [""] => {
                command.complete(&[], &words(&image.config.cmd));
            }
            None => command.complete(&words(&image.config.entrypoint), &words(&image.config.cmd)),
        }
        if !command.is_given() {
            let name = self.image.as_deref().unwrap_or_default().display();
            let problem = "there is no entry point and no command; give a COMMAND after `--`";
            return Err(Failure::configuration(format!("--image {name}: {problem}")));
        }
        if let Some(name) = &image.config.stop_signal {
            command.stop_signal = parse_signal(name);
            if command.stop_signal.is_none() {
                log::warn!("the image's stop signal {name:?} is unknown, so it gets SIGTERM");
            }
        }
        self.stored = Some(image);
        Ok(())
    }

    /// Makes the image the root. On pmem all VMs share the host's one copy of it, but a disk must do
    /// where that would take over an eighth of the guest's memory, or rule passthrough out.
    pub fn add_to(&self, builder: VmBuilder, has_passthrough: bool) -> VmBuilder {
        let Some(Image { root, config, .. }) = &self.stored else { return builder };
        let defaults = ImageDefaults {
            env: config.env.clone(),
            workdir: config.workdir.clone(),
            user: config.user.clone(),
        };
        let max_record_bytes = (builder.config().memory_mib << 20) / 8;
        // If the file is gone, opening it says so.
        let bytes = root.metadata().map_or(0, |metadata| metadata.len());
        let builder = builder.container_image(defaults);
        if has_passthrough || bytes / PMEM_BYTES_PER_RAM_BYTE > max_record_bytes {
            builder.rootfs(Disk::new(root).read_only(true).known_raw(true))
        } else {
            builder.pmem(Pmem::new(root).read_only(true).known_raw(true))
        }
    }
}

fn parse_signal(text: &str) -> Option<i32> {
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    match STOP_SIGNALS.iter().find(|(known, _)| *known == name) {
        Some((_, number)) => Some(*number),
        None => name.parse().ok().filter(|number| (1..=64).contains(number)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_signal_is_a_name_or_a_number() {
        let parsed = ["SIGQUIT", "int", "SIGRTMIN+3", "10", "0", "SIGNAL"].map(parse_signal);
        assert_eq!(parsed, [Some(3), Some(2), Some(37), Some(10), None, None]);
    }
}
