//! Ctrl+Alt+Del reaches a driver that has enabled the keyboard, and is the power button otherwise.

use turnstile_vmm::{End, Vm};

use crate::guest::Program;

const DATA: u8 = 0x60;
const COMMAND: u8 = 0x64;
const KEYBOARD_LINE: u8 = 1;
const POWER_BUTTON_LINE: u8 = 5;

#[test]
fn the_keys_interrupt_a_driver_and_survive_a_snapshot() {
    let enabled = Program::default().write_port(COMMAND, 0x60).write_port(DATA, 0x41);
    let mut program = enabled.read_port(COMMAND).wait_for_line(KEYBOARD_LINE).read_port(DATA);
    program = program.wait_for_restore();
    for _ in 0..3 {
        program = program.read_port(DATA);
    }
    let mut guest = program.start(Vm::builder().boot_plainly()).unwrap();
    assert_eq!(guest.read(), [0x14]);
    guest.vm.press_ctrl_alt_del();
    assert_eq!(guest.read(), [0x1d]);
    let mut guest = guest.save_and_restore();
    assert_eq!(guest.read(), [0x38, 0xe0, 0x53]);
    assert!(matches!(guest.vm.wait(), End::Reboot));
}

#[test]
fn without_a_driver_or_a_keyboard_the_power_button_is_pressed() {
    for (builder, ports) in [(Vm::builder().boot_plainly(), [0x14, 0]), (Vm::builder(), [0, 0xff])]
    {
        let program = Program::default().wait_for_line(POWER_BUTTON_LINE);
        let mut guest = program.read_port(COMMAND).read_port(DATA).start(builder).unwrap();
        guest.vm.press_ctrl_alt_del();
        assert_eq!(guest.read(), ports);
        assert!(matches!(guest.vm.wait(), End::Reboot));
    }
}
