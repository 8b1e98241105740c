//! Assembles a 32-bit guest that prints what it reads, and boots it through PVH.

use std::fs;
use std::io::{PipeReader, Read, pipe};

use tempfile::TempDir;
use turnstile_vmm::{Error, Vm, VmBuilder};

const LOAD_ADDRESS: u32 = 16 << 20;

#[derive(Default)]
pub struct Program(Vec<u8>);

pub struct Guest {
    pub vm: Vm,
    console: PipeReader,
}

impl Program {
    /// Prints EAX, EBX, ECX and EDX.
    pub fn cpuid(self, leaf: u32, subleaf: u32) -> Self {
        // mov eax, leaf; mov ecx, subleaf; cpuid; mov esi, edx
        let program = self.with(0xb8, leaf).with(0xb9, subleaf).code(&[0x0f, 0xa2, 0x89, 0xd6]);
        // mov eax, ebx, and then ecx and esi.
        let moves = [0xd8, 0xc8, 0xf0];
        moves.iter().fold(program.print_eax(), |it, from| it.code(&[0x89, *from]).print_eax())
    }

    /// Prints the low half of the MSR.
    pub fn read_msr(self, index: u32) -> Self {
        // mov ecx, index; rdmsr
        self.with(0xb9, index).code(&[0x0f, 0x32]).print_eax()
    }

    pub fn write_msr(self, index: u32, value: u32) -> Self {
        // mov ecx, index; mov eax, value; mov edx, 0; wrmsr
        self.with(0xb9, index).with(0xb8, value).with(0xba, 0).code(&[0x0f, 0x30])
    }

    pub fn read_port(self, port: u8) -> Self {
        // mov eax, 0; in al, port
        self.with(0xb8, 0).code(&[0xe4, port]).print_eax()
    }

    pub fn write_port(self, port: u8, value: u8) -> Self {
        // mov al, value; out port, al
        self.code(&[0xb0, value, 0xe6, port])
    }

    /// Polls the PIC, which notes a request though all its lines are masked.
    pub fn wait_for_line(self, line: u8) -> Self {
        // in al, 0x20; test al, bit; jz back
        self.code(&[0xe4, 0x20, 0xa8, 1 << line, 0x74, 0xfa])
    }

    /// Waits for the interrupt of a new generation ID.
    pub fn wait_for_restore(self) -> Self {
        self.wait_for_line(3)
    }

    /// The guest resets the machine when the program is over.
    pub fn start(self, builder: VmBuilder) -> Result<Guest, Error> {
        let dir = TempDir::new().unwrap();
        let kernel = dir.path().join("kernel");
        // hlt
        fs::write(&kernel, elf(&self.write_port(0x64, 0xfe).code(&[0xf4]).0)).unwrap();
        let (console, output) = pipe().unwrap();
        let vm = builder.kernel(kernel).memory_mib(32).console_output(output).start()?;
        Ok(Guest { vm, console })
    }

    fn print_eax(self) -> Self {
        // mov edx, 0x3f8, and for each byte: out dx, al; shr eax, 8
        self.with(0xba, 0x3f8).code(&[0xee, 0xc1, 0xe8, 8].repeat(4))
    }

    fn with(self, opcode: u8, operand: u32) -> Self {
        self.code(&[opcode]).code(&operand.to_le_bytes())
    }

    fn code(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}

impl Guest {
    /// The next values that the program prints.
    pub fn read<const COUNT: usize>(&mut self) -> [u32; COUNT] {
        let mut bytes = [[0; 4]; COUNT];
        self.console.read_exact(bytes.as_flattened_mut()).unwrap();
        bytes.map(u32::from_le_bytes)
    }

    pub fn save_and_restore(self) -> Self {
        let clone = self.vm.fork(1).unwrap().remove(0);
        let (console, output) = pipe().unwrap();
        Self { vm: clone.console_output(output).start().unwrap(), console }
    }
}

/// An ELF file with a segment for the PVH note, and one for `code`.
fn elf(code: &[u8]) -> Vec<u8> {
    const NOTE_OFFSET: u64 = 64 + 2 * 56;
    let note = [4, 4, 18, u32::from_le_bytes(*b"Xen\0"), LOAD_ADDRESS].map(u32::to_le_bytes);
    let note_len = note.as_flattened().len() as u64;
    let address = u64::from(LOAD_ADDRESS);
    let len = code.len() as u64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0".to_vec();
    file.extend([address, 64, 0].map(u64::to_le_bytes).as_flattened());
    file.extend([0, 0, 64, 56, 2, 0, 0, 0].map(u16::to_le_bytes).as_flattened());
    for header in [
        [4, NOTE_OFFSET, 0, 0, note_len, note_len, 4],
        [1, NOTE_OFFSET + note_len, address, address, len, len, 1],
    ] {
        file.extend(header.map(u64::to_le_bytes).as_flattened());
    }
    [&file, note.as_flattened(), code].concat()
}
