//! A bare-metal guest for tests and benchmarks, and the means to drive it.
//!
//! The guest boots on any VMM that loads a PVH or Linux ELF. It does its work in ring 3, so it
//! runs at full speed even on a software hypervisor that interprets ring 0. It follows a script
//! of [`Step`]s from its kernel command line, and prints [`Line`]s on COM1.
//!
//! ```
//! use turnstile_bare::step::Request;
//! use turnstile_bare::{Line, Step, command_line, lines};
//!
//! let script = [Step::Request(Request::read(8, 512)), Step::Identify];
//! assert_eq!(command_line(&script), "bare=request,sector=8,bytes=512/identify");
//!
//! // Boot `turnstile_bare::ELF` with that command line, and collect its console.
//! let console = "#turnstile-bare\nid scratch\n";
//! assert_eq!(lines(console).last(), Some(Line::Id("scratch")));
//! ```

pub mod disk;
pub mod peer;
pub mod tap;
mod tsc;

pub use tsc::{tsc, tsc_khz};
pub use turnstile_bare_common::line::Line;
pub use turnstile_bare_common::step::Step;
pub use turnstile_bare_common::*;

/// The guest. It needs 2 MiB of memory, and more for the buffers of a load.
pub const ELF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bare.elf"));

/// The guest without its PVH note, which a VMM must enter by Linux's 64-bit boot protocol.
pub fn elf_without_pvh_note() -> Vec<u8> {
    const TYPE_AND_OWNER: &[u8] = b"\x12\0\0\0Xen\0";
    let note = ELF.windows(TYPE_AND_OWNER.len()).position(|bytes| bytes == TYPE_AND_OWNER);
    let mut elf = ELF.to_vec();
    elf[note.expect("the guest has a PVH note")..][..TYPE_AND_OWNER.len()].fill(0);
    elf
}

/// The word of the kernel command line that makes the guest take these steps.
pub fn command_line(steps: &[Step]) -> String {
    let steps: Vec<_> = steps.iter().map(Step::to_string).collect();
    format!("{}{}", step::SCRIPT_PREFIX, steps.join(step::STEP_SEPARATOR))
}

/// The guest's lines in a console's output. Other text is skipped, and so is a last line that was
/// cut short, whose numbers may lack digits.
pub fn lines(console: &str) -> impl Iterator<Item = Line<'_>> {
    console
        .split_inclusive('\n')
        .filter_map(|text| text.strip_suffix('\n'))
        .filter_map(|text| Line::parse(text.trim_end_matches('\r')).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_and_unfinished_lines_are_skipped() {
        let console = "a VMM's log\nflushed blocks=96\r\nflushed blocks=10";
        let flushed = Line::Flushed(line::Flushed { blocks: 96 });
        assert_eq!(lines(console).collect::<Vec<_>>(), [flushed]);
    }
}
