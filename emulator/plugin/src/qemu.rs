//! What the plug-in uses of QEMU: its plug-in API, and five functions that it exports to its modules.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI32, Ordering};

/// `QEMU_PLUGIN_CB_NO_REGS`.
pub(crate) const NO_REGISTERS: c_int = 0;
/// `CPU_INTERRUPT_POLL` of the x86 target.
const POLL_APIC: c_int = 0x10;
/// From this API version on, `qemu_plugin_insn_data` copies the bytes instead of returning them.
const FIRST_API_THAT_COPIES: c_int = 3;

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;

/// The API version that the plug-in is written for, which QEMU checks against the range it serves.
#[unsafe(export_name = "qemu_plugin_version")]
static API_VERSION: AtomicI32 = AtomicI32::new(1);

// SAFETY: the loader calls each pointer in this section as a C function.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = choose_api_version;

/// QEMU 9.0 stopped serving version 1, and gave its big lock the name looked for here.
extern "C" fn choose_api_version() {
    if symbol(c"bql_lock_impl").is_some() {
        API_VERSION.store(2, Ordering::Relaxed);
    }
}

/// The start of `qemu_info_t`.
#[repr(C)]
pub struct Info {
    target_name: *const c_char,
    oldest_api: c_int,
    current_api: c_int,
}

/// A block of instructions that QEMU is translating.
#[repr(C)]
pub(crate) struct Block([u8; 0]);

/// One instruction of a [`Block`].
#[repr(C)]
pub(crate) struct Instruction([u8; 0]);

/// The start of the C library's `dl_phdr_info`.
#[repr(C)]
struct LoadedObject {
    address: usize,
    name: *const c_char,
}

unsafe extern "C" {
    pub(crate) fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: extern "C" fn(u64, &Block));
    pub(crate) fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: &Instruction,
        call: extern "C" fn(c_uint, *mut c_void),
        flags: c_int,
        data: *mut c_void,
    );
    safe fn qemu_plugin_tb_n_insns(block: &Block) -> usize;
    safe fn qemu_plugin_tb_get_insn(block: &Block, index: usize) -> Option<&Instruction>;
    safe fn qemu_plugin_insn_size(instruction: &Instruction) -> usize;
    fn qemu_plugin_insn_data(instruction: &Instruction, to: *mut u8, length: usize) -> *const u8;

    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(object: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dl_iterate_phdr(
        visit: unsafe extern "C" fn(&LoadedObject, usize, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
}

impl Block {
    pub(crate) fn last_instruction(&self) -> Option<&Instruction> {
        qemu_plugin_tb_get_insn(self, qemu_plugin_tb_n_insns(self).checked_sub(1)?)
    }
}

type FindClass = unsafe extern "C" fn(name: *const c_char) -> *mut c_void;
type Lock = unsafe extern "C" fn(file: *const c_char, line: c_int);
type Unlock = unsafe extern "C" fn();
type GetCpu = unsafe extern "C" fn(index: c_uint) -> *mut c_void;
type Interrupt = unsafe extern "C" fn(cpu: *mut c_void, requests: c_int);

/// The QEMU that has loaded the plug-in.
pub(crate) struct Qemu {
    api: c_int,
    lock: Lock,
    unlock: Unlock,
    get_cpu: GetCpu,
    interrupt: Interrupt,
}

impl Qemu {
    /// Returns `None` for a QEMU that was built without modules, and so does not export enough.
    pub(crate) fn find(info: &Info) -> Option<Self> {
        let lock = symbol(c"bql_lock_impl").or(symbol(c"qemu_mutex_lock_iothread_impl"))?;
        let unlock = symbol(c"bql_unlock").or(symbol(c"qemu_mutex_unlock_iothread"))?;
        let get_cpu = symbol(c"qemu_get_cpu")?;
        let find_class = symbol(c"module_object_class_by_name")?;
        // SAFETY: the function takes a type's name. It loads the module that has the next symbol.
        unsafe { transmute::<NonNull<c_void>, FindClass>(find_class)(c"tcg-accel-ops".as_ptr()) };
        // `cpu_interrupt` would abort under `-icount`, where few instructions may make a request.
        let interrupt = symbol(c"tcg_handle_interrupt")?;
        // SAFETY: the functions have these signatures in every QEMU that serves this plug-in's API.
        unsafe {
            Some(Self {
                api: info.current_api,
                lock: transmute::<NonNull<c_void>, Lock>(lock),
                unlock: transmute::<NonNull<c_void>, Unlock>(unlock),
                get_cpu: transmute::<NonNull<c_void>, GetCpu>(get_cpu),
                interrupt: transmute::<NonNull<c_void>, Interrupt>(interrupt),
            })
        }
    }

    /// Whether `instruction` is encoded as `bytes`.
    pub(crate) fn has_bytes<const N: usize>(
        &self,
        instruction: &Instruction,
        bytes: [u8; N],
    ) -> bool {
        if qemu_plugin_insn_size(instruction) != N {
            return false;
        }
        let mut found = [0; N];
        // SAFETY: the instruction has `N` bytes. The older form ignores the last two arguments.
        unsafe {
            let data = qemu_plugin_insn_data(instruction, found.as_mut_ptr(), N);
            if self.api < FIRST_API_THAT_COPIES {
                ptr::copy_nonoverlapping(data, found.as_mut_ptr(), N);
            }
        }
        found == bytes
    }

    /// Has the calling processor poll its APIC once the present block has run.
    pub(crate) fn request_apic_poll(&self, cpu_index: c_uint) {
        // SAFETY: translated code runs without the big lock, which a request must be made under,
        // and the index is that of a running processor.
        unsafe {
            (self.lock)(c"turnstile".as_ptr(), 0);
            (self.interrupt)((self.get_cpu)(cpu_index), POLL_APIC);
            (self.unlock)();
        }
    }
}

/// Looks in the executable and in every module: before QEMU 10, part of TCG is a private one.
fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    unsafe extern "C" fn visit(object: &LoadedObject, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: `names` is the vector below, which nothing else uses meanwhile.
        unsafe { &mut *names.cast::<Vec<*const c_char>>() }.push(object.name);
        0
    }

    let mut objects: Vec<*const c_char> = Vec::new();
    // SAFETY: `visit` is called only during this call, with the vector that it expects.
    unsafe { dl_iterate_phdr(visit, (&raw mut objects).cast()) };
    objects.into_iter().find_map(|object| {
        // SAFETY: both names are C strings, and QEMU unloads no module.
        unsafe {
            let handle = NonNull::new(dlopen(object, RTLD_LAZY | RTLD_NOLOAD))?;
            NonNull::new(dlsym(handle.as_ptr(), name.as_ptr()))
        }
    })
}
