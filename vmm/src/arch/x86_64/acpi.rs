//! The tables of a hardware-reduced ACPI machine (ACPI 6.5, 4.1).
//!
//! Most exits of a boot go to probing, so the machine offers little to probe. Except under
//! Firecracker's API, the PCI bus is in segment 1, where Linux uses ECAM and not the two ports, and
//! ECAM does not show the host bridge. A guest without ACPI finds the same devices through the
//! ports, in segment 0.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};
use turnstile_devices::hypervisor::Gsi;
use turnstile_devices::power::{I8042_RESET, S5_SLEEP_TYPE};

use super::layout::{self, Board, MmioSlot};

const OEM: [u8; 6] = *b"TRNSTL";
const OEM_TABLE: [u8; 8] = *b"MICROVM ";
const OEM_REVISION: u32 = 1;
const TABLE_ALIGNMENT: usize = 16;

// 5.2.9.3. The flag for an 8042 stays clear, so Linux probes for one only if the DSDT has it.
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// The notification that the button has been pressed, or that the generation ID has changed (5.6.6).
const DEVICE_EVENT: u8 = 0x80;

/// All the tables, for [`layout::ACPI_TABLES`]. The root pointer comes first.
pub(super) fn tables(board: &Board) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(TABLE_ALIGNMENT), 0);
        let address = layout::ACPI_TABLES.0 + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(board));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, OEM_REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(board.cpus)));
    if board.has_pci {
        let mut mcfg = MCFG::new(OEM, OEM_TABLE, OEM_REVISION);
        mcfg.add_ecam(layout::PCI_ECAM.start.into(), board.pci_segment, 0, 0);
        xsdt.add_entry(append(&mcfg));
    }
    let root = encode(&Rsdp::new(OEM, append(&xsdt)));
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, OEM_REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::I8042_COMMAND_PORT);
    fadt.reset_value = I8042_RESET;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

fn madt(cpus: u8) -> MADT {
    let local_apic = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut madt = MADT::new(OEM, OEM_TABLE, OEM_REVISION, local_apic);
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn dsdt(board: &Board) -> Sdt {
    let serial =
        [&ports(layout::SERIAL_PORTS.start, 8) as &dyn Aml, &interrupt(layout::SERIAL_GSI)];
    let mut devices = device("COM1", &aml::EISAName::new("PNP0501"), 0, &serial, &[]);
    devices.extend(device("PANC", &"QEMU0001", 0, &[&ports(layout::PVPANIC_PORT, 1)], &[]));
    devices.extend(power_button());
    devices.extend(generation_id());
    devices.extend(event_device());
    if board.has_keyboard {
        devices.extend(keyboard());
    }
    if board.has_pci {
        devices.extend(pci_root(board));
    }
    for (index, slot) in (0..).zip(&board.mmio_devices) {
        let registers = aml::Memory32Fixed::new(true, slot.base, MmioSlot::SIZE);
        let resources = [&registers as &dyn Aml, &interrupt(slot.gsi)];
        devices.extend(device(&format!("VM{index:02}"), &"LNRO0005", index, &resources, &[]));
    }

    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, OEM_TABLE, OEM_REVISION);
    dsdt.append_slice(&aml::Scope::raw("\\_SB_".into(), devices));
    dsdt.append_slice(&encode(&aml::Name::new(
        "_S5_".into(),
        &aml::Package::new(vec![&S5_SLEEP_TYPE]),
    )));
    dsdt
}

/// On hardware-reduced ACPI, Linux has no IRQ for the keyboard's line unless it finds this device.
fn keyboard() -> Vec<u8> {
    let [data, command] =
        [layout::I8042_DATA_PORT, layout::I8042_COMMAND_PORT].map(|it| ports(it, 1));
    let resources = [&data as &dyn Aml, &command, &interrupt(layout::KEYBOARD_GSI)];
    device("KBD0", &aml::EISAName::new("PNP0303"), 0, &resources, &[])
}

fn power_button() -> Vec<u8> {
    let id = aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0C0C"));
    encode(&aml::Device::new("PWRB".into(), vec![&id]))
}

/// The device of Microsoft's "Virtual Machine Generation ID" specification.
fn generation_id() -> Vec<u8> {
    let id = aml::Name::new("_HID".into(), &"VMGENCTR");
    let compatible = aml::Name::new("_CID".into(), &"VM_Gen_Counter");
    // The low and the high half.
    let address = aml::Package::new(vec![&layout::GENERATION_ID.0, &aml::ZERO]);
    let address = aml::Name::new("ADDR".into(), &address);
    encode(&aml::Device::new("VGEN".into(), vec![&id, &compatible, &address]))
}

