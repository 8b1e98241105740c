ENTRY(linux_entry)

PHDRS {
    image PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = 1M;
    image_start = .;
    .text : { *(.text.entry) *(.text .text.*) } :image
    .note : { KEEP(*(.note.pvh)) } :image :note
    .rodata : { *(.rodata .rodata.*) *(.got .got.*) } :image
    /* Shadow paging and emulators both slow down on writes to a page that holds code. */
    .data ALIGN(4K) : { *(.data .data.*) } :image
    .bss : { *(.bss .bss.*) } :image
    image_end = .;
    /DISCARD/ : { *(.eh_frame*) *(.gcc_except_table*) *(.note.*) *(.comment) }
}
