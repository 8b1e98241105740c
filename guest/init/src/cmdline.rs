//! The parameters on the kernel's command line that concern PID 1.

use std::mem;

/// The parameters. Where one repeats, the last one holds, as in the kernel.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Cmdline {
    pub root: Option<String>,
    pub root_type: Option<String>,
    pub root_flags: Option<String>,
    pub writable: bool,
    pub init: Option<String>,
    /// `pci` or `mmio`: where the monitor has put the virtio devices.
    pub transport: Option<String>,
}

impl Cmdline {
    pub fn parse(text: &str) -> Self {
        let mut cmdline = Self::default();
        for word in words(text).into_iter().take_while(|word| word != "--") {
            let (key, value) = match word.split_once('=') {
                Some((key, value)) => (key, Some(value.to_owned())),
                None => (word.as_str(), None),
            };
            match key {
                "root" => cmdline.root = value,
                "rootfstype" => cmdline.root_type = value,
                "rootflags" => cmdline.root_flags = value,
                "ro" | "rw" if value.is_none() => cmdline.writable = key == "rw",
                "init" => cmdline.init = value,
                "turnstile.transport" => cmdline.transport = value,
                _ => {}
            }
        }
        cmdline
    }

    /// Whether Turnstile has booted this guest, since only Turnstile names the transport.
    ///
    /// Studies boot the same initramfs under other monitors, where Turnstile's I/O ports must be
    /// left alone: a device may be there, and under QEMU on the emulated host any access kills the
    /// process.
    pub fn is_turnstile(&self) -> bool {
        self.transport.is_some()
    }
}

/// Splits at white space outside double quotes, and drops the quotes.
fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut quoted = false;
    for character in text.trim_end().chars() {
        match character {
            '"' => quoted = !quoted,
            _ if character.is_ascii_whitespace() && !quoted => words.push(mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.push(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_a_repeated_parameter_holds() {
        let cmdline = Cmdline::parse("root=/dev/vda rw  rootflags=commit=9 root=/dev/vdb2 ro\n");
        assert_eq!(cmdline.root.as_deref(), Some("/dev/vdb2"));
        assert_eq!(cmdline.root_flags.as_deref(), Some("commit=9"));
        assert!(!cmdline.writable);
    }

    #[test]
    fn quoted_text_and_the_arguments_of_init_are_not_parameters() {
        let cmdline = Cmdline::parse(r#"note="a rw -- b" init="/my init" -- root=/dev/vdb rw"#);
        assert_eq!(cmdline, Cmdline { init: Some("/my init".into()), ..Cmdline::default() });
    }
}