/// The generic event device, each of whose interrupts notifies one of those two devices (5.6.9).
fn event_device() -> Vec<u8> {
    let lines = [layout::POWER_BUTTON_GSI, layout::GENERATION_ID_GSI];
    let [button, generation] = ["\\_SB_.PWRB", "\\_SB_.VGEN"].map(aml::Path::new);
    let press = aml::Notify::new(&button, &DEVICE_EVENT);
    let renew = aml::Notify::new(&generation, &DEVICE_EVENT);
    let is_button = aml::Equal::new(&aml::Arg(0), &layout::POWER_BUTTON_GSI.0);
    let if_button = aml::If::new(&is_button, vec![&press]);
    let otherwise = aml::Else::new(vec![&renew]);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&if_button, &otherwise]);
    let [first, second] = lines.map(interrupt);
    device("GED0", &"ACPI0013", 0, &[&first, &second], &[&on_event])
}

fn pci_root(board: &Board) -> Vec<u8> {
    use aml::AddressSpaceCacheable::{NotCacheable, PreFetchable};
    let Board { high_pci_window: high, intx_slots, .. } = board;
    let low = layout::PCI_WINDOW;
    let buses = aml::AddressSpace::new_bus_number(0_u16, 0);
    let low_window =
        aml::AddressSpace::new_memory(NotCacheable, true, low.start, low.end - 1, None);
    let ports = layout::PCI_PORT_WINDOW;
    let port_window = aml::AddressSpace::new_io(ports.start, ports.end - 1, None);
    let mut resources: Vec<&dyn Aml> = vec![&buses, &port_window, &low_window];
    let high_window;
    if !high.is_empty() {
        high_window =
            aml::AddressSpace::new_memory(PreFetchable, true, high.start, high.end - 1, None);
        resources.push(&high_window);
    }
    let compatible = aml::Name::new("_CID".into(), &aml::EISAName::new("PNP0A03"));
    let segment = aml::Name::new("_SEG".into(), &board.pci_segment);
    let routes = intx_routes(intx_slots);
    let mut more: Vec<&dyn Aml> = vec![&compatible, &segment];
    if !intx_slots.is_empty() {
        more.push(&routes);
    }
    let bridge = device("PCI0", &aml::EISAName::new("PNP0A08"), 0, &resources, &more);
    let ecam = layout::PCI_ECAM;
    // Linux uses ECAM only if the motherboard reserves it.
    let ecam = aml::Memory32Fixed::new(true, ecam.start, ecam.end - ecam.start);
    [bridge, device("ECAM", &aml::EISAName::new("PNP0C02"), 0, &[&ecam], &[])].concat()
}

/// Pin A of any function of each slot, wired straight to its line (6.2.13).
fn intx_routes(slots: &[usize]) -> aml::Name {
    fn package<T: Aml>(items: &[T]) -> aml::Package<'_> {
        aml::Package::new(items.iter().map(|item| item as _).collect())
    }
    let fields = |&slot| [(slot as u64) << 16 | 0xffff, 0, 0, layout::intx_line(slot).0.into()];
    let entries: Vec<_> = slots.iter().map(fields).collect();
    let entries: Vec<_> = entries.iter().map(|fields| package(fields)).collect();
    aml::Name::new("_PRT".into(), &package(&entries))
}

fn device(
    name: &str,
    id: &dyn Aml,
    instance: u8,
    resources: &[&dyn Aml],
    more: &[&dyn Aml],
) -> Vec<u8> {
    let id = aml::Name::new("_HID".into(), id);
    let instance = aml::Name::new("_UID".into(), &instance);
    let resources = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(resources.to_vec()));
    encode(&aml::Device::new(
        name.into(),
        [&[&id as &dyn Aml, &instance, &resources], more].concat(),
    ))
}

fn ports(first: u16, count: u8) -> aml::IO {
    aml::IO::new(first, first, 1, count)
}

/// Edge-triggered and active high, which is how an irqfd raises a line.
fn interrupt(gsi: Gsi) -> aml::Interrupt {
    aml::Interrupt::new(true, true, false, false, gsi.0)
}

fn encode(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}
