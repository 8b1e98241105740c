# All of ring 0: from either entry point to `main` in ring 3.
#
# A software hypervisor interprets ring 0, slowly, and knows few instructions. So the tables are
# built by the assembler, and the code only loads them.

.set KERNEL_CODE, 0x08
.set KERNEL_DATA, 0x10
.set USER_DATA, 0x18 | 3
.set USER_CODE, 0x20 | 3
.set TASK_STATE, 0x28

.set CR0_VALUE, 0x80000033          # PG, NE, ET, MP, PE
.set CR4_VALUE, 0x620               # OSXMMEXCPT, OSFXSR, PAE: ring 3 uses SSE
.set MSR_EFER, 0xc0000080
.set EFER_LME, 0x100
.set USER_RFLAGS, 0x3002            # IOPL 3, interrupts off

.set TSS_BYTES, 104
.set IO_BITMAP_BYTES, 65536 / 8

.pushsection .note.pvh, "a", @note
    .balign 4
    .long 4, 8, 18                  # the name's size, the value's, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_entry
.popsection

.macro send_first_byte
    mov ${COM1}, %dx
    mov ${FIRST_BYTE}, %al
    out %al, %dx
.endm

.pushsection .text.entry, "ax"

# Protected mode without paging, with `hvm_start_info` in ebx.
.code32
pvh_entry:
    send_first_byte
    lgdt gdt_pointer
    mov $CR4_VALUE, %eax
    mov %eax, %cr4
    mov $page_map, %eax
    mov %eax, %cr3
    mov $MSR_EFER, %ecx
    mov $EFER_LME, %eax
    xor %edx, %edx
    wrmsr
    mov $CR0_VALUE, %eax
    mov %eax, %cr0
    ljmp $KERNEL_CODE, $pvh_long_mode

.code64
pvh_long_mode:
    mov $1, %edi
    mov %ebx, %esi
    jmp enter_ring_3

# Long mode on the VMM's tables, with `boot_params` in rsi.
.global linux_entry
linux_entry:
    send_first_byte
    lgdt gdt_pointer
    mov $page_map, %eax
    mov %rax, %cr3
    mov $CR4_VALUE, %eax
    mov %rax, %cr4
    mov $CR0_VALUE, %eax
    mov %rax, %cr0
    xor %edi, %edi

# edi and rsi are the arguments of `main`.
enter_ring_3:
    mov $KERNEL_DATA, %eax
    mov %eax, %ss
    mov $kernel_stack_top, %esp

    # These two descriptors scatter an address, which no relocation can express. The image lies
    # below 16 MiB, so the base of the TSS fits in the three bytes that are adjacent.
    mov $tss, %eax
    or %eax, tss_descriptor + 2
    mov $halt, %eax
    mov %ax, invalid_opcode_gate
    shr $16, %eax
    mov %ax, invalid_opcode_gate + 6

    mov $TASK_STATE, %eax
    ltr %ax
    lidt idt_pointer
    push $USER_DATA
    push $user_stack_top - 8        # aligned as after a call
    push $USER_RFLAGS
    push $USER_CODE
    push ${main}
    iretq

# Ring 3 may not halt, so it comes here by `ud2`.
halt:
    hlt
    jmp halt

.popsection

.pushsection .data.tables, "aw"

# The first 4 GiB, mapped to themselves in 2 MiB pages that ring 3 may write.
.balign 4096
.global page_map
page_map:
    .quad low_directories + {TABLE_FLAGS}
    .balign 4096
low_directories:
    .irp gib, 0, 1, 2, 3
    .quad low_pages + \gib * 4096 + {TABLE_FLAGS}
    .endr
    .balign 4096
low_pages:
    .set page_number, 0
    .rept 4 * 512
    .quad (page_number << 21) + {PAGE_FLAGS}
    .set page_number, page_number + 1
    .endr

# Intel SDM volume 3, "Segment Descriptors" and "TSS Descriptor in 64-bit mode".
gdt:
    .quad 0
    .quad 0x00af9b000000ffff
    .quad 0x00cf93000000ffff
    .quad 0x00cff3000000ffff
    .quad 0x00affb000000ffff
tss_descriptor:
    .quad 0x0000890000000000 + TSS_BYTES + IO_BITMAP_BYTES, 0
gdt_end:

# The one gate is for #UD. Any other exception becomes a triple fault.
idt:
    .skip 6 * 16
invalid_opcode_gate:
    .word 0, KERNEL_CODE, 0x8e00, 0
    .quad 0
idt_end:

gdt_pointer:
    .word gdt_end - gdt - 1
    .quad gdt
idt_pointer:
    .word idt_end - idt - 1
    .quad idt

# The bitmap allows every port, for hypervisors that do not honour IOPL.
.balign 128
tss:
    .long 0
    .quad kernel_stack_top
    .skip TSS_BYTES - 14
    .word TSS_BYTES
    .skip IO_BITMAP_BYTES
    .byte 0xff

.popsection

.pushsection .bss.stacks, "aw", @nobits
    .balign 4096
    .skip 256 * 1024
user_stack_top:
    .skip 4096
kernel_stack_top:
.popsection
